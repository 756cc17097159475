"""Stands in for mount(8) in the one hook that the wrapper adds, where the host's cannot be used."""

from __future__ import annotations

from gpu_runtime.container import live
from gpu_runtime.container.proc_view import read_fstab
from gpu_runtime.linux.confined import Root


def mount_proc_view(pid: int, rootfs: str, fstab: str) -> None:
    """Makes the mounts that the stage's `fstab` lists, in the container of process `pid`."""
    mounts = read_fstab(fstab)

    def mount_all(root: Root) -> None:
        for source, target in mounts:
            live.bind(root, source, target.removeprefix(rootfs), live.SEALED)

    live.inside(pid, rootfs, mount_all, instead="Install util-linux's mount on the host, or use runc.")
