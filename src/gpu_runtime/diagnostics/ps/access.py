"""Tells which GPUs and MIG devices a container can open, from its device cgroup and its device nodes."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from gpu_runtime.diagnostics.ps.bpf_interpreter import program_allows
from gpu_runtime.diagnostics.ps.report import DriverId
from gpu_runtime.linux import bpf, cgroups, files
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.processes import Process
from gpu_runtime.node import procfs

_GPU_MINORS = range(254)  # the last two are nvidia-modeset and nvidiactl
_UNUSED_MINOR = (1 << 20) - 2
_COMPUTE_INSTANCE = re.compile(r"(gpu(\d{1,3})/gi(\d{1,9}))/ci(\d{1,9})/access", re.ASCII)

# A container can fill its /dev. These are far above a host's, which privileged containers get a copy of.
_MOST_ENTRIES = 20_000
_MOST_PATHS = 4096
_DEPTH = 2
_NOT_DEVICES = ("/dev/shm", "/dev/pts", "/dev/mqueue", "/dev/hugepages")

CanOpen = Callable[[int, int], object]
"""Whether a container can open the character device with this major and minor."""


class DeviceAccess:
    """Tells what containers can open. It reads the mount table once: with hundreds of them that is long."""

    def __init__(self, host_root: str) -> None:
        self._numbers = _DriverNumbers(host_root)
        self._granted: dict[_DeviceFilter, list[DriverId]] = {}
        self._mounts = []
        with contextlib.suppress(OSError):
            self._mounts = cgroups.cgroup_mounts()

    def of(self, process: Process, device_paths: tuple[str, ...]) -> tuple[list[DriverId], bool | None]:
        """Lists the devices of the container that `process` leads, and says whether it is confined to them.

        A cgroup that names devices has the last word, since a container can make, move and remove nodes.
        Where it names none, as for a privileged or rootless container, the nodes do.
        """
        numbers, cgroup = self._numbers, self._filter_of(process)
        confines = {
            major: cgroup.confines(major) for major in (numbers.gpu_major, numbers.caps_major) if major
        }
        if all(confines.values()):
            if cgroup not in self._granted:
                self._granted[cgroup] = numbers.devices(cgroup.allows)
            return self._granted[cgroup], True
        nodes = character_devices(process, device_paths)

        def can_open(major: int, minor: int) -> bool:
            within_reach = confines[major] or (major, minor) in nodes
            return within_reach and cgroup.allows(major, minor) is not False

        return numbers.devices(can_open), confines[numbers.gpu_major]

    def _filter_of(self, process: Process) -> _DeviceFilter:
        for version, directory in cgroups.cgroup_directories(process.directory, self._mounts):
            with contextlib.suppress(OSError):
                if version == 1:
                    return _DeviceFilter(rules=_read_rules(directory))
                return _DeviceFilter(programs=bpf.attached_programs(directory))
        return _DeviceFilter()


class _DeviceFilter(NamedTuple):
    """What a device cgroup allows. Most containers have equal ones, so what follows is worked out once."""

    rules: frozenset[str] | None = None
    """Version 1's `major:minor` patterns."""
    programs: tuple[bytes, ...] | None = None
    """Version 2's. With neither, the cgroup could not be read."""

    def allows(self, major: int, minor: int) -> bool | None:
        """Whether this character device may be opened. None if that cannot be told."""
        if self.rules is not None:
            return not self.rules.isdisjoint((f"{major}:{minor}", f"{major}:*", f"*:{minor}", "*:*"))
        if self.programs is None:
            return None
        verdicts = {program_allows(program, major, minor) for program in self.programs}
        if False in verdicts:
            return False
        return None if None in verdicts else True

    def confines(self, major: int) -> bool | None:
        """Whether the devices of this major are allowed one by one, if at all."""
        allowed = self.allows(major, _UNUSED_MINOR)
        return None if allowed is None else not allowed


def _read_rules(cgroup: str) -> frozenset[str]:
    lines = files.read_bytes(f"{cgroup}/devices.list").decode().splitlines()
    rows = (row for row in map(str.split, lines) if len(row) == 3)
    # Engines let every container make any node, which is `m`.
    return frozenset(numbers for kind, numbers, access in rows if kind != "b" and access != "m")


class _DriverNumbers:
    """The driver's device numbers. They cover every MIG instance that could exist, and need no NVML."""

    def __init__(self, host_root: str) -> None:
        majors, minors = procfs.majors(host_root), procfs.mig_minors(host_root)
        self.gpu_major, self.caps_major = procfs.gpu_major(majors), majors.get("nvidia-caps")
        self._manager_minors = [minors[name] for name in ("config", "monitor") if name in minors]
        # By the GPU's minor: each MIG device, with the minors of the two cap nodes that it takes.
        self._mig_devices: dict[int, dict[DriverId, tuple[int, int]]] = defaultdict(dict)
        for name, minor in minors.items():
            if (match := _COMPUTE_INSTANCE.fullmatch(name)) and f"{match[1]}/access" in minors:
                mig = DriverId(int(match[2]), (int(match[3]), int(match[4])))
                self._mig_devices[mig.minor][mig] = minors[f"{match[1]}/access"], minor

    def devices(self, can_open: CanOpen) -> list[DriverId]:
        """Lists what a container holds: of each GPU that it can open, its MIG devices or else the whole."""
        gpus = [minor for minor in _GPU_MINORS if can_open(self.gpu_major, minor)]
        return [held for minor in gpus for held in self._parts(minor, can_open) or [DriverId(minor)]]

    def _parts(self, gpu_minor: int, can_open: CanOpen) -> list[DriverId]:
        major = self.caps_major
        # A manager of MIG reaches every instance, those yet to be made too.
        if major is None or any(can_open(major, minor) for minor in self._manager_minors):
            return []
        candidates = self._mig_devices[gpu_minor].items()
        return [mig for mig, caps in candidates if all(can_open(major, minor) for minor in caps)]


def character_devices(process: Process, elsewhere: tuple[str, ...]) -> set[tuple[int, int]]:
    """Gives the numbers of the nodes in a container's /dev and at the paths `elsewhere`, and opens none.

    Only numbers count, since a container can give a node any name.
    """
    try:
        with Root(f"{process.directory}/root") as root:
            statuses = [*_below_dev(root), *filter(None, map(root.status, elsewhere[:_MOST_PATHS]))]
    except OSError:
        return set()
    numbers = (status.st_rdev for status in statuses if stat.S_ISCHR(status.st_mode))
    return {(os.major(number), os.minor(number)) for number in numbers}


def _below_dev(root: Root) -> list[os.stat_result]:
    found: list[os.stat_result] = []
    pending = deque([("/dev", 0)])
    while pending and len(found) < _MOST_ENTRIES:
        path, depth = pending.popleft()
        for name, status in _entries(root, path, _MOST_ENTRIES - len(found)):
            found.append(status)
            if stat.S_ISDIR(status.st_mode) and depth < _DEPTH and f"{path}/{name}" not in _NOT_DEVICES:
                pending.append((f"{path}/{name}", depth + 1))
    return found


def _entries(root: Root, path: str, most: int) -> list[tuple[str, os.stat_result]]:
    """Lists at most so many entries of a directory, those named nvidia* first."""
    entries = []
    with contextlib.suppress(OSError), root.directory(path) as directory:
        for name in sorted(directory.names(), key=lambda name: not name.startswith("nvidia"))[:most]:
            with contextlib.suppress(OSError):
                entries.append((name, os.stat(name, dir_fd=directory.fd, follow_symlinks=False)))
    return entries
