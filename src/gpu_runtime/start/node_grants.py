"""Grants the GPUs of a vendor whose driver lends no files. A container gets device nodes and their groups."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.config.settings import Settings
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Accelerator
from gpu_runtime.node.vendors import vendors_of
from gpu_runtime.plan.devices import plan_devices
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.model import Device
from gpu_runtime.plan.select import select_accelerators
from gpu_runtime.request.ids import ALL
from gpu_runtime.request.model import Request, Requested


class NodeGrant(NamedTuple):
    """All that one such request brings."""

    request: Request
    accelerators: tuple[Accelerator, ...]
    devices: tuple[Device, ...]


def decide_nodes(request: Request, settings: Settings, warnings: list[str]) -> NodeGrant:
    """Finds the GPUs that the request names, and their nodes. Nothing is changed."""
    node = load_node(settings, Scope(vendor=request.vendor), warnings)
    accelerators = select_accelerators(request, node, warnings)
    if settings.sharing_policy == "exclusive":
        warnings.append(f"sharing.policy is exclusive, but {request.vendor.name}'s GPUs are always shared.")
    return NodeGrant(
        request, accelerators, plan_devices(request, accelerators, node, Image(), settings, warnings)
    )


def without_absent_vendors(requested: Requested, settings: Settings, warnings: list[str]) -> Requested:
    """Drops the `all` of a vendor that this host lacks, if the container also asks for one that it has.

    An image that is built for both vendors sets NVIDIA_VISIBLE_DEVICES=all, whichever it is to run on.
    """
    if len(requested.requests) < 2:
        return requested
    present = vendors_of(settings)
    absent = [one for one in requested.requests if one.vendor not in present and one.ids == (ALL,)]
    for request in absent:
        lacking = f"{request.vendor.name} GPU with a driver"
        warnings.append(f"{request.source} asks for all, but this host has no {lacking}.")
    return requested._replace(
        request=None if requested.request in absent else requested.request,
        others=tuple(one for one in requested.others if one not in absent),
    )
