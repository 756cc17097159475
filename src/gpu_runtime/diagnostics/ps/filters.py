"""What a container's device cgroup lets it open."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.diagnostics.ps.processes import Process, cgroups_of
from gpu_runtime.diagnostics.ps.programs import verdict
from gpu_runtime.linux import files
from gpu_runtime.linux.bpf import attached_programs
from gpu_runtime.linux.mounts import read_mounts

_UNUSED_MINOR = (1 << 20) - 2


class Filter(NamedTuple):
    """Most containers have equal ones, so what follows from it is worked out once."""

    rules: frozenset[str] | None = None
    """Version 1's `major:minor` patterns."""
    programs: tuple[bytes, ...] | None = None
    """Version 2's. With neither, the cgroup could not be read."""

    def allows(self, major: int, minor: int) -> bool | None:
        if self.rules is not None:
            return not self.rules.isdisjoint((f"{major}:{minor}", f"{major}:*", f"*:{minor}", "*:*"))
        if self.programs is None:
            return None
        verdicts = {verdict(program, major, minor) for program in self.programs}
        return False if False in verdicts else None if None in verdicts else True

    def confines(self, major: int) -> bool | None:
        """Whether the devices of this major are allowed one by one, if at all."""
        allowed = self.allows(major, _UNUSED_MINOR)
        return None if allowed is None else not allowed


class Filters:
    """Reads the mount table once: with hundreds of containers it is long."""

    def __init__(self) -> None:
        try:
            mounts = read_mounts()[::-1]
        except OSError:
            mounts = []
        self._mounts = {
            "devices": [each for each in mounts if each.filesystem == "cgroup" and "devices" in each.options],
            "": [each for each in mounts if each.filesystem == "cgroup2"],
        }

    def of(self, process: Process) -> Filter:
        paths = cgroups_of(process)
        for controller, mounts in self._mounts.items():
            path = paths.get(controller, "")
            # `..` leads out of our cgroup namespace.
            for mount in mounts if path and ".." not in path.split("/") else ():
                if not files.is_within(path, mount.root):
                    continue
                directory = mount.point + path[len(mount.root.rstrip("/")) :]
                try:
                    return (
                        _read_rules(directory) if controller else Filter(None, attached_programs(directory))
                    )
                except OSError:
                    continue
        return Filter()


def _read_rules(cgroup: str) -> Filter:
    rows = [line.split() for line in files.read_bytes(f"{cgroup}/devices.list").decode().splitlines()]
    # Engines let every container make any node, which is `m`.
    return Filter(frozenset(row[1] for row in rows if len(row) == 3 and row[0] != "b" and row[2] != "m"))
