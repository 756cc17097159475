"""SIGKILL at the steps of a cold start, which are the system calls by which it changes something.

By default at each rename, where work takes effect, and at the last call of each other kind.
GPU_RUNTIME_TEST_EVERY_STEP=1 tries them all.
"""

import os
import shutil
import signal
from collections import Counter

import pytest

from tests.harness import leaks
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


def steps_in(trace):
    calls = trace.read_text().splitlines()[1:]  # the first is strace's own exec of the launcher
    counts = Counter(line.partition("(")[0] for line in calls if "(" in line)
    everything = os.environ.get("GPU_RUNTIME_TEST_EVERY_STEP")
    return [
        (name, number)
        for name, count in counts.items()
        for number in range(1, count + 1)
        if everything or name.startswith("rename") or number == count
    ]


@pytest.mark.private
@pytest.mark.node("rtx3050")
def test_a_start_that_is_killed_leaves_a_bundle_that_starts(
    node, fake_runc_launcher, runtime, make_bundle, run_container, workdir
):
    strace = find_program("strace") or lacking("strace is not installed")
    trace = workdir / "trace"

    def create_cold(bundle, *options):
        shutil.rmtree(fake_runc_launcher.state_dir, ignore_errors=True)
        command = (fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id)
        return Caller().run(strace, "-o", trace, "-e", "signal=none", *options, *command)

    # Python would write its bytecode in the first run alone, and so count differently.
    for _ in range(2):
        result = create_cold(make_bundle(env=asking_for("0")), "-e", f"trace={CHANGES}")
        assert result.returncode == 0, result.stderr
    outcomes = set()

    for name, number in steps_in(trace):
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
