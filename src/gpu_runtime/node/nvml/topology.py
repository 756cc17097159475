"""How well each pair of GPUs is connected, in the scores of NVIDIA's plugin."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_runtime.node.links import SAME_BOARD, SAME_NUMA_NODE, SAME_SYSTEM
from gpu_runtime.node.model import Gpu, Links, nvml_bus_id
from gpu_runtime.node.nvml.client import ask_about_each

_PER_NVLINK = 100
# By NVML's level of the nearest common ancestor: board, one switch, several, host bridge, NUMA node, system.
_BY_ANCESTOR = {0: SAME_BOARD, 10: 50, 20: 40, 30: 30, 40: SAME_NUMA_NODE, 50: SAME_SYSTEM}


def read_links(libraries: Sequence[str], gpus: Sequence[Gpu], timeout: float) -> Links:
    """Asks NVML how the GPUs are connected. One that does not answer is left out."""
    answers = ask_about_each("topology", libraries, gpus if len(gpus) > 1 else (), timeout)
    bus_ids = {gpu.uuid: nvml_bus_id(gpu.bus_id) for gpu in gpus}
    return {
        frozenset((uuid, other)): _BY_ANCESTOR.get(level, SAME_SYSTEM)
        + _PER_NVLINK * answer["peers"].count(bus_ids[other])
        for uuid, answer in answers.items()
        for other, level in answer["ancestors"].items()
    }
