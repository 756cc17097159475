"""How a ResourceSlice describes GPUs that the simulator has no model of."""

import pynvml

from gpu_runtime.kubernetes.dra.devices import describe
from gpu_runtime.node.model import Devices, Driver, Gpu, Node

NODE = Node(Driver("580.95.05", (), ()), "13.0", (), Devices({}, {}, {}, {}), (), "")


def entry_of(architecture=0, **fields):
    gpu = Gpu(0, 0, "GPU-a", "000f:01:00.0", "NVIDIA GB10", **fields)
    [device] = describe(NODE, gpu, {"architecture": architecture, "migs": {}}, "")
    return device.entry


def test_a_gpu_with_no_memory_of_its_own_publishes_none():
    assert "capacity" not in entry_of(memory=0)
    assert entry_of(memory=1 << 30)["capacity"] == {"memory": {"value": "1Gi"}}


def test_rubin_is_named():
    assert entry_of(pynvml.NVML_DEVICE_ARCH_RUBIN)["attributes"]["architecture"] == {"string": "Rubin"}
