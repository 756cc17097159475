"""All that the node service finds for `ps` and `list`: the holders, and the state and the use of each device."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps.report import Report, RunningContainer
from gpu_runtime.linux import files
from gpu_runtime.linux.processes import Process, read_process
from gpu_runtime.node import holds
from gpu_runtime.node.adopt import adopt_containers
from gpu_runtime.node.model import Accelerator, Node, accelerators_of
from gpu_runtime.node.nvml.usage import Usage

_MOST_ANCESTORS = 64
_NO_USAGE = Usage(None, None, None)

State = Literal["failed", "drained", "partitioned", "held", "busy", "free"]


class GpuProcess(NamedTuple):
    """A process that uses a device, by NVML's word."""

    pid: int
    memory_used: int | None
    command: str = ""
    uid: int | None = None
    container: RunningContainer | None = None
    """The holder that it runs in. None for a process of the host."""
    since: float | None = None


class DeviceUse(NamedTuple):
    """A GPU or a MIG device, and what is going on there."""

    accelerator: Accelerator
    state: State
    usage: Usage
    processes: list[GpuProcess] | None
    """None if NVML does not tell. Those of a MIG device are not its GPU's too."""
    held_by: frozenset[int]
    """The pids of the containers that have a hold on it, which is what `any` goes by."""


class Survey(NamedTuple):
    """The node at one moment, with every name. `document` cuts it down for a reader."""

    report: Report
    devices: list[DeviceUse]


def make_survey(settings: Settings, node: Node, report: Report, usage: dict[str, Usage]) -> Survey:
    """Joins the holders with the holds and with NVML's answer. It changes nothing, and asks NVML nothing."""
    found = holds.read_holds(settings.host_root)
    if not os.path.exists(files.under(settings.host_root, holds.ADOPTED)):
        found += adopt_containers(node, settings, write=False)
    containers = {
        first.mount_namespace: container
        for container in {holding.container for holding in report.holdings}
        if (first := read_process(container.pid))
    }
    devices = [_use_of(one, found, usage, containers) for one in accelerators_of(node.gpus)]
    warnings = list(report.warnings)
    if silent := [str(gpu.index) for gpu in node.gpus if not gpu.outage and gpu.uuid not in usage]:
        warnings.append(f"NVML has not yet told the use of GPU {', '.join(silent)}. Try again in a moment.")
    return Survey(report._replace(warnings=warnings), devices)


def _use_of(
    accelerator: Accelerator,
    found: Sequence[holds.Hold],
    usages: dict[str, Usage],
    containers: dict[str, RunningContainer],
) -> DeviceUse:
    uuids = {accelerator.uuid, accelerator.gpu.uuid}
    held_by = frozenset(hold.pid for hold in found if not uuids.isdisjoint(hold.uuids))
    usage, processes = usages.get(accelerator.uuid, _NO_USAGE), None
    if usage.processes is not None:
        own = usage.processes.items() if accelerator.is_usable else ()
        # NVML's answer is a few seconds old, so some have ended.
        processes = [
            _describe(process, size, containers) for pid, size in own if (process := read_process(pid))
        ]
    return DeviceUse(
        accelerator, _state_of(accelerator, bool(held_by), bool(processes)), usage, processes, held_by
    )


def _state_of(accelerator: Accelerator, is_held: bool, is_used: bool) -> State:
    gpu, mig = accelerator
    states: dict[State, object] = {
        "failed": gpu.fault or (mig and mig.fault),
        "drained": gpu.drain,
        "partitioned": not accelerator.is_usable,
        "held": is_held,
        "busy": is_used,
    }
    return next((state for state, applies in states.items() if applies), "free")


def _describe(
    process: Process, memory_used: int | None, containers: dict[str, RunningContainer]
) -> GpuProcess:
    container = _container_of(process, containers)
    return GpuProcess(process.pid, memory_used, process.name, process.uid(), container, process.since())


def _container_of(process: Process, containers: dict[str, RunningContainer]) -> RunningContainer | None:
    """Finds the holder in whose mount namespace the process is, or else one of its ancestors."""
    for _ in range(_MOST_ANCESTORS):
        if process.mount_namespace and process.mount_namespace in containers:
            return containers[process.mount_namespace]
        if (parent := read_process(process.parent)) is None:
            break
        process = parent
    return None
