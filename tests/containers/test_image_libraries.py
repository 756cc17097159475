"""Images rely on the runtime's ldconfig for libraries of their own."""

import pytest

from tests.harness.bundles import bind_mount
from tests.harness.compiler import compile_library
from tests.harness.images import copy_image
from tests.harness.inspection import driver_version

GPU = {"NVIDIA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def cuda_image(image, workdir):
    root = copy_image(image, workdir / "cuda-image")
    (root / "etc/ld.so.conf.d/cuda.conf").write_text("/usr/local/cuda/lib64\n/opt/tools\n")
    return root


@pytest.mark.parametrize("linker_cache", ["ldconfig", "merge"])
@pytest.mark.matrix
def test_libraries_in_a_volume_load(cuda_image, workdir, install, runtime, run_container, node, linker_cache):
    compile_library(workdir / "volume/lib64/libcudnn.so.9", "libcudnn.so.9")
    launcher = install(runtime.path, {"linker-cache": linker_cache})
    mounts = [bind_mount(workdir / "volume", "/usr/local/cuda")]

    container = run_container(image=cuda_image, env=GPU, mounts=mounts, program=launcher.path)

    assert container.dlopen("libcudnn.so.9").path == "/usr/local/cuda/lib64/libcudnn.so.9"
    assert driver_version(container) == node.driver_version
    assert [path.name for path in (workdir / "volume").rglob("*")] == ["lib64", "libcudnn.so.9"]


def test_a_library_with_no_soname_link_gets_one(cuda_image, run_container):
    compile_library(cuda_image / "opt/tools/libtool.so.1.2.3", "libtool.so.1")

    container = run_container(image=cuda_image, env=GPU)

    assert container.dlopen("libtool.so.1").path == "/opt/tools/libtool.so.1.2.3"
