"""Puts the report together."""

from __future__ import annotations

from collections import defaultdict

from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps.containers import find_containers
from gpu_runtime.diagnostics.ps.devices import describe_devices
from gpu_runtime.diagnostics.ps.filters import Filter, Filters
from gpu_runtime.diagnostics.ps.model import Container, Holding, Report, Slot
from gpu_runtime.diagnostics.ps.nodes import character_devices
from gpu_runtime.diagnostics.ps.processes import Process, is_running, read_processes
from gpu_runtime.diagnostics.ps.slots import Numbering
from gpu_runtime.linux.identity import is_real_root


def find_holders(settings: Settings) -> Report:
    processes, denied = read_processes()
    blind_spots = _blind_spots(denied)
    access = _Access(settings)
    held = []
    for container in find_containers(processes):
        process = processes[container.pid]
        if container.is_pause:
            continue
        slots, confined = access.of(container, process)
        # Had it ended meanwhile, what was read could be another process's.
        if slots and is_running(process):
            held += [(container, slot, confined) for slot in slots]
    warnings = list(blind_spots)
    devices = describe_devices(settings, {slot for _, slot, _ in held}, warnings)
    holdings = [Holding(container, devices[slot], confined) for container, slot, confined in held]
    return Report(sorted(_mark_shared(holdings), key=_order), not blind_spots, warnings)


def _blind_spots(denied: int) -> list[str]:
    if not is_real_root():
        return ["without root, only your own containers are shown. Run `sudo gpu-runtime-ctl ps` for all."]
    if denied:
        return [
            f"{denied} processes may not be inspected, so containers may be missing. Run with CAP_SYS_PTRACE."
        ]
    return []


class _Access:
    """A cgroup that names devices has the last word, since a container can make, move and remove nodes.

    Where it names none, as for a privileged or rootless container, the nodes do.
    """

    def __init__(self, settings: Settings) -> None:
        self._numbering, self._filters = Numbering(settings.host_root), Filters()
        self._granted: dict[Filter, list[Slot]] = {}

    def of(self, container: Container, process: Process) -> tuple[list[Slot], bool | None]:
        numbering, cgroup = self._numbering, self._filters.of(process)
        majors = filter(None, (numbering.gpu_major, numbering.caps_major))
        confines = {major: cgroup.confines(major) for major in majors}
        if all(confines.values()):
            if cgroup not in self._granted:
                self._granted[cgroup] = numbering.slots(cgroup.allows)
            return self._granted[cgroup], True
        nodes = character_devices(process, container.device_paths)

        def has(major: int, minor: int) -> bool:
            return (
                bool(confines[major] or (major, minor) in nodes) and cgroup.allows(major, minor) is not False
            )

        return numbering.slots(has), confines[numbering.gpu_major]


def _mark_shared(holdings: list[Holding]) -> list[Holding]:
    holders = defaultdict(set)
    for holding in holdings:
        holders[holding.device.slot].add(holding.container.pid)
    users = {
        slot: sorted({pid for other, pids in holders.items() if slot.overlaps(other) for pid in pids})
        for slot in holders
    }
    return [
        each._replace(shared_with=tuple(pid for pid in users[each.device.slot] if pid != each.container.pid))
        for each in holdings
    ]


def _order(holding: Holding) -> tuple[object, ...]:
    device = holding.device
    gpu = (device.gpu is None, device.gpu.index if device.gpu else 0, device.slot.minor)
    return (*gpu, device.mig.index if device.mig else -1, device.slot.instance, holding.container.pid)
