import errno
import os
import stat
import subprocess
import sys

import pytest
import yaml

from gpu_runtime.simulator import SimulatedNode, SimulatorError, build_node


@pytest.mark.parametrize("name", ["node", "a node: #1"])
def test_the_configuration_points_at_the_node(tmp_path, name):
    root = tmp_path / name
    assert yaml.safe_load(build_node(root).config.read_text()) == {
        "version": 1,
        "driver-root": str(root),
        "dev-root": str(root),
        "host-root": str(root),
        "state-dir": f"{root}/run/gpu-runtime",
        "data-dir": f"{root}/var/lib/gpu-runtime",
        "log-file": f"{root}/gpu-runtime.log",
        "keep-driver-dir": f"{root}/var/lib/gpu-runtime/drivers",
    }


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"profile": "rtx9"}, "rtx3050, dgx-a100, h100-mig"),
        ({"layout": "wsl"}, "ubuntu, debian"),
        ({"driver_version": "../550"}, "550.163.01"),
        ({"gpu_count": 0}, "1 to 64"),
        ({"gpu_count": 65}, "1 to 64"),
    ],
)
def test_a_bad_argument_is_refused_with_the_choices(build, tmp_path, options, cure):
    with pytest.raises(SimulatorError, match=cure):
        build(**options)
    assert not (tmp_path / "node").exists()


def test_a_directory_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "usr").write_text("mine")
    with pytest.raises(SimulatorError, match="not an earlier simulated node"):
        build_node(tmp_path)
    assert os.listdir(tmp_path) == ["usr"]


def test_without_a_compiler_nothing_is_built(tmp_path):
    code = "import sys, gpu_runtime.simulator as s; s.build_node(sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "node"],
        env={**os.environ, "PATH": str(tmp_path), "CC": ""},
        capture_output=True,
        text=True,
    )
    assert "SimulatorError: a simulated node needs a C compiler" in result.stderr
    assert os.listdir(tmp_path) == []


def test_a_failure_half_way_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "link", full_disk)
    with pytest.raises(SimulatorError, match="No space left"):
        build_node(tmp_path / "new/node")
    assert os.listdir(tmp_path) == []


def test_a_rebuild_replaces_the_node_and_keeps_files_beside_it(build):
    root = build(layout="nixos").root
    (root / "notes.txt").write_text("mine")
    assert len(build("dgx-a100").gpus) == 8
    assert not (root / "nix").exists()
    assert (root / "notes.txt").read_text() == "mine"


def test_every_handle_on_a_node_sees_a_change(build):
    node = build("h100-mig")
    SimulatedNode.open(node.root).set_mig(0, ["7g.80gb"])
    assert [device.profile for device in node.gpus[0].mig_devices] == ["7g.80gb"]


def test_opening_another_directory_says_how_to_build_a_node(tmp_path):
    with pytest.raises(SimulatorError, match="gpu-runtime-ctl simulate"):
        SimulatedNode.open(tmp_path)


@pytest.mark.parametrize("count", [2, 5, 64])
def test_gpus_are_distinct_and_no_index_is_its_minor(build, count):
    gpus = build(gpu_count=count).gpus
    for field in ("uuid", "bus_id", "minor", "drm_nodes"):
        assert len({getattr(gpu, field) for gpu in gpus}) == count
    assert all(gpu.index != gpu.minor for gpu in gpus)


def test_without_privilege_the_device_nodes_are_left_out(build, monkeypatch):
    mknod = os.mknod

    def unprivileged(path, mode, device=0):
        if stat.S_ISCHR(mode):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        mknod(path, mode, device)

    monkeypatch.setattr(os, "mknod", unprivileged)
    node = build()
    assert not node.has_device_nodes
    assert os.listdir(node.root / "dev") == ["kmsg"]
    assert (node.root / "run/nvidia-persistenced/socket").is_socket()


def test_a_strict_umask_does_not_hide_the_driver_from_container_users(build):
    previous = os.umask(0o077)
    try:
        node = build()
    finally:
        os.umask(previous)
    assert all(path.lstat().st_mode & stat.S_IROTH for path in (node.root / "usr").rglob("*"))
