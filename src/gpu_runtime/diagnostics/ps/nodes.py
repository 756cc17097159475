"""The device nodes in a container's files, by number: a name there proves nothing."""

from __future__ import annotations

import os
import stat
from collections import deque

from gpu_runtime.diagnostics.ps.processes import Process
from gpu_runtime.linux.confined import Root

# A container can fill its /dev. These are far above a host's, which privileged containers get a copy of.
_MOST_ENTRIES = 20_000
_MOST_PATHS = 4096
_DEPTH = 2
_NOT_DEVICES = ("/dev/shm", "/dev/pts", "/dev/mqueue", "/dev/hugepages")


def character_devices(process: Process, elsewhere: tuple[str, ...]) -> set[tuple[int, int]]:
    """Those in /dev, and at the paths `elsewhere`. None of them is opened."""
    try:
        with Root(f"{process.directory}/root") as root:
            statuses = [*_below_dev(root), *filter(None, map(root.status, elsewhere[:_MOST_PATHS]))]
    except OSError:
        return set()
    return {
        (os.major(each.st_rdev), os.minor(each.st_rdev)) for each in statuses if stat.S_ISCHR(each.st_mode)
    }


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
    entries = []
    try:
        with root.directory(path) as directory:
            for name in sorted(directory.names(), key=lambda name: not name.startswith("nvidia"))[:most]:
                try:
                    entries.append((name, os.stat(name, dir_fd=directory.fd, follow_symlinks=False)))
                except OSError:
                    continue
    except OSError:
        pass
    return entries
