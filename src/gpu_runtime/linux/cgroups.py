"""Finds the cgroup that decides which devices a running process may use, and widens it."""

from __future__ import annotations

import os

from gpu_runtime.linux import files
from gpu_runtime.linux.mounts import MountInfo, read_mounts


def cgroup_mounts() -> list[tuple[int, MountInfo]]:
    """Lists the mounted hierarchies that can filter devices, each with its cgroup version.

    Version 1 comes first, since on a hybrid host it is the one that filters. Then the latest mount does.
    """
    mounts = read_mounts()[::-1]
    first = [(1, mount) for mount in mounts if mount.filesystem == "cgroup" and "devices" in mount.options]
    return first + [(2, mount) for mount in mounts if mount.filesystem == "cgroup2"]


def cgroup_paths(process_dir: str) -> dict[int, str]:
    """Gives a process's place in each hierarchy that can filter devices, by cgroup version."""
    try:
        lines = os.fsdecode(files.read_bytes(f"{process_dir}/cgroup")).split("\n")
    except OSError:
        return {}
    paths = {}
    for line in filter(None, lines):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            paths[2] = path
        elif "devices" in controllers.split(","):
            paths[1] = path
    return paths


def cgroup_directories(process_dir: str, mounts: list[tuple[int, MountInfo]]) -> list[tuple[int, str]]:
    """Lists the directories at which `mounts` show a process's device cgroup, each with its cgroup version."""
    paths = cgroup_paths(process_dir)
    directories = []
    for version, mount in mounts:
        path = paths.get(version)
        # `..` leads out of our cgroup namespace.
        if path and ".." not in path.split("/") and files.is_within(path, mount.root):
            directories.append((version, mount.point + path.removeprefix(mount.root.rstrip("/"))))
    return directories


def allow_devices(pid: int, devices: list[tuple[int, int]]) -> None:
    """Lets a process use these character devices. The runtime does not know, and may take them away again."""
    found = cgroup_directories(f"/proc/{pid}", cgroup_mounts())
    if not found:
        raise OSError(f"the cgroup of process {pid} is not mounted here")
    version, own = found[0]
    # crun, under systemd, puts the container one level below the unit that has the rules.
    directories = [os.path.dirname(own), own] if own.endswith(".scope/container") else [own]
    for directory in directories:
        if version == 2:
            from gpu_runtime.linux import bpf

            bpf.allow_devices(directory, devices)
            continue
        fd = os.open(f"{directory}/devices.allow", os.O_WRONLY)
        try:
            for major, minor in devices:
                os.write(fd, f"c {major}:{minor} rwm".encode())
        finally:
            os.close(fd)
