"""A package upgrade replaces the driver's files while the old module stays loaded."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.harness import kernel
from tests.harness.inspection import assert_driver_works, assert_has_exactly, driver_version
from tests.harness.launchers import CTL
from tests.harness.specs import asking_for
from tests.harness.waiting import wait_for
from tests.harness.ways_in import BY_OUR_WAYS, by_cdi, cdi_spec_path, publish_cdi_spec

OLD, NEW = "550.90.07", "550.107.02"
MS_NOEXEC, MS_REMOUNT = 8, 32

pytestmark = [pytest.mark.private, pytest.mark.node("h100-mig", driver_version=OLD)]


def ctl(launcher, command, *flags):
    result = launcher.ctl(command, "--bin-dir", launcher.path.parent, *flags)
    assert result.returncode == 0, result.stderr
    return result.stderr


def versions(kept):
    return {path.parent.name for path in kept.glob("*/manifest.json")}


def mount_again(directory, flags=0):
    """No hard link crosses from one mount to another, even on one disk."""
    kernel.bind(directory, directory)
    kernel.mount("", directory, flags=MS_REMOUNT | kernel.MS_BIND | flags)


def libcuda(top):
    [path] = [path for path in top.rglob(f"libcuda.so.{OLD}") if not path.is_symlink()]
    return path


@contextmanager
def watching(launcher, spec):
    command = [CTL, "cdi", "watch", "--output", spec, "--hook-path", launcher.hook, "--interval", "0.05"]
    with subprocess.Popen(command, env={"GPU_RUNTIME_CONFIG": str(launcher.config)}) as watcher:
        try:
            yield
        finally:
            watcher.terminate()


def test_without_a_copy_one_error_names_both_versions_and_the_cure(node, launcher, runtime, make_container):
    node.install_driver(NEW)

    for entrance in BY_OUR_WAYS[:2]:
        message = make_container(**entrance(launcher, runtime, "0")).hook_refusal()
        assert all(word in message for word in (OLD, NEW, "Reboot", "keep-driver"))


def test_with_both_sets_on_disk_the_modules_is_used(node, run_container):
    node.install_driver(NEW, keep_old=True)

    for version in (OLD, NEW):
        node.load_driver(version)
        container = run_container(env=asking_for("0"))
        assert driver_version(container) == driver_version(container, "libnvidia-ml.so.1") == version


@pytest.mark.parametrize("across_mounts", [False, True], ids=["linked", "copied"])
@pytest.mark.exhaustive
def test_gpu_containers_go_on_starting_after_an_upgrade(
    node, launcher, runtime, run_container, kept, across_mounts
):
    if across_mounts:
        mount_again(kept.parent)
    assert str(kept / OLD) in ctl(launcher, "install")
    assert libcuda(kept).samefile(libcuda(node.root)) != across_mounts
    assert json.loads((kept / OLD / "manifest.json").read_text())["version"] == 1
    publish_cdi_spec(launcher)

    node.install_driver(NEW)

    for entrance in BY_OUR_WAYS:
        container = run_container(**entrance(launcher, runtime, "0"))
        assert_driver_works(container, node)
        assert driver_version(container) == OLD
    assert (
        container.sh("stat -Lc %i /usr/bin/nvidia-smi") == f"{next(kept.rglob('nvidia-smi')).stat().st_ino}\n"
    )
    shutil.rmtree(launcher.state_dir)
    container = run_container(env=asking_for("1:0", "all"))
    assert_has_exactly(container, node, [1], node.gpus[1].mig_devices[:1])
    assert driver_version(container, "libGLX_nvidia.so.0") == OLD


@pytest.mark.node("rtx3050", driver_version=OLD, layout="debian")
@pytest.mark.exhaustive
def test_the_copy_lasts_until_the_new_module_is_loaded(node, launcher, run_container, kept):
    ctl(launcher, "install")
    node.install_driver(NEW)
    assert ctl(launcher, "install") == ""
    running = run_container(env=asking_for("0"))
    assert_driver_works(running, node)

    node.load_driver(NEW)
    assert driver_version(run_container(env=asking_for("0"))) == NEW
    assert versions(kept) == {OLD}, "a container's start neither makes a copy nor frees one"

    ctl(launcher, "install")
    assert driver_version(running) == OLD

    running.delete()
    ctl(launcher, "install")
    assert [path.name for path in kept.iterdir()] == [NEW]


@pytest.mark.exhaustive
def test_watch_keeps_each_driver_and_frees_the_last(node, launcher, runtime, run_container, kept):
    spec = cdi_spec_path(launcher)

    def describes(version):
        return spec.exists() and f"{kept}/{version}/lib64/libcuda" in spec.read_text()

    with watching(launcher, spec):
        wait_for(lambda: describes(OLD))
        node.install_driver(NEW)
        node.set_mig(2, ["3g.40gb"])
        [mig] = node.gpus[2].mig_devices
        wait_for(lambda: mig.uuid in spec.read_text())
        container = run_container(**by_cdi(launcher, runtime, mig.uuid))
        assert_has_exactly(container, node, [2], [mig])
        container.delete()

        node.load_driver(NEW)
        wait_for(lambda: describes(NEW))
        assert [path.name for path in kept.iterdir()] == [NEW]


@pytest.mark.exhaustive
def test_uninstall_frees_the_copy_and_a_dry_run_changes_nothing(launcher, kept):
    ctl(launcher, "install", "--dry-run")
    assert not kept.exists()
    ctl(launcher, "install")
    ctl(launcher, "uninstall", "--dry-run")
    assert versions(kept) == {OLD}

    ctl(launcher, "uninstall")
    assert not kept.exists()


@pytest.mark.parametrize("place", ["in RAM", "noexec"])
@pytest.mark.exhaustive
def test_an_unfit_place_is_refused_and_containers_still_start(node, launcher, run_container, kept, place):
    if place == "in RAM":
        kernel.mount("tmpfs", kept.parent, "mode=755")
    else:
        mount_again(kept.parent, MS_NOEXEC)

    warning = ctl(launcher, "install")

    assert_driver_works(run_container(env=asking_for("0")), node)
    assert place in warning and "keep-driver-dir" in warning
    assert not kept.exists()


@pytest.mark.exhaustive
def test_a_spoiled_copy_is_passed_over_and_made_again(node, launcher, make_bundle, kept):
    manifest = kept / OLD / "manifest.json"
    bundle = make_bundle(env=asking_for("0"))

    def uses_the_copy():
        result = launcher.run("--dry-run", "-b", bundle.path)
        assert result.returncode == 0, result.stderr
        return str(kept) in result.stdout

    def empty_a_library():
        path = libcuda(kept)
        path.unlink()
        path.touch()

    ctl(launcher, "install")
    for spoil in (lambda: manifest.write_text("{"), lambda: manifest.chmod(0o666), empty_a_library):
        assert uses_the_copy()
        spoil()
        assert not uses_the_copy()
        ctl(launcher, "install")
    assert uses_the_copy()


@pytest.mark.exhaustive
def test_turning_the_setting_off_for_a_moment_loses_nothing(node, launcher, run_container, kept):
    ctl(launcher, "install")
    node.install_driver(NEW)
    for setting in (False, True):
        launcher.configure({"keep-driver": setting})
        ctl(launcher, "install")

    assert driver_version(run_container(env=asking_for("0"))) == OLD
