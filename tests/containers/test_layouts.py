"""Wherever the host keeps its driver, a container gets the same."""

import json
import platform
import shutil

import pytest

from gpu_runtime.simulator import LAYOUTS
from gpu_runtime.simulator.catalogue import LIBRARIES, PROGRAMS
from tests.harness import image_kinds
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.inspection import HOST_LIBRARIES, assert_driver_works, driver_version
from tests.harness.specs import asking_for

pytestmark = pytest.mark.node("rtx3050")


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=pytest.mark.node("rtx3050", layout=name)) for name in LAYOUTS]
)
@pytest.mark.matrix
def test_the_whole_driver_is_found(node, run_container, layout):
    container = run_container(env=asking_for("0", "all"))

    assert_driver_works(container, node)
    # Loading one also loads all that it needs, and the version tells the two libnvidia-tls apart.
    for library in LIBRARIES.values():
        soname = library.soname(node.driver_version)
        assert driver_version(container, soname) == node.driver_version, soname
    assert container.listdir(f"{HOST_LIBRARIES}/bin") == set(PROGRAMS)
    vulkan = json.loads(container.sh("cat /etc/vulkan/icd.d/nvidia_icd*.json"))
    egl = json.loads(container.read("/usr/share/glvnd/egl_vendor.d/10_nvidia.json"))
    assert all(container.dlopen(manifest["ICD"]["library_path"]) for manifest in (vulkan, egl))
    assert container.exists("/etc/OpenCL/vendors/nvidia.icd")
    for module in ("nvidia_drv.so", "libglxserver_nvidia.so"):
        assert container.sh(f"find {HOST_LIBRARIES} -name {module} -size +0"), module
    assert container.stderr == ""


@pytest.mark.private
def test_a_library_that_no_table_lists_goes_to_every_container(node, run_container):
    run_container(env=asking_for("0", "utility"))  # so that the cache knows the driver without it
    path = f"{LIBRARY_DIRECTORY}/libnvidia-novel.so.{node.driver_version}"
    image_kinds.add_driver_library(node.root, path, "libnvidia-novel.so.1", node.driver_version)

    container = run_container(env=asking_for("0", "utility"))

    assert driver_version(container, "libnvidia-novel.so.1") == node.driver_version


@pytest.mark.private
def test_the_libraries_are_those_of_the_loaded_module(node, run_container, refuse):
    loaded = node.driver_version
    node.install_driver("560.35.03", keep_old=True)
    assert driver_version(run_container(env=asking_for("0"))) == loaded

    node.install_driver("560.35.03")
    message = refuse(env=asking_for("0")).message
    assert loaded in message and "560.35.03" in message and "Reboot" in message


@pytest.mark.private
def test_the_operator_can_name_a_directory_that_we_do_not_know(node, launcher, run_container, refuse):
    (node.root / "opt/gpu").mkdir(parents=True)
    shutil.move(node.root / LIBRARY_DIRECTORY[1:], node.root / "opt/gpu/lib")
    assert "library-dirs" in refuse(env=asking_for("0")).message

    launcher.configure({"library-dirs": ["/opt/gpu/lib"]})

    assert_driver_works(run_container(env=asking_for("0")), node)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a 32-bit driver")
@pytest.mark.node("rtx3050", layout="debian", compat32=True)
@pytest.mark.parametrize(
    ("kind", "directory64", "directory32"),
    [
        (image_kinds.debian, LIBRARY_DIRECTORY, "/usr/lib/i386-linux-gnu"),
        (image_kinds.rhel, "/usr/lib64", "/usr/lib"),
    ],
)
def test_compat32_adds_a_second_set_in_a_directory_of_its_own(
    node, run_container, image, workdir, kind, directory64, directory32
):
    image = image_kinds.add_32bit_probe(kind(image, workdir / "image"), directory32)

    without = run_container(image=image, env=asking_for("0", "compute"))
    container = run_container(image=image, env=asking_for("0", "compute,compat32"))

    assert without.run("probe32 dlopen libcuda.so.1").status == 1
    for prefix in ("", f"{directory32}/"):
        assert container.sh(f"probe32 dlopen {prefix}libcuda.so.1").split()[1] == node.driver_version
    for prefix in ("", f"{directory64}/"):
        assert driver_version(container, f"{prefix}libcuda.so.1") == node.driver_version
