import errno
import os
import stat
import subprocess

import pytest

from gpu_runtime.simulator import SimulatorError, modules


@pytest.fixture
def build_with_nodes(build):
    def build_or_skip(*args, **options):
        node = build(*args, **options)
        if not node.has_device_nodes or os.statvfs(node.root).f_flag & os.ST_NODEV:
            pytest.skip("needs root, and a temporary directory that allows device nodes")
        return node

    return build_or_skip


def character_devices(node):
    lines = (node.root / "proc/devices").read_text().partition("\n\n")[0].splitlines()[1:]
    return {name: int(major) for major, name in map(str.split, lines)}


def modprobe(node, module):
    return subprocess.run(
        ["/sbin/modprobe", module],
        preexec_fn=lambda: os.chroot(node.driver_root),
        capture_output=True,
        text=True,
    )


def test_procfs_and_sysfs_describe_each_gpu(build):
    node = build("dgx-a100")
    assert node.majors.items() <= character_devices(node).items()
    for gpu in node.gpus:
        text = (node.root / "proc/driver/nvidia/gpus" / gpu.bus_id / "information").read_text()
        fields = dict(map(str.strip, line.split(":", 1)) for line in text.splitlines())
        assert (fields["GPU UUID"], fields["Device Minor"]) == (gpu.uuid, str(gpu.minor))
        device = node.root / "sys/bus/pci/devices" / gpu.bus_id
        assert int((device / "numa_node").read_text()) == gpu.numa_node == gpu.index // 4
        assert sorted(os.listdir(device / "drm")) == list(gpu.drm_nodes)


def test_no_driver_is_behind_any_node(build_with_nodes):
    nodes = [path for path in (build_with_nodes("h100-mig").root / "dev").rglob("*") if path.is_char_device()]
    assert nodes
    for path in nodes:
        with pytest.raises(OSError) as failure:
            os.open(path, os.O_RDONLY)
        assert failure.value.errno == errno.ENXIO


def test_majors_that_real_drivers_hold_are_avoided(build, monkeypatch):
    real = {195, 226, 236, 507, 508}
    monkeypatch.setattr(modules, "_real_majors", lambda: real)
    assert not real & set(build().majors.values())


def test_gentoo_keeps_its_nodes_for_the_video_group(build_with_nodes):
    status = (build_with_nodes(layout="gentoo").root / "dev/nvidia0").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, 27)


def test_repartitioning_replaces_the_capabilities(build):
    node = build("h100-mig")
    before = {device.uuid for device in node.gpus[1].mig_devices}
    node.set_mig(1, ["1g.10gb", "4g.40gb"], create_nodes=False)
    gpu = node.gpus[1]
    capabilities = node.root / "proc/driver/nvidia/capabilities"
    minors = dict(map(str.split, (node.root / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines()))
    assert len(os.listdir(capabilities / f"gpu{gpu.minor}/mig")) == 2
    for device in gpu.mig_devices:
        assert device.uuid not in before
        instances = (f"gi{device.gpu_instance}", f"gi{device.gpu_instance}/ci{device.compute_instance}")
        for instance, minor in zip(instances, device.cap_minors, strict=True):
            access = (capabilities / f"gpu{gpu.minor}/mig/{instance}/access").read_text()
            assert access.startswith(f"DeviceFileMinor: {minor}\n")
            assert minors[f"gpu{gpu.minor}/{instance}/access"] == str(minor)
            assert not (node.root / f"dev/nvidia-caps/nvidia-cap{minor}").exists()


@pytest.mark.parametrize(
    ("profile", "gpu", "instances", "message"),
    [
        ("rtx3050", 0, ["1g.10gb"], "has no MIG"),
        ("h100-mig", 4, [], "GPUs 0-3"),
        ("h100-mig", 0, ["5g.50gb"], "Choose from"),
        ("h100-mig", 0, ["3g.40gb", "3g.40gb", "1g.10gb"], "do not fit"),
        ("h100-mig", 0, ["1g.10gb+me", "1g.10gb+me"], "only one"),
    ],
)
def test_an_impossible_partition_changes_nothing(build, profile, gpu, instances, message):
    node = build(profile)
    before = node.gpus
    with pytest.raises(SimulatorError, match=message):
        node.set_mig(gpu, instances)
    assert node.gpus == before


@pytest.mark.parametrize(
    ("version", "names", "has_imex"),
    [
        ("535.183.01", {"nvidia-frontend"}, False),
        ("545.29.06", {"nvidia", "nvidiactl", "nvidia-modeset"}, False),
        ("550.163.01", {"nvidia", "nvidiactl", "nvidia-modeset", "nvidia-caps-imex-channels"}, True),
    ],
)
def test_each_branch_registers_what_its_source_does(build, version, names, has_imex):
    node = build()
    node.load_driver(version)
    always = {"nvidia-caps", "nvidia-nvlink", "nvidia-uvm"}
    assert {name for name in character_devices(node) if "nvidia" in name} == names | always
    capabilities = node.root / "proc/driver/nvidia/capabilities"
    assert (capabilities / "gpu0/mig").is_dir()
    imex = [path.read_text().split()[1] for path in capabilities.glob("fabric-imex-mgmt")]
    assert imex == ["4323"] * has_imex


def test_an_unloaded_driver_leaves_only_the_pci_devices(build):
    node = build()
    node.load_driver(None)
    assert not any("nvidia" in name for name in character_devices(node))
    for path in ("proc/driver/nvidia", "sys/module/nvidia", "dev/nvidiactl"):
        assert not (node.root / path).exists()
    assert (node.root / "sys/bus/pci/devices/0000:01:00.0/vendor").read_text() == "0x10de\n"


def test_a_reload_can_move_the_dynamic_majors(build_with_nodes):
    node = build_with_nodes()
    before = node.majors["nvidia-uvm"]
    node.load_driver("560.35.03", new_majors=True)
    major = os.major((node.root / "dev/nvidia-uvm").stat().st_rdev)
    assert before != major == character_devices(node)["nvidia-uvm"]
    assert "  560.35.03  " in (node.root / "proc/driver/nvidia/version").read_text()


@pytest.mark.parametrize(("layout", "spelling"), [("ubuntu", "nvidia-uvm"), ("gpu-operator", "nvidia_uvm")])
def test_modprobe_loads_a_module_once_and_makes_no_nodes(build_with_nodes, layout, spelling):
    node = build_with_nodes(layout=layout)
    node.unload_module("nvidia-uvm")
    assert "nvidia-uvm" not in character_devices(node)
    assert [modprobe(node, spelling).returncode for _ in range(2)] == [0, 0]
    assert character_devices(node)["nvidia-uvm"] == node.majors["nvidia-uvm"]
    assert (node.root / "proc/modules").read_text().count("nvidia_uvm ") == 1
    assert not (node.driver_root / "dev/nvidia-uvm").exists()


def test_modprobe_fails_for_a_module_that_is_not_on_disk(build_with_nodes):
    node = build_with_nodes()
    node.unload_module("nvidia-uvm", uninstall=True)
    result = modprobe(node, "nvidia-uvm")
    assert result.returncode == 1
    assert "FATAL: Module nvidia-uvm not found in directory /lib/modules/" in result.stderr
