"""The driver's libraries, programs and firmware, as a container sees them."""

import os
import stat

import pytest

from tests.harness.caches import delete_caches
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.probe import Library
from tests.harness.specs import asking_for

pytestmark = pytest.mark.node("rtx3050")

HOST_LIBRARIES = "/usr/lib/nvidia-host"
UTILITY_LIBRARIES = {"libnvidia-ml": 1, "libnvidia-cfg": 1}
COMPUTE_LIBRARIES = {
    "libcuda": 1,
    "libcudadebugger": 1,
    "libnvidia-allocator": 1,
    "libnvidia-nvvm": 4,
    "libnvidia-opencl": 1,
    "libnvidia-ptxjitcompiler": 1,
}


@pytest.fixture
def container(node, run_container):
    return run_container(env=asking_for(node.gpus[0].uuid, "compute,utility"))


def host_library(node, name):
    return Library(f"{HOST_LIBRARIES}/{name}.so.{node.driver_version}", node.driver_version)


@pytest.mark.every_runtime
def test_a_container_gets_a_working_driver(node, container):
    assert container.nvidia_nodes() == {
        "/dev/nvidia0",
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
        "/dev/nvidia-uvm-tools",
    }
    assert container.dlopen("libcuda.so.1") == host_library(node, "libcuda")
    assert node.gpus[0].uuid in container.sh("nvidia-smi -L")
    assert container.stderr == ""


def test_the_utility_programs_are_in_usr_bin(node, container):
    for name in ("nvidia-smi", "nvidia-debugdump", "nvidia-persistenced"):
        size = container.sh(f"test -x /usr/bin/{name} && stat -Lc %s /usr/bin/{name}")
        assert int(size) == (node.root / "usr/bin" / name).stat().st_size


def test_the_firmware_is_there(node, container):
    for name in ("gsp_ga10x.bin", "gsp_tu10x.bin"):
        original = next(node.root.rglob(name))
        size = container.sh(f"stat -Lc %s /lib/firmware/nvidia/{node.driver_version}/{name}")
        assert int(size) == original.stat().st_size > 0


def test_each_library_loads_by_its_soname_and_by_its_usual_paths(node, container):
    for name, major in (UTILITY_LIBRARIES | COMPUTE_LIBRARIES).items():
        soname = f"{name}.so.{major}"
        usual_paths = f"{LIBRARY_DIRECTORY}/{soname}", f"{LIBRARY_DIRECTORY}/{name}.so.{node.driver_version}"
        for spelling in (soname, *usual_paths):
            assert container.dlopen(spelling) == host_library(node, name), spelling


@pytest.mark.parametrize("prelude", ["true", "ldconfig"], ids=["as started", "after its own ldconfig"])
def test_the_loader_finds_libcuda(node, container, prelude):
    assert container.sh(prelude) == ""

    cached = {line.split()[0] for line in container.sh("ldconfig -p").splitlines()}
    assert {"libcuda.so.1", "libcuda.so", "libc.so.6"} <= cached
    assert container.dlopen("libcuda.so.1") == host_library(node, "libcuda")
    assert container.dlopen("libcuda.so") == host_library(node, "libcuda")


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (None, {"compute", "utility"}),
        ("", {"compute", "utility"}),
        ("compute", {"compute"}),
        ("utility", {"utility"}),
        ("utility, compute", {"compute", "utility"}),
    ],
)
def test_capabilities_choose_the_files(run_container, capabilities, expected):
    container = run_container(env=asking_for("0", capabilities))

    assert (container.dlopen("libcuda.so.1") is not None) == ("compute" in expected)
    assert container.exists("/dev/nvidia-uvm") == ("compute" in expected)
    assert (container.dlopen("libnvidia-ml.so.1") is not None) == ("utility" in expected)
    assert container.exists("/usr/bin/nvidia-smi") == ("utility" in expected)
    assert container.dlopen("libGLX_nvidia.so.0") is None
    assert container.dlopen("libnvidia-encode.so.1") is None


def test_the_hosts_files_cannot_be_changed(node, container):
    for path in (
        f"{LIBRARY_DIRECTORY}/libcuda.so.1",
        "/usr/bin/nvidia-smi",
        f"/lib/firmware/nvidia/{node.driver_version}/gsp_ga10x.bin",
        f"{HOST_LIBRARIES}/new-file",
    ):
        assert "Read-only file system" in container.run(f": >>{path}").output, path


def test_a_committed_image_would_hold_no_empty_driver_files(container):
    container.delete()

    layer = container.bundle.layer
    entries = {path: path.lstat() for path in layer.rglob("*")}
    empty = [path for path, entry in entries.items() if stat.S_ISREG(entry.st_mode) and entry.st_size == 0]
    assert empty == []
    assert (layer / LIBRARY_DIRECTORY[1:] / "libcuda.so.1").is_symlink()


def test_the_linker_cache_is_no_mount_point(container):
    assert stat.S_ISREG(os.lstat(container.bundle.rootfs / "etc/ld.so.cache").st_mode)
    assert "/etc/ld.so.cache" not in container.read("/proc/self/mountinfo")


def test_a_process_added_with_exec_has_the_driver(node, container):
    assert node.gpus[0].uuid in container.exec("nvidia-smi", "-L").stdout


@pytest.mark.private
def test_deleting_the_caches_does_not_harm_a_running_container(node, launcher, container):
    delete_caches(launcher)

    assert container.dlopen("libcuda.so.1") == host_library(node, "libcuda")
    assert "ModifyDeviceFiles: 0" in container.read("/proc/driver/nvidia/params")
