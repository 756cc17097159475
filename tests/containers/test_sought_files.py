"""Programs that seek the driver in a way of their own: Vulkan's loader, Proton, and those that Nix built."""

import json
import platform

import pytest

from tests.harness.images import LIBRARY_DIRECTORY, copy_image
from tests.harness.specs import asking_for

GLX = "libGLX_nvidia.so.0"
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a 32-bit driver")


def write_manifest(root, path, library):
    # The format is that of Vulkan-Loader's LoaderDriverInterface.md.
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    icd = {"library_path": library, "api_version": "1.3.277"}
    (root / path).write_text(json.dumps({"file_format_version": "1.0.0", "ICD": icd}))


def usable_manifests(container):
    """Counts, for each word size, the manifests whose library a loader of that size could open."""
    texts = container.sh(
        "for file in /etc/vulkan/icd.d/* /usr/share/vulkan/icd.d/*; do tr -d '\\n' <$file && echo; done 2>&-; :"
    )
    counts = {64: 0, 32: 0}
    for library in (json.loads(text)["ICD"]["library_path"] for text in texts.splitlines()):
        searched = [f"/usr/lib/nvidia-host{below}/{library}" for below in ("", "/lib32")]
        for path in filter(container.exists, [library] if "/" in library else searched):
            counts[32 * int(container.sh(f"od -An -tu1 -j4 -N1 {path}"))] += 1  # EI_CLASS
    return counts


@ON_X86
@pytest.mark.private
@pytest.mark.node(layout="negativo17", compat32=True)
def test_a_manifest_for_each_word_size_is_found_whatever_its_name(node, run_container):
    write_manifest(node.root, "usr/share/vulkan/icd.d/nvidia_icd32.json", f"/usr/lib/{GLX}")

    assert usable_manifests(run_container(env=asking_for("0", "graphics,compat32"))) == {64: 1, 32: 1}
    only_64 = run_container(env=asking_for("0", "graphics"))
    assert only_64.listdir("/etc/vulkan/icd.d") == {"nvidia_icd.x86_64.json"}


@ON_X86
@pytest.mark.private
@pytest.mark.node(compat32=True)
def test_two_manifests_of_the_host_that_say_the_same_become_one(node, run_container):
    write_manifest(node.root, "usr/share/vulkan/icd.d/nvidia_icd.x86_64.json", GLX)

    assert usable_manifests(run_container(env=asking_for("0", "graphics,compat32"))) == {64: 1, 32: 1}


@ON_X86
@pytest.mark.node(compat32=True)
@pytest.mark.parametrize("library", [GLX, f"{LIBRARY_DIRECTORY}/{GLX}", f"/nowhere/{GLX}"])
def test_the_images_own_manifest_is_not_repeated(run_container, image, workdir, library):
    own, path = copy_image(image, workdir / "image"), "usr/share/vulkan/icd.d/mine.json"
    write_manifest(own, path, library)

    container = run_container(image=own, env=asking_for("0", "graphics,compat32"))

    assert usable_manifests(container) == {64: 1, 32: 1}
    assert container.exists(f"/{path}")


def test_a_manifest_that_the_environment_names_is_there(run_container, image, workdir):
    own, ours = copy_image(image, workdir / "image"), "/etc/vulkan/icd.d/nvidia_icd.json"
    write_manifest(own, "usr/share/vulkan/icd.d/nvidia_icd.json", GLX)

    assert run_container(image=own, env=asking_for("0", "graphics") | {"VK_DRIVER_FILES": ours}).exists(ours)


@ON_X86
@pytest.mark.node(compat32=True)
def test_a_second_start_on_the_same_rootfs_adds_no_manifest(run_container, image, workdir):
    own = copy_image(image, workdir / "image")
    write_manifest(own, "usr/share/vulkan/icd.d/mine.json", f"{LIBRARY_DIRECTORY}/{GLX}")
    first = run_container(image=own, env=asking_for("0", "graphics,compat32"))
    first.delete()

    assert usable_manifests(run_container(first.bundle)) == {64: 1, 32: 1}


@pytest.mark.private
def test_ngx_brings_the_dlls_to_where_proton_looks(node, run_container):
    wine = node.root / LIBRARY_DIRECTORY[1:] / "nvidia/wine"
    wine.mkdir(parents=True, exist_ok=True)
    for name in ("nvngx.dll", "_nvngx.dll"):
        (wine / name).write_text(name)

    container = run_container(env=asking_for("0", "graphics,ngx"))

    beside = container.dlopen(GLX).path.rpartition("/")[0] + "/nvidia/wine"
    assert container.sh(f"cat {beside}/nvngx.dll {beside}/_nvngx.dll") == "nvngx.dll_nvngx.dll"
    assert not run_container(env=asking_for("0", "graphics")).exists("/usr/lib/nvidia/wine/nvngx.dll")


def test_a_nix_image_finds_the_driver_with_no_linker_cache(node, run_container, image, workdir):
    own = copy_image(image, workdir / "image")
    (own / "nix/store").mkdir(parents=True)

    container = run_container(image=own, env=asking_for("0"))

    assert container.dlopen("/run/opengl-driver/lib/libcuda.so.1").driver_version == node.driver_version
    container.sh(f"rm /etc/ld.so.cache {LIBRARY_DIRECTORY}/libnvidia-*")
    assert container.dlopen("libnvidia-ptxjitcompiler.so.1")
    assert not run_container(env=asking_for("0")).exists("/run/opengl-driver")


def test_graphics_brings_the_node_that_vulkan_presents_through(run_container):
    assert "/dev/nvidia-modeset" in run_container(env=asking_for("0", "graphics")).nvidia_nodes()
