"""A volume hides what we write below it, and must not leave a container without its driver."""

import json
import shutil

import pytest

from tests.harness.bundles import bind_mount
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.inspection import assert_driver_works, driver_version
from tests.harness.specs import asking_for, tmpfs

SOCKET = "/var/run/nvidia-persistenced/socket"


@pytest.fixture
def volume_over(image, workdir):
    """A volume that holds what the image has at that path, as Docker fills a new one."""

    def volume_over(path, *options):
        return bind_mount(
            shutil.copytree(image / path[1:], workdir / "volume", symlinks=True), path, *options
        )

    return volume_over


@pytest.mark.parametrize("path", ["/etc", "/usr", "/usr/bin", "/usr/lib", LIBRARY_DIRECTORY, "/run"])
def test_the_driver_works_under_a_volume(node, run_container, volume_over, path):
    container = run_container(env=asking_for("0", "all"), mounts=[volume_over(path)])

    assert_driver_works(container, node)
    assert container.exists(SOCKET)
    for manifest in ("/etc/vulkan/icd.d/nvidia_icd.json", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"):
        assert container.dlopen(json.loads(container.read(manifest))["ICD"]["library_path"])


@pytest.mark.parametrize(
    "path", ["/etc", "/etc/ld.so.conf.d", "/usr/bin", "/usr/lib", LIBRARY_DIRECTORY, "/run"]
)
def test_the_driver_loads_under_a_read_only_volume(node, run_container, volume_over, path):
    container = run_container(env=asking_for("0", "all"), mounts=[volume_over(path, "ro")])

    for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"):
        assert driver_version(container, name) == node.driver_version
    assert container.sh("command -v nvidia-smi").endswith("/nvidia-smi\n")


@pytest.mark.every_runtime
def test_empty_file_systems_on_etc_and_run(node, run_container):
    container = run_container(env=asking_for("0"), mounts=[tmpfs("/etc"), tmpfs("/run")])

    assert_driver_works(container, node)
    assert container.exists(SOCKET)


def test_a_volume_on_the_linker_cache_alone(node, image, run_container):
    cache = bind_mount(image / "etc/ld.so.cache", "/etc/ld.so.cache", "ro")

    container = run_container(env=asking_for("0") | {"LD_LIBRARY_PATH": "/opt/lib"}, mounts=[cache])

    assert_driver_works(container, node)
    assert container.sh("echo $LD_LIBRARY_PATH").endswith(":/opt/lib\n")


def test_a_file_that_the_user_mounts_in_place_of_ours_stays(run_container, workdir):
    (workdir / "own.json").write_text("the user's")
    path = "/etc/vulkan/icd.d/nvidia_icd.json"

    container = run_container(
        env=asking_for("0", "graphics"), mounts=[bind_mount(workdir / "own.json", path)]
    )

    assert container.read(path) == "the user's"
