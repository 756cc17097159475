"""Every hook reads the state that it is sent, whether or not it has a use for it.

crun before 1.17 fails a container whose hook has ended by the time that crun writes.
"""

import json
import shlex
import subprocess

import pytest

from tests.harness import PATIENCE_SECONDS
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.harness.specs import asking_for


def takes_all_of_the_state(path, arguments):
    """The state is larger than a pipe, so the write fails unless the hook reads to the end."""
    state = json.dumps({"pid": 1, "bundle": "/", "annotations": {"a": "b" * 100_000}}, indent=1)
    with subprocess.Popen(arguments, executable=path, stdin=subprocess.PIPE, env={"LC_ALL": "C"}) as hook:
        try:
            with hook.stdin:
                hook.stdin.write(state.encode())
        except BrokenPipeError:
            return False
        assert hook.wait(PATIENCE_SECONDS) == 0
    return True


@pytest.mark.every_runtime
def test_a_runtime_that_is_slow_to_write_starts_the_container(runtime, install, run_container, workdir):
    strace = find_program("strace") or lacking("strace is not installed")
    # As on a busy host, a process is held up after each fork, while its child runs on.
    delay = ["-D", "-f", "-o", "/dev/null", "-e", "trace=clone", "-e", "inject=clone:delay_exit=100ms"]
    slow = workdir / runtime.name
    slow.write_text(
        f'#!/bin/sh\ncase "$*" in *create*) exec {shlex.join([str(strace), *delay])} {runtime.path} "$@";; esac\n'
        f'exec {runtime.path} "$@"\n'
    )
    slow.chmod(0o755)

    container = run_container(program=install(slow).path, env=asking_for("0"))

    assert len(container.listdir("/proc/driver/nvidia/gpus")) == 1


def test_the_wrappers_hook_takes_a_state_of_any_size(make_bundle, fake_runc_launcher, workdir):
    bundle = make_bundle(env=asking_for("0"))
    assert fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id).returncode == 0
    [hook] = bundle.spec["hooks"]["createContainer"]

    # There is no container to mount anything in, so the table of mounts is an empty one.
    (workdir / "fstab").touch()
    assert takes_all_of_the_state(hook["path"], [*hook["args"][:-1], workdir / "fstab"])


@pytest.mark.private
@pytest.mark.parametrize(
    "command",
    [
        "gpu-runtime-hook poststart",
        "gpu-runtime-hook poststop",
        "nvidia-cdi-hook from-a-later-release",
        "nvidia-ctk hook from-a-later-release",
    ],
)
@pytest.mark.matrix
def test_a_hook_with_nothing_to_do_takes_the_state(fake_runc_launcher, command):
    bin_dir = fake_runc_launcher.path.parent
    assert fake_runc_launcher.ctl("install", "--replace-nvidia", "--bin-dir", bin_dir).returncode == 0

    assert takes_all_of_the_state(bin_dir / command.split()[0], command.split())
