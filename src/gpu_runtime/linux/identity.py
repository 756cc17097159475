"""Who we are to the host, and what other users can reach."""

from __future__ import annotations

import os

from gpu_runtime.linux import files


def _uid_map() -> list[str]:
    """Gives the numbers in our uid map. A kernel without user namespaces counts as having the host's."""
    return (files.read_text("/proc/self/uid_map") or "0 0 4294967295").split()


def in_user_namespace() -> bool:
    """Whether we are in any user namespace but the host's."""
    return _uid_map() != ["0", "0", "4294967295"]


def outer_uid() -> int:
    """Gives our uid outside our user namespace. Rootless Podman calls its runtime as a uid 0 that is not root."""
    uid, fields = os.geteuid(), [int(field) for field in _uid_map()]
    for inner, outer, count in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        if inner <= uid < inner + count:
            return outer + uid - inner
    return uid


def unmapped_uid() -> int | None:
    """Gives the uid that files show whose owner our user namespace has no name for, or None in the host's."""
    if not in_user_namespace():
        return None
    return int(files.read_text("/proc/sys/kernel/overflowuid") or 65534)


def is_real_root() -> bool:
    """Whether we are root on the host, and not only in a user namespace."""
    return os.geteuid() == 0 and not in_user_namespace()


def is_system_root() -> bool:
    """Whether we are root of the system that we see: the host, or a system container such as LXD's.

    Under a rootless engine we are uid 0 too, but someone else owns the root directory.
    """
    return is_real_root() or (in_user_namespace() and os.geteuid() == 0 and os.stat("/").st_uid == 0)


def user_name(uid: int) -> str:
    """Gives a user's name, or "" if the host has none for that uid."""
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return ""


def can_traverse(directory: str, uid: int, gid: int) -> bool:
    """Whether that user can reach `directory` and enter it, judging by the mode bits."""
    path = os.path.realpath(directory)
    while True:
        status = files.status_of(path)
        if status is None:
            return False
        bit = 0o100 if status.st_uid == uid else 0o010 if status.st_gid == gid else 0o001
        if not status.st_mode & bit:
            return False
        if path == "/":
            return True
        path = os.path.dirname(path)


def has_selinux() -> bool:
    """Whether SELinux is on. Otherwise the kernel refuses a mount that has a label."""
    return os.path.exists("/sys/fs/selinux/enforce")
