"""One pass over /proc. Any process may end while we look."""

from __future__ import annotations

import fcntl
import os
import struct
from typing import NamedTuple

from gpu_runtime.base.versions import is_number
from gpu_runtime.linux import files

_NS_GET_OWNER_UID = 0xB704


class Process(NamedTuple):
    pid: int
    parent: int
    started: int
    """In clock ticks since boot. With the pid, it names a process for good."""
    directory: str
    """Its directory in /proc, or that of a thread if its first one has ended."""
    mount_namespace: str


def _status(pid: int) -> list[bytes]:
    """The fields of `stat` after the name, in which a process can put spaces and brackets."""
    return files.read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(pid: int) -> Process:
    status, directory = _status(pid), f"/proc/{pid}"
    if status[0] == b"Z" and (threads := set(files.list_names(f"{directory}/task")) - {str(pid)}):
        directory += f"/task/{min(threads)}"
    return Process(pid, int(status[1]), int(status[19]), directory, os.readlink(f"{directory}/ns/mnt"))


def read_processes() -> tuple[dict[int, Process], int]:
    """The live ones by pid, and the number that we may not look at."""
    found, denied = {}, 0
    for pid in map(int, filter(is_number, files.list_names("/proc"))):
        try:
            found[pid] = _read(pid)
        except PermissionError:
            # The kernel gives the same error for one that is being reaped.
            denied += os.path.exists(f"/proc/{pid}")
        except (OSError, ValueError, IndexError):
            continue
    return found, denied


def is_running(process: Process) -> bool:
    try:
        return _read(process.pid).started == process.started
    except (OSError, ValueError, IndexError):
        return False


def command_line(process: Process) -> list[str]:
    """Never empty."""
    return (files.read_text(f"{process.directory}/cmdline") or "").split("\0")


def cgroups_of(process: Process) -> dict[str, str]:
    """Paths by controller. Version 2's is under the empty name."""
    rows = (line.split(":", 2) for line in (files.read_text(f"{process.directory}/cgroup") or "").split("\n"))
    return {controller: row[2] for row in rows if len(row) == 3 for controller in row[1].split(",")}


def cgroup_of(process: Process) -> str:
    """The one that filters its devices."""
    paths = cgroups_of(process)
    return paths.get("devices") or paths.get("", "")


def pid_namespace(process: Process) -> str | None:
    return files.link_target(f"{process.directory}/ns/pid")


def root_identity(process: Process) -> tuple[int, int] | None:
    status = files.status_of(f"{process.directory}/root")
    return (status.st_dev, status.st_ino) if status else None


def namespace_owner(process: Process) -> int | None:
    """The user who made its user namespace."""
    try:
        with open(f"{process.directory}/ns/user", "rb", buffering=0) as namespace:
            return int(struct.unpack("I", fcntl.ioctl(namespace, _NS_GET_OWNER_UID, bytes(4)))[0])
    except OSError:
        return None
