"""How well each pair of GPUs is connected, in the scores of NVIDIA's plugin."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_runtime.node.model import Gpu, nvml_bus_id
from gpu_runtime.node.nvml.client import ask_about_each

_PER_NVLINK = 100
_SAME_BOARD, _SAME_NUMA_NODE, _SAME_SYSTEM = 60, 20, 10
# By NVML's level of the nearest common ancestor: board, one switch, several, host bridge, NUMA node, system.
_BY_ANCESTOR = {0: _SAME_BOARD, 10: 50, 20: 40, 30: 30, 40: _SAME_NUMA_NODE, 50: _SAME_SYSTEM}

Links = dict[frozenset[str], int]
"""The score of each pair of GPUs, by their two UUIDs."""


def score(links: Links, first: Gpu, second: Gpu) -> int:
    """Scores the link between two GPUs; higher is better. Where NVML gave no answer, the NUMA nodes decide."""
    if first.uuid == second.uuid:
        return _SAME_BOARD
    guess = _SAME_NUMA_NODE if first.numa_node == second.numa_node else _SAME_SYSTEM
    return links.get(frozenset((first.uuid, second.uuid)), guess)


def read_links(libraries: Sequence[str], gpus: Sequence[Gpu], timeout: float) -> Links:
    """Asks NVML how the GPUs are connected. One that does not answer is left out."""
    answers = ask_about_each("topology", libraries, gpus if len(gpus) > 1 else (), timeout)
    bus_ids = {gpu.uuid: nvml_bus_id(gpu.bus_id) for gpu in gpus}
    return {
        frozenset((uuid, other)): _BY_ANCESTOR.get(level, _SAME_SYSTEM)
        + _PER_NVLINK * answer["peers"].count(bus_ids[other])
        for uuid, answer in answers.items()
        for other, level in answer["ancestors"].items()
    }
