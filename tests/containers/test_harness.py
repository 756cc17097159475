"""The harness itself, with no product in the way: other tests mean nothing unless these hold."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import PATIENCE_SECONDS, REPOSITORY, cgroups, images
from tests.harness.probe import PERMITTED

SANDBOX = (sys.executable, "-m", "tests.harness.sandbox")


def leftovers(scratch):
    paths = [Path(scratch), *(hierarchy.own / Path(scratch).name for hierarchy in cgroups.hierarchies())]
    return [path for path in paths if path.exists()]


@pytest.mark.every_runtime
@pytest.mark.every_cgroup
def test_the_device_cgroup_is_enforced(node, run_container, runtime, cgroup):
    major = node.majors["nvidia"]

    def allow_only_the_first(spec):
        nodes = [{"path": f"/dev/nvidia{n}", "type": "c", "major": major, "minor": n} for n in (0, 1)]
        spec["linux"]["devices"] = nodes
        rule = {"allow": True, "type": "c", "major": major, "minor": 0, "access": "rw"}
        spec["linux"]["resources"]["devices"].append(rule)

    container = run_container(program=runtime.path, edit=allow_only_the_first)
    container.update()

    assert container.exists("/sys/fs/cgroup/cgroup.controllers") == (cgroup == "v2")
    assert container.open_device("/dev/nvidia0") in PERMITTED
    assert container.make_and_open_device(major, 2) == errno.EPERM


@pytest.mark.rootless
@pytest.mark.every_runtime
def test_an_ordinary_user_can_start_a_container(run_container, runtime):
    assert run_container(program=runtime.path).read("/proc/self/uid_map").split() == ["0", "65534", "1"]


@pytest.mark.rootless
def test_an_ordinary_user_can_import_the_product(caller):
    result = caller.run(sys.executable, "-c", "import gpu_runtime, os; print(os.getuid())")
    assert result.stdout == "65534\n", result.stderr


def test_generated_libraries_are_in_the_cache_and_load(run_container, runtime, image, workdir):
    large = images.add_libraries(images.copy_image(image, workdir / "large"), 3)
    container = run_container(program=runtime.path, image=large)

    assert container.sh("ldconfig -p").count("\tlibfiller") == 3
    assert container.dlopen("libfiller00002.so.1").path == f"{images.LIBRARY_DIRECTORY}/libfiller00002.so.1.0"
    assert container.dlopen("libfiller00003.so.1") is None


@pytest.mark.usefixtures("in_sandbox")
def test_the_sandbox_keeps_changes_to_itself_and_leaves_nothing():
    marks = [f"/{directory}/sandbox-mark" for directory in ("etc", "var", "run", "dev")]
    script = f"touch {' '.join(marks)} && echo $GPU_RUNTIME_TEST_SANDBOX; sleep 600 & exit 7"

    # The pipe closes only once `sleep` is gone.
    result = subprocess.run(
        [*SANDBOX, "--", "sh", "-c", script], cwd=REPOSITORY, capture_output=True, timeout=PATIENCE_SECONDS
    )

    assert result.returncode == 7, result.stderr
    assert not any(map(os.path.exists, marks))
    assert leftovers(result.stdout.decode().strip()) == []


@pytest.mark.usefixtures("in_sandbox")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_sandbox_whose_caller_is_killed_is_cleaned_up(number):
    command = [*SANDBOX, "--", "sh", "-c", "echo $GPU_RUNTIME_TEST_SANDBOX; exec sleep 600"]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        scratch = process.stdout.readline().strip()
        assert leftovers(scratch)
        process.send_signal(number)
        process.communicate(timeout=PATIENCE_SECONDS)

    assert leftovers(scratch) == []


@pytest.mark.usefixtures("in_sandbox")
def test_masked_sysctls_are_plain_files():
    command = [
        *SANDBOX,
        "--mask-sysctls",
        "--",
        "stat",
        "-f",
        "-c",
        "%T",
        "/proc/sys/kernel/panic",
        "/proc/sys",
    ]
    masked, unmasked = subprocess.check_output(command, cwd=REPOSITORY, text=True).split()
    assert unmasked == "proc"
    assert masked != "proc"
