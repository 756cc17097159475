"""From a node's features to its labels. The expected values are gpu-feature-discovery's, but where noted."""

import itertools
import re

import pytest

from gpu_runtime.kubernetes.common.features import Features, GpuFeatures, Vgpu, parse_vgpu
from gpu_runtime.kubernetes.common.labels import make_labels
from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.kubernetes.device_plugin.config import Config, Share
from gpu_runtime.kubernetes.device_plugin.offering import offering_of
from gpu_runtime.node.model import Gpu, MigDevice

GPU = "nvidia.com/gpu"
# IsValidLabelValue, in k8s.io/apimachinery/pkg/util/validation.
VALID = re.compile(r"(?=.{0,63}$)(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?")


def gpu(name="NVIDIA H100", migs=None, **fields):
    return {"name": name, "migs": migs, "memory": 80 << 30, "compute_capability": "9.0"} | fields


def labels(*described, driver="550.54.01", machine="DGX H100", extras=(), **config):
    gpus = []
    for index, fields in enumerate(map(dict, described)):
        profiles = fields.pop("migs")
        migs = [MigDevice(n, f"MIG-{index}{n}", name, n, 0, 1 << 30) for n, name in enumerate(profiles or ())]
        fields |= {"mig_enabled": profiles is not None, "mig_devices": tuple(migs)}
        gpus.append(Gpu(index, index, f"GPU-{index}", f"0000:0{index}:00.0", **fields))
    by_uuid = {one.uuid: extra or GpuFeatures() for one, extra in itertools.zip_longest(gpus, extras)}
    features = Features(driver, "12.4", machine, tuple(gpus), by_uuid)
    found = make_labels(features, offering_of(Config(**config), features.gpus), [])
    assert all(VALID.fullmatch(value) for value in found.values())
    return {name.removeprefix("nvidia.com/"): value for name, value in found.items()}


def summary(found, resource="gpu"):
    return " ".join(
        found[f"{resource}.{key}"] for key in ("product", "count", "replicas", "sharing-strategy")
    )


@pytest.mark.parametrize(
    ("gpus", "config", "expected"),
    [
        ([gpu(), gpu()], {}, "NVIDIA-H100 2 1 none"),
        ([gpu()], {"shares": (Share(GPU, GPU, 4, None),)}, "NVIDIA-H100-SHARED 1 4 time-slicing"),
        ([gpu()], {"shares": (Share(GPU, f"{GPU}.shared", 4, None),)}, "NVIDIA-H100 1 4 time-slicing"),
        ([gpu(migs=["7g.80gb"])], {}, "NVIDIA-H100 1 0 none"),
        ([gpu(migs=["7g.80gb"]), gpu()], {}, "NVIDIA-H100 2 1 none"),
        ([gpu()], {"mig_strategy": "single"}, "NVIDIA-H100 1 1 none"),
        ([gpu(migs=["1g.10gb+me"])] * 2, {"mig_strategy": "single"}, "NVIDIA-H100-MIG-1g.10gb.me 2 1 none"),
        ([gpu(migs=["1g.10gb"]), gpu()], {"mig_strategy": "single"}, "NVIDIA-H100-MIG-INVALID 0 0 "),
        ([gpu(migs=["1g.10gb", "2g.20gb"])], {"mig_strategy": "single"}, "NVIDIA-H100-MIG-INVALID 0 0 "),
        ([gpu(migs=[])], {"mig_strategy": "single"}, "NVIDIA-H100-MIG-INVALID 0 0 "),
        # The rest are our own: NVIDIA's program picks at random, fails, or has no such setting.
        ([gpu("A"), gpu("B"), gpu("B")], {}, "B 2 1 none"),
        ([gpu("B"), gpu("A")], {}, "B 1 1 none"),
        ([gpu("B", memory=0, fault="lost"), gpu("A")], {}, "B 1 1 none"),
        ([gpu("A", migs=[]), gpu("A", migs=[]), gpu("B")], {}, "B 1 1 none"),
        ([gpu("A"), gpu("B")], {"selection": Selection(exclude=("0",))}, "B 1 1 none"),
        ([gpu()], {"shares": (Share(GPU, GPU, 4, ("5",)),)}, "NVIDIA-H100 1 1 none"),
        (
            [gpu(), gpu()],
            {"shares": (Share(GPU, f"{GPU}-small", 8, ("0",)), Share(GPU, GPU, 2, None))},
            "NVIDIA-H100-SHARED 2 2 time-slicing",
        ),
        (
            [gpu(memory=0, fault="lost"), gpu(migs=["1g.10gb"])],
            {"mig_strategy": "single"},
            "NVIDIA-H100-MIG-1g.10gb 1 1 none",
        ),
    ],
)
def test_what_the_gpu_resource_is_called(gpus, config, expected):
    assert summary(labels(*gpus, **config)) == expected


def test_each_profile_is_described_under_mixed():
    small = "nvidia.com/mig-1g.10gb"
    node = gpu(migs=["1g.10gb", "1g.10gb", "3g.40gb"])
    found = labels(node, mig_strategy="mixed", shares=(Share(small, small, 2, None),))
    assert summary(found, "mig-1g.10gb") == "NVIDIA-H100-MIG-1g.10gb-SHARED 2 2 time-slicing"
    assert summary(found, "mig-3g.40gb") == "NVIDIA-H100-MIG-3g.40gb 1 1 none"


def test_a_product_that_is_too_long_keeps_its_profile_and_its_warning():
    node = gpu("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", migs=["1g.24gb+gfx"])
    found = labels(node, mig_strategy="single", shares=(Share(GPU, GPU, 2, None),))
    assert found["gpu.product"] == "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Work-MIG-1g.24gb.gfx-SHARED"


@pytest.mark.parametrize(
    ("machine", "value"),
    [
        ("Standard PC (i440FX + PIIX, 1996)", "Standard-PC-i440FX-PIIX-1996"),
        ("To be filled by O.E.M.", "To-be-filled-by-O.E.M"),
        ("ThinkSystem SR670 -[7Y37CTO1WW]-", "ThinkSystem-SR670--7Y37CTO1WW"),
        ("服务器\nx=y", "xy"),
        ("a" * 62 + " b", "a" * 62),
    ],
)
def test_any_machine_name_gives_a_valid_value(machine, value):
    assert labels(gpu(), machine=machine)["gpu.machine"] == value


@pytest.mark.parametrize(
    ("capability", "family"),
    [("7.2", "volta"), ("7.5", "turing"), ("8.9", "ada-lovelace"), ("11.0", "undefined"), ("0.0", None)],
)
def test_the_family_follows_the_compute_capability(capability, family):
    assert labels(gpu(compute_capability=capability)).get("gpu.family") == family


@pytest.mark.parametrize(("driver", "revision"), [("550.54.01", "01"), ("550.67", "")])
def test_the_drivers_revision_is_text(driver, revision):
    assert labels(gpu(), driver=driver)["cuda.driver-version.revision"] == revision


@pytest.mark.parametrize(
    ("cliques", "label"), [(["u.1", ""], "u.1"), (["u.1", "u.2"], None), (["", ""], None)]
)
def test_a_clique_is_named_only_if_the_gpus_agree(cliques, label):
    extras = [GpuFeatures(clique=clique) for clique in cliques]
    assert labels(gpu(), gpu(), extras=extras).get("gpu.clique") == label


def configuration_space(capabilities):
    space = bytearray(256)
    space[0x06], space[0x34] = 0x10, 0x40
    for place, data in capabilities.items():
        space[place : place + len(data)] = data
    return bytes(space)


HOST_DRIVER = b"\x00\x16" + b"550.90.05\0" + b"r550_00\0\0\0"


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (
            configuration_space({0x40: b"\x05\x60", 0x60: b"\x09\x00\x1eVF\x07\x03x" + HOST_DRIVER}),
            Vgpu(True, "550.90.05", "r550_00"),
        ),
        (configuration_space({0x40: b"\x09\x00\x09VF\x07\x00\x07\x00"}), Vgpu(True)),
        (configuration_space({0x40: b"\x09\x00\x14\x01"}), Vgpu(False)),
        (configuration_space({0x40: b"\x05\x40"}), Vgpu(False)),
        (b"\xff" * 256, Vgpu(False)),
        (bytes(64), None),
    ],
    ids=["guest", "no version", "passed through", "a loop", "off the bus", "unprivileged"],
)
def test_a_virtual_gpu_is_told_by_its_pci_capability(space, expected):
    assert parse_vgpu(space) == expected
