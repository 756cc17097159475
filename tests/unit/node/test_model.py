"""Brands, and the nodes of a GPU that is known only from procfs."""

import pynvml
import pytest

from gpu_runtime.node import procfs
from gpu_runtime.node.devices import read_devices
from gpu_runtime.node.model import BRANDS, ProcfsGpu, is_consumer_model


def test_brands_are_in_the_order_of_nvmls_numbers():
    numbers = {name: number for number, name in enumerate(BRANDS)}
    assert numbers["geforce"] == pynvml.NVML_BRAND_GEFORCE
    assert numbers["nvidia"] == pynvml.NVML_BRAND_NVIDIA
    assert numbers["titanrtx"] == pynvml.NVML_BRAND_TITAN_RTX


@pytest.mark.parametrize(
    ("model", "expected"),
    [("NVIDIA GeForce RTX 3050", True), ("TITAN V", True), ("NVIDIA RTX A6000", False), ("Tesla T4", False)],
)
def test_a_consumer_gpu_is_told_by_its_name(model, expected):
    assert is_consumer_model(model) == expected


@pytest.mark.parametrize(
    ("majors", "expected"), [({"nvidia": 507}, 507), ({"nvidia-frontend": 9}, 9), ({}, 195)]
)
def test_the_gpus_major(majors, expected):
    assert procfs.gpu_major(majors) == expected


def test_procfs_alone_gives_a_gpus_nodes(settings, write):
    write("proc/devices", "507 nvidia\n508 nvidia-caps\n")
    write("proc/driver/nvidia-caps/mig-minors", "gpu3/gi0/access 408\ngpu4/gi0/access 543\n")
    gpus = [ProcfsGpu("a", "", None, 3, False), ProcfsGpu("b", "", None, None, False)]
    devices = read_devices(settings, gpus, drm=False, features=frozenset(["mig-config"]), imex_channels=())
    assert {path: (node.major, node.minor) for path, node in devices.nodes.items()} == {
        "/dev/nvidiactl": (507, 255),
        "/dev/nvidia3": (507, 3),
        "/dev/nvidia-caps/nvidia-cap408": (508, 408),
    }
