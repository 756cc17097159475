"""The system calls that `os` lacks. Not the product's own, so that a mistake there cannot hide itself."""

import ctypes
import errno
import os

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_BIND = 1 << 12
MS_MOVE = 1 << 13
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MS_SLAVE = 1 << 19
MS_SHARED = 1 << 20

_MNT_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, what):
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")


def unshare(flags):
    _check(_libc.unshare(flags), "unshare")


def mount(kind, target, options="", *, source="none", flags=0):
    paths = os.fsencode(source), os.fsencode(target)
    result = _libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), options.encode())
    _check(result, f"mount {kind or source} on {target}")


def bind(source, target):
    mount("", target, source=source, flags=MS_BIND | MS_REC)


def set_propagation(kind):
    mount("", "/", flags=kind | MS_REC)


def unmount(target):
    """Detach the mount and everything below it."""
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def mount_overlay(lower, layer, target, *, throwaway=False):
    """Show `lower` at `target`, with changes going to `layer`/upper.

    Unmounting an overlay waits until the whole disk is in sync, unless it is `throwaway`: never mounted again.
    """
    for name in ("upper", "work"):
        (layer / name).mkdir(parents=True)
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
    if throwaway:
        try:
            return mount("overlay", target, f"{options},volatile")
        except OSError as error:
            if error.errno != errno.EINVAL:  # as from a kernel that lacks the option
                raise
    return mount("overlay", target, options)
