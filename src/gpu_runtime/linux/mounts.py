"""The mounts that a process sees."""

from __future__ import annotations

import os

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.linux import files


class MountInfo(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    root: str
    point: str
    filesystem: str
    options: list[str]
    """The filesystem's, not the mount's."""
    read_only: bool


def read_mounts(pid: int | None = None) -> list[MountInfo]:
    """Lists the mounts of a process, by default our own. A later one covers an earlier."""
    mounts = []
    for line in os.fsdecode(files.read_bytes(f"/proc/{pid or 'self'}/mountinfo")).split("\n"):
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) > 5 and len(after) > 2:
            root, point = (path.replace("\\040", " ").replace("\\134", "\\") for path in before[3:5])
            mounts.append(MountInfo(root, point, after[0], after[2].split(","), before[5].startswith("ro")))
    return mounts
