"""How well each pair of GPUs is connected, without asking NVML when that can be helped. `nvml.topology` asks."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache
from gpu_runtime.node.cache import FAULT_SECONDS
from gpu_runtime.node.model import Gpu, Links, Node
from gpu_runtime.node.record import recorded_links

# The scores of NVIDIA's plugin.
SAME_BOARD, SAME_NUMA_NODE, SAME_SYSTEM = 60, 20, 10
_ENTRY = "links"


def score(links: Links, first: Gpu, second: Gpu) -> int:
    """Scores the link between two GPUs; higher is better. Where NVML gave no answer, the NUMA nodes decide."""
    if first.uuid == second.uuid:
        return SAME_BOARD
    guess = SAME_NUMA_NODE if first.numa_node == second.numa_node else SAME_SYSTEM
    return links.get(frozenset((first.uuid, second.uuid)), guess)


def load_links(settings: Settings, node: Node) -> Links:
    """Gives the links from the node service's record, or else as `cached_links` does."""
    return recorded_links(settings) or cached_links(settings, node)


def cached_links(settings: Settings, node: Node) -> Links:
    """Gives the links from the cache, or asks NVML. They only improve a choice, so its failure refuses nothing.

    The cache holds until there is a new GPU, or a change of MIG mode, which turns NVLink off.
    """
    working = [gpu for gpu in node.gpus if not gpu.fault]
    present = {(gpu.uuid, gpu.mig_enabled) for gpu in working}
    key = (node.driver.version, settings.host_root)

    def from_cache() -> Links | None:
        known, links = cache.load(settings.state_dir, _ENTRY, key) or (set(), {})
        # No links at all stand for a failure, which is believed only for a while.
        is_believed = bool(links) or cache.is_recent(settings.state_dir, _ENTRY, FAULT_SECONDS)
        return links if present <= known and is_believed else None

    if len(working) < 2:
        return {}
    if (links := from_cache()) is not None:
        return links
    from gpu_runtime.node.nvml.client import nvml_libraries
    from gpu_runtime.node.nvml.topology import read_links
    from gpu_runtime.node.nvml.turns import shared_query

    with shared_query(settings, _ENTRY):
        if (links := from_cache()) is None:
            try:
                links = read_links(nvml_libraries(node.driver), working, settings.nvml_timeout)
            except Refusal:
                links = {}
            cache.store(settings.state_dir, _ENTRY, key, (present, links))
    return links
