"""Holds a Kubernetes container to what the kubelet allocated it, as `kubernetes.allocation-policy` says."""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import read_bytes
from gpu_runtime.oci.pods import PodContainer
from gpu_runtime.request.allocation import Allocation, parse_allocation
from gpu_runtime.request.capabilities import read_capabilities
from gpu_runtime.request.cdi import is_nvidias
from gpu_runtime.request.exemptions import is_exempt
from gpu_runtime.request.features import MIG_FEATURES
from gpu_runtime.request.ids import id_key, parse_ids
from gpu_runtime.request.model import DeviceId, Request, Requested
from gpu_runtime.request.requirements import read_requirements
from gpu_runtime.start.progress import Progress

_SOURCE = "the kubelet's allocation"
_MOST_LOGGED_ITEMS, _LONGEST_LOGGED_ITEM = 16, 128


class Restriction(NamedTuple):
    allowed: Requested
    excess: list[str]
    """What was asked for beyond that, for the log."""


def hold_to_allocation(progress: Progress, pod: PodContainer, settings: Settings) -> Requested:
    """Gives what the container gets. Under the policy `warn` that is all it asked for, with a warning."""
    requested, env, warnings = progress.requested, progress.env, progress.warnings
    if requested.request and requested.request.count:
        requested = _any_as_allocation(requested, requested.request, pod, settings, warnings)
    if settings.allocation_policy == "ignore" or is_exempt(pod.namespace, pod.pod_name, pod.name, settings):
        return requested
    enforcing = settings.allocation_policy == "enforce"
    if requested.others:
        requested = _hold_other_vendors(requested, progress, pod, settings)
        if requested.is_empty:
            return requested
    try:
        allocation = read_allocation(pod, settings)
        allowed, excess = restrict_to_allocation(requested, allocation, env, settings, warnings)
    except Refusal as refusal:
        if enforcing:
            raise
        warnings.append(f"the container's allocation was not checked: {refusal}")
        return requested
    if excess:
        progress.excess = _excess_fields(settings, excess, allocation.ids)
        named = f"{quoted(f'{pod.namespace}/{pod.pod_name}', 320)} ({pod.uid})" if pod.pod_name else pod.uid
        outcome = "It gets only that" if allocation.ids else "It starts with no GPU"
        warnings.append(
            f"the container {f'{quoted(pod.name)} ' if pod.name else ''}of pod {named} asks for "
            f"{quoted(', '.join(excess), 400)}, but was allocated {', '.join(allocation.ids) or 'nothing'}. "
            f"{outcome if enforcing else 'With kubernetes.allocation-policy: enforce, it would not get that'}."
        )
    return allowed if enforcing else requested


def _hold_other_vendors(
    requested: Requested, progress: Progress, pod: PodContainer, settings: Settings
) -> Requested:
    """Takes a pod's variable for another vendor as excess, all of it.

    AMD's device plugin sets no variable. It has the kubelet add the allocated nodes, which the container keeps.
    """
    enforcing = settings.allocation_policy == "enforce"
    excess = [f"{one.vendor.kind}={device_id.text}" for one in requested.others for device_id in one.ids]
    progress.excess = _excess_fields(settings, excess, ())
    for request in requested.others:
        outcome = (
            "It is ignored"
            if enforcing
            else "With kubernetes.allocation-policy: enforce, it would be ignored"
        )
        progress.warnings.append(
            f"a container of pod {pod.uid} sets {request.source}, which the kubelet has no say in. {outcome}. "
            f"Ask for {request.vendor.kind} in its resources."
        )
    return requested._replace(others=(), was_withheld=True) if enforcing else requested


def _excess_fields(settings: Settings, excess: list[str], allocated: tuple[str, ...]) -> dict[str, object]:
    return {
        "policy": settings.allocation_policy,
        "excess": [item[:_LONGEST_LOGGED_ITEM] for item in excess[:_MOST_LOGGED_ITEMS]],
        "allocated": list(allocated),
    }


def _any_as_allocation(
    requested: Requested, request: Request, pod: PodContainer, settings: Settings, warnings: list[str]
) -> Requested:
    """Reads `any` as the pod's allocation, under every policy. To choose would take a GPU from the scheduler."""
    ids = parse_ids(list(read_allocation(pod, settings).ids), _SOURCE)
    if ids is None:
        warnings.append(
            f"in a pod, `{request.ids[0].text}` means what the device plugin allocated, which for this container "
            f"of pod {pod.uid} is nothing. Ask for nvidia.com/gpu in its resources."
        )
        return requested._replace(request=None, was_withheld=True)
    return requested._replace(request=request._replace(source=_SOURCE, ids=ids))


def read_allocation(pod: PodContainer, settings: Settings) -> Allocation:
    """Reads what the container was allocated from the kubelet's checkpoint."""
    if not pod.uid:
        raise Refusal(
            "this Kubernetes container asks for GPUs, but its spec does not say which pod it belongs to, or says "
            "so in ways that disagree",
            cure="Use containerd 1.7 or CRI-O, and pass no io.kubernetes.* annotations on.",
            code="request.unknown-pod",
        )
    try:
        return parse_allocation(read_bytes(settings.kubelet_checkpoint, limits.SPEC_BYTES), pod.uid, pod.name)
    except FileNotFoundError:
        return Allocation()
    except (OSError, ValueError) as error:
        raise Refusal(
            f"cannot read the kubelet's allocations in {settings.kubelet_checkpoint}: {reason(error)}",
            cure="Restart the device plugin, so that the kubelet writes them again, or check kubernetes.checkpoint.",
            code="request.unreadable-allocations",
        ) from error


def restrict_to_allocation(
    requested: Requested, allocation: Allocation, env: dict[str, str], settings: Settings, warnings: list[str]
) -> Restriction:
    """Cuts a request down to what the kubelet allocated, and lists what was removed.

    A request for any other GPU is replaced by the whole allocation, because CUDA images ask for `all`.
    """
    request = requested.request
    cdi_names = tuple(name for name in requested.cdi_names if _is_allocated_name(name, allocation, settings))
    excess = [name for name in requested.cdi_names if name not in cdi_names]
    if request and not _are_allocated(request.ids, allocation, settings):
        excess = [*(device_id.text for device_id in request.ids), *excess]
    if excess:
        request = request or Request(
            _SOURCE, (), read_capabilities(env, settings), read_requirements(env, settings, warnings)
        )
        # If CDI names of NVIDIA's are left, they bring the allocated GPUs already.
        ids = None if any(map(is_nvidias, cdi_names)) else parse_ids(list(allocation.ids), _SOURCE)
        request = None if ids is None else request._replace(source=_SOURCE, ids=ids)
    if request:
        channels = tuple(
            channel for channel in request.imex_channels if str(channel) in allocation.imex_channels
        )
        excess += [f"IMEX channel {channel}" for channel in request.imex_channels if channel not in channels]
        excess += sorted(request.features & MIG_FEATURES)
        request = request._replace(imex_channels=channels, features=request.features - MIG_FEATURES)
    return Restriction(Requested(request, cdi_names, requested.was_withheld or bool(excess)), excess)


def _is_allocated_name(name: str, allocation: Allocation, settings: Settings) -> bool:
    """Whether a CDI name is one that the device plugin gave, or another name of a GPU that it gave."""
    kind, _, device = name.partition("=")
    key = "all" if device == "all" else id_key(device)
    if key and is_nvidias(name) and kind.endswith("/gpu"):
        known_kind = kind == "nvidia.com/gpu" or name in allocation.other_names
        return known_kind and _are_allocated((DeviceId(device, key),), allocation, settings)
    return name in allocation.other_names


def _are_allocated(ids: tuple[DeviceId, ...], allocation: Allocation, settings: Settings) -> bool:
    """Whether the ids name only allocated devices.

    UUIDs can be compared as they are. For an index, even the plugin's own, the node has to be asked,
    because it may since have come to mean another device.
    """
    own = parse_ids(list(allocation.ids), _SOURCE) or ()
    if {device_id.key for device_id in ids} <= {device_id.key for device_id in own}:
        return True
    if not own:
        return False
    from gpu_runtime.node.load import load_node, scope_of_ids
    from gpu_runtime.plan.select import resolve_ids

    gpus = load_node(settings, scope_of_ids((*ids, *own)), []).gpus
    try:
        return set(resolve_ids(ids, _SOURCE, gpus, [])) <= set(resolve_ids(own, _SOURCE, gpus, []))
    except Refusal:
        return False  # one of the ids names no working device
