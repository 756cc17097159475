"""Images as users have them: other distributions, read-only, or with a driver of their own."""

import platform

import pytest

from tests.harness import image_kinds, kernel
from tests.harness.compiler import compile_library
from tests.harness.images import LIBRARY_DIRECTORY, copy_image
from tests.harness.inspection import assert_driver_works, driver_version
from tests.harness.specs import as_ordinary_user, asking_for, tmpfs

GPU = asking_for("0")
HOSTS, COMPAT = "the host's", "the image's"


@pytest.fixture
def own_image(image, workdir):
    return copy_image(image, workdir / "image")


@pytest.mark.every_runtime
@pytest.mark.parametrize(
    ("kind", "usual"),
    [
        (image_kinds.ubuntu, LIBRARY_DIRECTORY),
        (image_kinds.rhel, "/usr/lib64"),
        (image_kinds.distroless, LIBRARY_DIRECTORY),
    ],
)
def test_a_user_gets_the_driver_in_each_kind_of_image(node, run_container, image, workdir, kind, usual):
    container = run_container(image=kind(image, workdir / "image"), env=GPU, edit=as_ordinary_user)

    assert_driver_works(container, node)
    assert driver_version(container, f"{usual}/libcuda.so") == node.driver_version
    assert container.stderr == ""


@pytest.mark.parametrize("conf", ["include /etc/ld.so.conf.d/*.conf\n", "/usr/local/cuda/lib64\n"])
def test_the_images_own_directories_stay_in_the_cache_behind_ours(node, run_container, image, workdir, conf):
    root = image_kinds.ubuntu(image, workdir / "image")
    (root / "etc/ld.so.conf").write_text(conf)
    compile_library(root / "usr/local/cuda/lib64/libcudart.so.12", "libcudart.so.12")
    image_kinds.bake_in_driver(root, "/usr/local/cuda/lib64", "999.1")

    container = run_container(image=root, env=GPU)

    for command in ("true", "ldconfig"):
        container.sh(command)
        assert container.dlopen("libcudart.so.12")
        assert driver_version(container) == node.driver_version


@pytest.mark.parametrize(("path_file", "own"), [(None, "/usr/local/lib"), ("/lib:/opt/lib\n", "/opt/lib")])
def test_musl_finds_the_driver_and_keeps_its_search_path(node, run_container, image, workdir, path_file, own):
    root = image_kinds.musl(image, workdir / "image")
    image_kinds.add_driver_library(root, f"{own}/libown.so.1", "libown.so.1", "own")
    if path_file:
        (root / f"etc/ld-musl-{platform.machine()}.path").write_text(path_file)

    container = run_container(image=root, env=asking_for("0", "all"))

    for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0", "/usr/lib/libcuda.so.1"):
        assert driver_version(container, name) == node.driver_version, name
    assert driver_version(container, "libown.so.1") == "own"


@pytest.mark.every_runtime
def test_a_read_only_root_starts(node, run_container):
    container = run_container(env=GPU, edit=lambda spec: spec["root"].update(readonly=True))

    assert "Read-only file system" in container.run("touch /file").output
    assert_driver_works(container, node)


@pytest.mark.every_runtime
def test_a_rootfs_that_is_itself_a_read_only_mount_starts(node, make_bundle, run_container):
    bundle = make_bundle(env=asking_for("0", "all"), mounts=[tmpfs("/run")])
    remount, read_only = 32, 1
    kernel.mount("", bundle.rootfs, flags=kernel.MS_BIND | remount | read_only)

    container = run_container(bundle)

    assert driver_version(container) == driver_version(container, "libEGL_nvidia.so.0") == node.driver_version
    # The simulated NVML reads its GPUs from the firmware directory, which cannot be made here.
    assert container.sh("command -v nvidia-smi").endswith("/nvidia-smi\n")
    assert container.exists("/var/run/nvidia-persistenced/socket")
    assert list(bundle.layer.iterdir()) == []


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda path: path.write_text("stale"), id="a file"),
        pytest.param(lambda path: path.symlink_to("/usr/bin/busybox"), id="a link"),
        pytest.param(lambda path: path.symlink_to("gone"), id="a dangling link"),
        pytest.param(lambda path: path.mkdir(), id="a directory"),
    ],
)
def test_what_the_image_has_under_the_drivers_names_is_replaced(node, run_container, own_image, make):
    for path in (f"{LIBRARY_DIRECTORY}/libnvidia-ml.so.1", "/usr/bin/nvidia-smi"):
        make(own_image / path[1:])

    container = run_container(image=own_image, env=GPU)

    assert_driver_works(container, node)
    assert driver_version(container, f"{LIBRARY_DIRECTORY}/libnvidia-ml.so.1") == node.driver_version


@pytest.mark.parametrize(
    "directory", [LIBRARY_DIRECTORY, "/usr/lib", f"{LIBRARY_DIRECTORY}/glibc-hwcaps/x86-64-v2"]
)
def test_a_newer_driver_baked_into_the_image_never_wins(node, run_container, own_image, directory):
    image_kinds.bake_in_driver(own_image, directory, "999.10.01")

    container = run_container(image=own_image, env=GPU)

    assert driver_version(container) == node.driver_version
    container.sh("ldconfig")
    assert driver_version(container) == node.driver_version


def test_the_empty_files_that_nvidias_toolkit_leaves_in_an_image_do_no_harm(node, run_container, own_image):
    for name in ("libcuda", "libnvidia-ml"):
        empty = own_image / LIBRARY_DIRECTORY[1:] / f"{name}.so.999.10.01"
        empty.touch()
        empty.with_name(f"{name}.so.1").symlink_to(empty.name)
    (own_image / "usr/bin/nvidia-smi").touch()

    assert_driver_works(run_container(image=own_image, env=GPU), node)


@pytest.mark.private
def test_an_image_committed_under_another_driver_gets_this_one(node, run_container, workdir):
    old = node.driver_version
    first = run_container(env=asking_for("0", "all"))
    first.delete()
    committed = copy_image(first.bundle.rootfs, workdir / "committed")
    node.install_driver("535.261.03")
    node.load_driver("535.261.03")

    container = run_container(image=committed, env=GPU)

    assert_driver_works(container, node)
    assert old not in container.sh(f"ls {LIBRARY_DIRECTORY}; ldconfig -p")


def test_an_image_committed_with_graphics_has_no_dangling_manifests_without(run_container, workdir):
    first = run_container(env=asking_for("0", "graphics"))
    first.delete()

    container = run_container(image=copy_image(first.bundle.rootfs, workdir / "committed"), env=GPU)

    # Vulkan's and EGL's loaders open all that they find in their directories.
    assert container.sh("find /etc /usr/share -type l ! -exec test -e {} ';' -print") == ""


@pytest.mark.parametrize(
    ("version", "branches", "winner"),
    [
        pytest.param("535.54.03", None, HOSTS, id="older"),
        pytest.param("550.163.01", None, HOSTS, id="equal"),
        pytest.param("550.200.01", None, HOSTS, id="newer in the same branch"),
        pytest.param("580.95.05", None, COMPAT, id="newer"),
        pytest.param("580.95.05", [535, 550], COMPAT, id="its note lists our branch"),
        pytest.param("550.200.01", [550], COMPAT, id="its note lists its own branch"),
        pytest.param("580.95.05", [535, 570], HOSTS, id="its note lacks our branch"),
        pytest.param("550.54.14", [550], HOSTS, id="older, whatever its note says"),
        pytest.param("580.95.05", [550], HOSTS, id="GeForce", marks=pytest.mark.node("rtx3050")),
        pytest.param("580.95.05", None, HOSTS, id="GeForce, no note", marks=pytest.mark.node("rtx3050")),
    ],
)
def test_the_compat_libcuda_is_used_only_if_newer_and_supported(
    run_container, own_image, version, branches, winner
):
    image_kinds.add_compat_library(own_image, version, branches)
    # Some images put it on the loader's path themselves.
    (own_image / "etc/ld.so.conf.d/00-cuda-compat.conf").write_text(image_kinds.COMPAT_DIRECTORY + "\n")

    container = run_container(image=own_image, env=GPU)

    for command in ("true", "ldconfig"):
        container.sh(command)
        for name in ("libcuda.so.1", "libcuda.so"):
            is_compat = container.dlopen(name).path.startswith(image_kinds.COMPAT_DIRECTORY)
            assert (COMPAT if is_compat else HOSTS) == winner, (command, name)


def test_the_operator_can_turn_forward_compatibility_off(node, install, runtime, run_container, own_image):
    launcher = install(runtime.path, {"cuda-compat": False})
    image_kinds.add_compat_library(own_image, "580.95.05")

    assert (
        driver_version(run_container(program=launcher.path, image=own_image, env=GPU)) == node.driver_version
    )
