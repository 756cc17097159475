"""Tells containers from the host's other processes."""

from __future__ import annotations

import os
import re
from collections import defaultdict

from gpu_runtime.diagnostics.ps.model import Container
from gpu_runtime.diagnostics.ps.names import Names
from gpu_runtime.diagnostics.ps.origins import Origins
from gpu_runtime.diagnostics.ps.processes import Process, cgroup_of, pid_namespace, root_identity
from gpu_runtime.linux.files import is_within

_ID_IN_CGROUP = re.compile(r"[0-9a-f]{64}")


def find_containers(processes: dict[int, Process]) -> list[Container]:
    """The outermost ones. What a container runs inside itself, other containers too, counts as that one."""
    host = processes.get(1) or processes.get(os.getpid())
    if host is None:
        return []
    cgroups = {
        pid: cgroup_of(process)
        for pid, process in processes.items()
        if process.mount_namespace != host.mount_namespace
    }
    origins, names, taken = Origins(), Names(), _Territory(processes, cgroups)
    found = []
    for process in _leaders(processes, cgroups):
        if taken.has_ancestor_of(process):
            continue
        if origin := origins.of(process, processes.get(process.parent)):
            found.append(names.describe(process.pid, origin))
        elif not taken.was_entered_by(process) and _is_isolated(process, host):
            ids = _ID_IN_CGROUP.findall(cgroups[process.pid])
            found.append(Container(process.pid, id=ids[0] if ids else ""))
        else:
            continue
        taken.add(process)
    return found


def _leaders(processes: dict[int, Process], cgroups: dict[int, str]) -> list[Process]:
    """Those that are not in their parent's mount namespace and cgroup, the oldest first."""

    def group(pid: int) -> tuple[str, str] | None:
        return (processes[pid].mount_namespace, cgroups[pid]) if pid in cgroups else None

    leaders = [processes[pid] for pid in cgroups if group(pid) != group(processes[pid].parent)]
    return sorted(leaders, key=lambda process: (process.started, process.pid))


def _is_isolated(process: Process, host: Process) -> bool:
    """A service with a private /tmp shares the host's root, and one with a root image shares its pids."""
    own_root = root_identity(process) not in (None, root_identity(host))
    return own_root and pid_namespace(process) not in (None, pid_namespace(host))


class _Territory:
    """What belongs to the containers found so far."""

    def __init__(self, processes: dict[int, Process], cgroups: dict[int, str]) -> None:
        self._processes, self._cgroups = processes, cgroups
        self._mount_namespaces: set[str] = set()
        self._cgroups_by_pid_namespace: dict[str | None, list[str]] = defaultdict(list)

    def add(self, first: Process) -> None:
        self._mount_namespaces.add(first.mount_namespace)
        self._cgroups_by_pid_namespace[pid_namespace(first)].append(self._cgroups[first.pid])

    def has_ancestor_of(self, process: Process) -> bool:
        seen = set()  # pids that are used again during the pass can make a loop
        while (parent := self._processes.get(process.parent)) and parent.pid not in seen:
            if parent.mount_namespace in self._mount_namespaces:
                return True
            seen.add(parent.pid)
            process = parent
        return False

    def was_entered_by(self, process: Process) -> bool:
        """As by `exec`, whose processes have their parent outside."""
        return process.mount_namespace in self._mount_namespaces or any(
            is_within(self._cgroups[process.pid], cgroup)
            for cgroup in self._cgroups_by_pid_namespace[pid_namespace(process)]
        )
