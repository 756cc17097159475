"""MIG management, IMEX channels, GDS, MOFED, NVSwitch and GDRCopy, and the daemons' sockets."""

import errno
import os
import stat

import pytest

from tests.harness.bundles import bind_mount
from tests.harness.inspection import open_gpus
from tests.harness.probe import PERMITTED
from tests.harness.specs import asking_for, privileged

# One GPU more than the profile's gives this file a node of its own, to add devices to.
pytestmark = pytest.mark.node("h100-mig", gpu_count=5)

CHANNELS = "/dev/nvidia-caps-imex-channels"
# Feature -> its variable and value, and the nodes that it brings.
FEATURES = {
    "gds": ("NVIDIA_GDS", "enabled", ["/dev/nvidia-fs0", "/dev/nvidia-fs1"]),
    "mofed": ("NVIDIA_MOFED", "enabled", ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]),
    "nvswitch": ("NVIDIA_NVSWITCH", "enabled", ["/dev/nvidia-nvswitchctl", "/dev/nvidia-nvswitch0"]),
    "gdrcopy": ("NVIDIA_GDRCOPY", "enabled", ["/dev/gdrdrv"]),
    "imex": ("NVIDIA_IMEX_CHANNELS", "0,7", [f"{CHANNELS}/channel0", f"{CHANNELS}/channel7"]),
    "mig-config": ("NVIDIA_MIG_CONFIG_DEVICES", "all", ["/dev/nvidia-caps/nvidia-cap1"]),
    "mig-monitor": ("NVIDIA_MIG_MONITOR_DEVICES", "all", ["/dev/nvidia-caps/nvidia-cap2"]),
}
ALL_NODES = [path for _, _, paths in FEATURES.values() for path in paths]
SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")


@pytest.fixture
def node(node, in_sandbox):
    if not (node.root / "etc/cufile.json").exists():
        others = [path for name in ("gds", "mofed", "nvswitch", "gdrcopy") for path in FEATURES[name][2]]
        for directory in ("dev/infiniband", "run/udev/data", "run/nvidia-fabricmanager", "tmp/nvidia-mps"):
            (node.root / directory).mkdir(parents=True)
        for minor, path in enumerate([*others, "/dev/infiniband/umad0"]):
            os.mknod(
                node.root / path[1:], stat.S_IFCHR | 0o666, os.makedev(node.majors["nvidia-nvlink"], minor)
            )
        os.mknod(node.root / "run" / SOCKETS[1], stat.S_IFSOCK | 0o777)
        (node.root / "etc/cufile.json").write_text("{}")
    return node


def asking(*features, devices="0"):
    return asking_for(devices) | dict(FEATURES[name][:2] for name in features)


def feature_nodes(container):
    return [path for path in ALL_NODES if container.open_device(path) in PERMITTED]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_brings_its_own_nodes(run_container, feature):
    container = run_container(env=asking(feature), edit=privileged)

    assert feature_nodes(container) == FEATURES[feature][2]
    assert not container.exists("/dev/infiniband/umad0")
    assert container.exists("/etc/cufile.json") == container.exists("/run/udev/data") == (feature == "gds")


@pytest.mark.every_runtime
def test_all_features_work_together(run_container):
    container = run_container(env=asking(*FEATURES), edit=privileged)

    assert feature_nodes(container) == ALL_NODES
    for path in ("/etc/cufile.json", "/run/udev/new"):
        assert "Read-only file system" in container.run(f": >>{path}").output


@pytest.mark.parametrize(
    "env",
    [asking(*FEATURES, devices="void"), asking_for("0") | {"NVIDIA_GDS": "1", "NVIDIA_IMEX_CHANNELS": "all"}],
    ids=["with no GPU request", "with other words"],
)
def test_features_that_are_not_properly_asked_for_bring_nothing(run_container, env):
    assert feature_nodes(run_container(env=env, edit=privileged)) == []


@pytest.mark.parametrize("feature", FEATURES)
def test_the_operator_can_refuse_a_feature(install, runtime, refuse, feature):
    strict = install(runtime.path, {"features": dict.fromkeys(FEATURES, "refuse")})

    assert f"features.{feature}" in refuse(program=strict.path, env=asking(feature), edit=privileged).message


def test_the_operator_can_ignore_features(node, install, runtime, run_container):
    deaf = install(runtime.path, {"features": dict.fromkeys(FEATURES, "ignore")})

    container = run_container(program=deaf.path, env=asking(*FEATURES), edit=privileged)

    assert open_gpus(container, node) == {0}
    assert feature_nodes(container) == []
    warnings = " ".join(record.get("message", "") for record in deaf.records(container.id))
    assert all(f"features.{name}" in warnings for name in FEATURES)


@pytest.mark.parametrize(
    ("env", "edit", "words"),
    [
        (asking("mig-monitor"), None, "CAP_SYS_ADMIN"),
        (asking("mig-config"), None, "CAP_SYS_ADMIN"),
        (asking("mig-config", devices="1:0"), privileged, "whole GPUs"),
        (asking() | {"NVIDIA_MIG_CONFIG_DEVICES": "0"}, privileged, "only valid value"),
        (asking() | {"NVIDIA_IMEX_CHANNELS": "1048576"}, None, "from 0 to 1048575"),
    ],
)
def test_a_feature_that_is_wrongly_asked_for_is_refused(refuse, env, edit, words):
    assert words in refuse(env=env, edit=edit).message


def test_a_mig_manager_reaches_every_instance_of_its_own_gpus_only(node, run_container):
    container = run_container(env=asking("mig-config", devices="1"), edit=privileged)

    own, foreign = (node.gpus[index].mig_devices[0].cap_minors[1] for index in (1, 3))
    major = node.majors["nvidia-caps"]
    assert container.open_device(f"/dev/nvidia-caps/nvidia-cap{own}") in PERMITTED
    assert container.open_device(f"/dev/nvidia-caps/nvidia-cap{own + 1}") in PERMITTED  # not made yet
    assert container.make_and_open_device(major, own) in PERMITTED
    assert container.run(f"probe mknod {major} {foreign}").output.strip() in (
        str(errno.EPERM),
        "mknod: Operation not permitted",
    )
    assert container.listdir("/proc/driver/nvidia/capabilities") == {
        "fabric-imex-mgmt",
        "mig",
        f"gpu{node.gpus[1].minor}",
    }


def test_a_mounted_imex_channel_beats_the_variable(install, runtime, run_container):
    launcher = install(runtime.path, {"requests": {"accept-volume-mounts": True}})
    mount = bind_mount("/dev/null", "/var/run/nvidia-container-devices/imex/3")

    container = run_container(program=launcher.path, env=asking("imex"), mounts=[mount])

    assert container.listdir(CHANNELS) == {"channel3"}


def test_utility_brings_the_daemons_sockets(node, run_container):
    container = run_container(env=asking_for("0", "utility"))

    for name in SOCKETS:
        assert container.sh(f"stat -Lc '%F %i' /var/run/{name}").split() == [
            "socket",
            str((node.root / "run" / name).stat().st_ino),
        ]
    assert not container.exists("/tmp/nvidia-mps")


def test_compute_brings_the_directory_that_mps_listens_in(node, run_container):
    container = run_container(env=asking_for("0", "compute"))

    container.sh("touch /tmp/nvidia-mps/pipe")

    assert (node.root / "tmp/nvidia-mps/pipe").exists()
    assert not container.exists(f"/var/run/{SOCKETS[0]}")


@pytest.mark.private
def test_an_operator_can_limit_imex_to_the_channels_that_exist(launcher, run_container, refuse):
    made = asking_for("0") | {"NVIDIA_IMEX_CHANNELS": "3"}
    run_container(env=made)
    launcher.configure({"create-imex-channels": False})

    assert run_container(env=made).exists("/dev/nvidia-caps-imex-channels/channel3")
    assert "create-imex-channels" in refuse(env=made | {"NVIDIA_IMEX_CHANNELS": "77"}).message


def test_nvidia_imex_can_learn_the_minor_of_its_capability(run_container):
    container = run_container(env=asking_for("0"))
    assert "DeviceFileMinor: 4323\n" in container.read("/proc/driver/nvidia/capabilities/fabric-imex-mgmt")
    assert not container.exists("/dev/nvidia-caps/nvidia-cap4323")
