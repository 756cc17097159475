"""Tells containers from the host's other processes."""

from __future__ import annotations

import os
import re
from collections import defaultdict

from gpu_runtime.diagnostics.ps.engine_state import ContainerRef, NameFinder, RefFinder
from gpu_runtime.diagnostics.ps.report import RunningContainer
from gpu_runtime.linux.cgroups import cgroup_paths
from gpu_runtime.linux.files import is_within
from gpu_runtime.linux.processes import Process

_ID_IN_CGROUP = re.compile(r"[0-9a-f]{64}")
_WITHOUT_DAEMON = ("podman", "runc", "crun")


def find_containers(processes: dict[int, Process]) -> list[RunningContainer]:
    """Lists the outermost containers. What one runs inside itself, other containers too, counts as that one."""
    host = processes.get(1) or processes.get(os.getpid())
    if host is None:
        return []
    cgroups = {
        pid: _cgroup_of(process)
        for pid, process in processes.items()
        if process.mount_namespace != host.mount_namespace
    }
    refs, names, known = RefFinder(), NameFinder(), _KnownContainers(processes, cgroups)
    found = []
    for process in _leaders(processes, cgroups):
        if known.has_ancestor_of(process):
            continue
        if ref := refs.find(process, processes.get(process.parent)):
            container = names.describe(process.pid, ref)._replace(owner=_owner_of(process, ref))
        elif not known.was_entered_by(process) and _is_isolated(process, host):
            ids = _ID_IN_CGROUP.findall(cgroups[process.pid])
            owner = process.namespace_owner() or None
            container = RunningContainer(process.pid, id=ids[0] if ids else "", owner=owner)
        else:
            continue
        found.append(container._replace(since=process.since()))
        known.add(process)
    return found


def _owner_of(process: Process, ref: ContainerRef) -> int | None:
    """Tells who started a container: whose engine it is, or under `sudo`, who had logged in."""
    if ref.user != 0:
        return ref.user
    return (process.login_uid() or 0) if ref.engine in _WITHOUT_DAEMON else None


def _cgroup_of(process: Process) -> str:
    paths = cgroup_paths(process.directory)
    return paths.get(1) or paths.get(2, "")


def _leaders(processes: dict[int, Process], cgroups: dict[int, str]) -> list[Process]:
    """Lists the processes that are not in their parent's mount namespace and cgroup, the oldest first."""

    def group(pid: int) -> tuple[str, str] | None:
        return (processes[pid].mount_namespace, cgroups[pid]) if pid in cgroups else None

    leaders = [processes[pid] for pid in cgroups if group(pid) != group(processes[pid].parent)]
    return sorted(leaders, key=lambda process: (process.started, process.pid))


def _is_isolated(process: Process, host: Process) -> bool:
    """Whether it has both a root and pids of its own, which systemd's sandboxed services do not."""
    own_root = process.root_identity() not in (None, host.root_identity())
    return own_root and process.link("ns/pid") not in ("", host.link("ns/pid"))


class _KnownContainers:
    """The containers found so far. It tells which other processes belong to them."""

    def __init__(self, processes: dict[int, Process], cgroups: dict[int, str]) -> None:
        self._processes, self._cgroups = processes, cgroups
        self._mount_namespaces: set[str] = set()
        self._cgroups_by_pid_namespace: dict[str, list[str]] = defaultdict(list)

    def add(self, first: Process) -> None:
        self._mount_namespaces.add(first.mount_namespace)
        self._cgroups_by_pid_namespace[first.link("ns/pid")].append(self._cgroups[first.pid])

    def has_ancestor_of(self, process: Process) -> bool:
        seen = set()  # pids that are used again during the pass can make a loop
        while (parent := self._processes.get(process.parent)) and parent.pid not in seen:
            if parent.mount_namespace in self._mount_namespaces:
                return True
            seen.add(parent.pid)
            process = parent
        return False

    def was_entered_by(self, process: Process) -> bool:
        """Whether the process was put into one of them from outside, as by `exec`."""
        return process.mount_namespace in self._mount_namespaces or any(
            is_within(self._cgroups[process.pid], cgroup)
            for cgroup in self._cgroups_by_pid_namespace[process.link("ns/pid")]
        )
