"""The mounts that a process sees."""

from __future__ import annotations

import os

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.linux import files

# A namespace's root is among its first mounts, and the kernel writes only as much of the list as is read.
_FIRST_MOUNTS_BYTES = 16 * 1024


class MountInfo(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    root: str
    point: str
    filesystem: str
    options: list[str]
    """The filesystem's, not the mount's."""
    read_only: bool
    device: str = ""
    """The filesystem's, as major:minor."""


def read_mounts(pid: int | None = None) -> list[MountInfo]:
    """Lists the mounts of a process, by default our own. A later one covers an earlier."""
    mounts = []
    for line in os.fsdecode(files.read_bytes(f"/proc/{pid or 'self'}/mountinfo")).split("\n"):
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) > 5 and len(after) > 2:
            root, point = (path.replace("\\040", " ").replace("\\134", "\\") for path in before[3:5])
            read_only = before[5].startswith("ro")
            mounts.append(MountInfo(root, point, after[0], after[2].split(","), read_only, before[2]))
    return mounts


def is_root_of_a_namespace(directory: str) -> bool:
    """Whether any process that we can see has this directory mounted as its /.

    It goes by mountinfo, because /proc/PID/root is closed to other users and other user namespaces.
    """
    covering = [mount for mount in read_mounts() if files.is_within(directory, mount.point)]
    if not covering:
        return False
    mount = max(reversed(covering), key=lambda mount: len(mount.point))
    inside = os.path.normpath(os.path.join(mount.root, os.path.relpath(directory, mount.point)))
    escaped = inside.replace("\\", "\\134").replace(" ", "\\040")
    fields = os.fsencode(f" {mount.device} {escaped} / ")
    seen: set[str | None] = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        namespace = files.link_target(f"/proc/{pid}/ns/mnt")
        if namespace and namespace in seen:
            continue
        try:
            with open(f"/proc/{pid}/mountinfo", "rb") as mountinfo:
                if fields in mountinfo.read(_FIRST_MOUNTS_BYTES):
                    return True
        except OSError:
            continue  # it has ended
        seen.add(namespace)
    return False
