"""A kept driver is mounted as one directory, which no running container ever loses."""

import os
import shutil

import pytest

from tests.containers.test_driver_upgrades import NEW, OLD, ctl, versions
from tests.harness.inspection import HOST_LIBRARIES, assert_driver_works, driver_version
from tests.harness.specs import asking_for
from tests.harness.ways_in import BY_OUR_WAYS, by_cdi, by_hook, by_wrapper, publish_cdi_spec

PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
SOCKET = "run/nvidia-persistenced/socket"
MOST_MOUNTS = 4  # the tree, a socket, the EGL profile, and the libcuda that a CDI spec names

pytestmark = [pytest.mark.private, pytest.mark.exhaustive, pytest.mark.node("mixed", driver_version=OLD)]


def driver_mounts(container):
    """The options of each mount at or in the driver's directory, by its path from there. The last counts."""
    rows = (line.split() for line in container.read("/proc/self/mountinfo").splitlines())
    return {
        row[4].removeprefix(HOST_LIBRARIES): row[5].split(",")
        for row in rows
        if row[4].startswith(HOST_LIBRARIES)
    }


def listing(container):
    return container.sh(f"find {HOST_LIBRARIES} | sort")


def trees(kept):
    return list(kept.glob("*/trees/*"))


@pytest.mark.parametrize("by_way", BY_OUR_WAYS)
def test_one_mount_gives_what_the_many_gave(node, launcher, runtime, run_container, kept, by_way):
    def start(devices, capabilities):
        return run_container(**by_way(launcher, runtime, devices, capabilities))

    publish_cdi_spec(launcher)
    before = {capabilities: start("0", capabilities) for capabilities in ("utility", "all")}
    ctl(launcher, "install")
    publish_cdi_spec(launcher)

    for capabilities, separate in before.items():
        container = start("0", capabilities)
        assert listing(container) == listing(separate)
        mounts = driver_mounts(container)
        assert len(mounts) <= MOST_MOUNTS < len(driver_mounts(separate))
        assert {"ro", "nosuid", "nodev"} <= set(mounts[""])
    assert_driver_works(container, node)
    # The two share a tree, but each has the profile of its own GPU.
    assert container.read(PROFILE) == separate.read(PROFILE) != start("2", "all").read(PROFILE)


@pytest.mark.parametrize("can_make_trees", [True, False])
def test_a_socket_is_mounted_though_the_specs_tree_has_no_place_for_it(
    node, launcher, runtime, run_container, kept, can_make_trees
):
    ctl(launcher, "install")
    publish_cdi_spec(launcher)
    if not can_make_trees:
        (kept / OLD / "trees").chmod(0o777)
    container = run_container(**by_cdi(launcher, runtime, "0"))

    assert container.sh(f"stat -Lc %F /var/{SOCKET}") == "socket\n"
    assert_driver_works(container, node)


@pytest.mark.parametrize(
    ("event", "by_way"),
    [
        ("uninstall", by_wrapper),
        ("uninstall", by_hook),
        ("a new driver", by_wrapper),
        ("a new driver", by_cdi),
        ("a new copy", by_wrapper),
        ("keep-driver off", by_hook),
    ],
)
def test_a_running_container_keeps_its_libraries(node, launcher, runtime, run_container, kept, by_way, event):
    ctl(launcher, "install")
    publish_cdi_spec(launcher)
    running = run_container(**by_way(launcher, runtime, "0"))
    before = listing(running)
    assert len(driver_mounts(running)) <= MOST_MOUNTS

    if event == "a new copy":
        (kept / OLD / "manifest.json").unlink()
    elif event != "uninstall":
        node.install_driver(NEW)
        node.load_driver(NEW)
        launcher.configure({"keep-driver": event == "a new driver"})
    command = "uninstall" if event == "uninstall" else "install"
    ctl(launcher, command)
    assert (listing(running), driver_version(running)) == (before, OLD)

    running.program = runtime.path  # the launcher may have gone
    running.delete()
    ctl(launcher, command)
    assert (OLD in versions(kept)) == (event == "a new copy")


@pytest.mark.every_runtime
@pytest.mark.rootless
def test_a_rootless_start_gets_a_tree_only_if_it_can_have_one(node, launcher, run_container, kept, caller):
    ctl(launcher, "install")
    without = run_container(env=asking_for("0", "all"))
    for path in (kept / OLD, *kept.glob("*/**/*")):
        os.chown(path, caller.uid, -1)
    container = run_container(env=asking_for("0", "all"))

    assert len(driver_mounts(container)) <= MOST_MOUNTS < len(driver_mounts(without))
    assert listing(container) == listing(without)
    assert_driver_works(container, node)


def test_a_damaged_tree_is_passed_over(node, launcher, run_container, kept):
    ctl(launcher, "install")
    run_container(env=asking_for("0")).delete()
    [tree] = trees(kept)
    (tree / "libcuda.so.1").unlink()

    assert_driver_works(run_container(env=asking_for("0")), node)


def test_a_dry_run_names_the_tree_and_does_not_make_it(launcher, make_bundle, run_container, kept):
    ctl(launcher, "install")
    printed = launcher.run("--dry-run", "-b", make_bundle(env=asking_for("0")).path).stdout
    assert not trees(kept)

    run_container(env=asking_for("0"))
    assert [str(tree) in printed for tree in trees(kept)] == [True]


def test_a_kept_file_that_is_replaced_reaches_new_containers(launcher, run_container, kept):
    ctl(launcher, "install")
    run_container(env=asking_for("0"))
    program = kept / OLD / "files/usr/bin/nvidia-smi"
    shutil.copy(program, kept / "fixed").rename(program)

    container = run_container(env=asking_for("0"))
    assert container.sh("stat -Lc %i /usr/bin/nvidia-smi") == f"{program.stat().st_ino}\n"
