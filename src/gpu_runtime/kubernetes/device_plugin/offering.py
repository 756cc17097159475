"""Says how the plugin's settings offer a node's GPUs, for the node's labels. Pure."""

from __future__ import annotations

from gpu_runtime.kubernetes.common.labels import Offering, Sharing
from gpu_runtime.kubernetes.common.selection import is_named, select_gpus
from gpu_runtime.kubernetes.device_plugin.config import Config
from gpu_runtime.node.model import Gpu, accelerators_of


def offering_of(config: Config, gpus: tuple[Gpu, ...]) -> Offering:
    """Gives each resource the first entry that shares any of it here.

    An entry that keeps the resource's name comes before one that renames, since its pods share without asking to.
    """
    sharing: dict[str, Sharing] = {}
    for share in sorted(config.shares, key=lambda share: share.offered_as != share.resource):
        if not isinstance(share.devices, tuple) or any(
            is_named(share.devices, accelerator)
            for accelerator in accelerators_of(select_gpus(gpus, config.selection, []))
        ):
            is_renamed = share.offered_as != share.resource
            sharing.setdefault(share.resource, Sharing(share.replicas, is_renamed, config.sharing_strategy))
    return Offering(config.mig_strategy, config.selection, sharing, config.mps)
