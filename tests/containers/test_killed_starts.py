"""SIGKILL at the steps of a cold start, which are the system calls by which it changes something.

`make test` kills at the last rename, where the work takes effect, and at the exec. `make e2e` tries every step.
"""

import signal
from collections import Counter

import pytest

from tests.harness import leaks
from tests.harness.caches import delete_caches
from tests.harness.caller import Caller
from tests.harness.fake_runc import read_handover
from tests.harness.inspection import assert_driver_works
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.harness.specs import asking_for

# A file's creation is followed by one of these, so `open` itself is not needed.
CHANGES = (
    "/^(write|rename|mkdir|mknod|symlink|link|unlink|rmdir|f?chmod|[fl]?chown|flock|kill|execve)(at2?)?$"
)


def steps_in(trace, every_step):
    """The steps to try, each as a system call's name and the number of its occurrence."""
    calls = trace.read_text().splitlines()[1:]  # the first is strace's own exec of the launcher
    counts = Counter(line.partition("(")[0] for line in calls if "(" in line)
    return [
        (name, number)
        for name, count in counts.items()
        for number in range(1, count + 1)
        if every_step or (number == count and name.startswith(("rename", "execve")))
    ]


@pytest.mark.private
@pytest.mark.node("rtx3050")
@pytest.mark.parametrize("every_step", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_start_that_is_killed_leaves_a_bundle_that_starts(
    node, fake_runc_launcher, runtime, make_bundle, run_container, workdir, every_step
):
    strace = find_program("strace") or lacking("strace is not installed")
    trace = workdir / "trace"

    def create_cold(bundle, *options):
        delete_caches(fake_runc_launcher)
        command = (fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id)
        return Caller().run(strace, "-o", trace, "-e", "signal=none", *options, *command)

    # Python would write its bytecode in the first run alone, and so count differently.
    for _ in range(2):
        result = create_cold(make_bundle(env=asking_for("0")), "-e", f"trace={CHANGES}")
        assert result.returncode == 0, result.stderr
    outcomes = set()

    for name, number in steps_in(trace, every_step):
        bundle, before = make_bundle(env=asking_for("0")), leaks.processes()
        old = bundle.config.read_bytes()

        result = create_cold(bundle, "-e", f"trace={name}", "-e", f"inject={name}:signal=KILL:when={number}")

        step = f"killed at {name} number {number}"
        assert result.returncode == -signal.SIGKILL, step
        leaks.assert_no_process_since(before)
        left = bundle.config.read_bytes()
        read_handover(fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id))
        assert left in (old, bundle.config.read_bytes()), step
        outcomes.add("old" if left == old else "new")
        container = run_container(bundle, program=runtime.path)
        assert_driver_works(container, node)
        container.delete()

    assert outcomes == {"old", "new"}


@pytest.mark.private
@pytest.mark.node("rtx3050")
def test_an_interrupted_start_dies_of_the_signal_with_no_traceback(fake_runc_launcher, make_bundle):
    strace = find_program("strace") or lacking("strace is not installed")
    bundle = make_bundle(env=asking_for("0"))
    command = (fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id)

    # A shell's background job, as the tests may be, ignores the signal.
    interrupting = ("env", "--default-signal=INT", strace, "-e", "inject=/^symlink:signal=INT:when=1")

    result = Caller().run(*interrupting, "-o", "/dev/null", *command)

    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")
