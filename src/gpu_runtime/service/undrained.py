"""Looks at the node again without opening its drained GPUs, since the operator may be resetting them."""

from __future__ import annotations

from gpu_runtime.config.settings import Settings
from gpu_runtime.node import health_store, record
from gpu_runtime.node.devices import create_nodes, read_devices
from gpu_runtime.node.load import scope_of
from gpu_runtime.node.model import Gpu, Node
from gpu_runtime.node.nvml.gpus import describe_again
from gpu_runtime.request.read import request_for_everything


def gpus_to_spare(
    settings: Settings, known: Node, then: record.Fingerprint, now: record.Fingerprint
) -> frozenset[int]:
    """Gives the indices of the drained GPUs whose description in `known` still holds.

    It gives none unless the node has the same GPUs, each with a UUID to ask by: only NVML can number others.
    A drained GPU that was partitioned anew is not spared, or the record would name MIG devices that are gone.
    """
    if not now.gpus or now.gpus != then.gpus or not all(gpu.uuid for gpu in known.gpus):
        return frozenset()
    drains = health_store.read_drains(settings)
    return frozenset(
        gpu.index
        for gpu in known.gpus
        if health_store.drain_of(gpu, drains) and _instances(gpu, then) == _instances(gpu, now)
    )


def _instances(gpu: Gpu, fingerprint: record.Fingerprint) -> record.Stamps:
    prefix = f"capabilities/gpu{gpu.minor}/"
    return {path: stamp for path, stamp in fingerprint.instances.items() if path.startswith(prefix)}


def renew_others(settings: Settings, known: Node, spared: frozenset[int], warnings: list[str]) -> Node:
    """Asks NVML about the GPUs that are not spared, and makes the host's missing nodes."""
    report = describe_again(settings, known.driver, [gpu for gpu in known.gpus if gpu.index not in spared])
    answers = health_store.without_verdicts(report.gpus)
    renewed = {gpu.index: gpu for gpu in answers if gpu.index not in report.not_asked}
    gpus = tuple(renewed.get(gpu.index, gpu) for gpu in known.gpus)
    scope = scope_of(request_for_everything("CDI", settings))
    devices = read_devices(
        settings, gpus, drm=scope.drm, features=scope.features, imex_channels=scope.imex_channels
    )
    create_nodes(settings, list(devices.nodes.values()), warnings)
    return known._replace(gpus=gpus, devices=devices)
