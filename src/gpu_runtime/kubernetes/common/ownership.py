"""Keeps two services from offering the same GPU, since Kubernetes keeps separate accounts for each.

Each GPU has one byte for each service in the range of the kubelet's device plugin directory, and a service
holds a read lock on its own. The locks are on the directory itself, since the kubelet clears out what is in
it, and they end with the process, however it ends. Pods outlast them, so a GPU that nobody has locked may
still be in use: see `in_use`.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import struct
from collections.abc import Callable, Iterable

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.in_use import InUse
from gpu_runtime.kubernetes.common.names import DEVICE_PLUGIN, DRA_DRIVER
from gpu_runtime.linux import files
from gpu_runtime.node.model import Gpu

# The services that offer GPUs, and how to choose the GPUs of each. The order places their locks, on which
# releases that run side by side must agree, so a new one goes at the end.
OWNERS = {
    DEVICE_PLUGIN: "devices.include or devices.exclude",
    DRA_DRIVER: "--include or --exclude",
}
# struct flock: l_type, l_whence, l_start, l_len and l_pid.
_FLOCK = struct.Struct("hhqqi4x")
_HASH_BYTES = 7


class Overlap(Refusal):
    """Another service was offering one of the GPUs first, so this one must not start."""


class Ownership:
    """The locks of one service. Only one thread at a time may acquire."""

    def __init__(self, service: str, directory: str, find_in_use: Callable[[list[Gpu]], InUse]) -> None:
        self.problem = ""
        """Why some of the GPUs that were last asked for are withheld."""
        self.withheld: list[str] = []
        """Their UUIDs."""
        self.find_in_use = find_in_use
        self._service, self._directory = service, directory
        self._fd: int | None = None

    def acquire(self, gpus: Iterable[Gpu]) -> set[str]:
        """Locks these GPUs, releases all others, and gives the UUIDs of those that it has.

        An overlap is an error the first time. Later it only withholds that GPU, as a pod that uses it always does.
        """
        wanted = {gpu.uuid: gpu for gpu in gpus}
        try:
            fd = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
            try:
                withheld = self._lock(fd, list(wanted.values()))
            except BaseException:
                os.close(fd)
                raise
        except OSError as error:
            raise Refusal(
                f"cannot lock the GPUs in {self._directory}: {reason(error)}",
                cure="Run as root, with the kubelet's device plugin directory in --plugin-dir.",
                code="kubernetes.cannot-lock",
            ) from error
        # The old locks go last, so that a GPU which stays is never free.
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self.withheld = fd, [gpu.uuid for gpu in withheld]
        self.problem = "\n".join(dict.fromkeys(withheld.values()))
        return wanted.keys() - self.withheld

    def has_lapsed(self) -> bool:
        """Whether the directory was replaced, which leaves the locks where nobody looks."""
        now = files.status_of(self._directory)
        return self._fd is not None and now is not None and not os.path.samestat(now, os.fstat(self._fd))

    def is_offering(self, other: str, gpus: Iterable[Gpu]) -> bool:
        """Whether that other service is running now, and has any of these GPUs."""
        try:
            fd = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return False
        try:
            return any(_is_locked(fd, gpu, other) for gpu in gpus)
        finally:
            os.close(fd)

    def _lock(self, fd: int, gpus: list[Gpu]) -> dict[Gpu, str]:
        """Locks the GPUs that are free. Gives each of the others, with the reason for leaving it."""
        # Of two services that start at once, exactly one comes first.
        fcntl.flock(fd, fcntl.LOCK_EX)
        withheld: dict[Gpu, str] = {}
        for other in OWNERS:
            if other != self._service and (theirs := [gpu for gpu in gpus if _is_locked(fd, gpu, other)]):
                if self._fd is None:
                    raise self._overlap(other, theirs)
                withheld |= dict.fromkeys(theirs, str(self._overlap(other, theirs)))
        # One that is in use stays unlocked, so that the service which gave it out can come back to it.
        for gpu, use in self.find_in_use([gpu for gpu in gpus if gpu not in withheld]).items():
            withheld[gpu] = f"{_label(gpu)} is not offered yet: {use.cause}. {use.cure}"
        for gpu in gpus:
            if gpu not in withheld:
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _byte_lock(fcntl.F_RDLCK, gpu, self._service))
        fcntl.flock(fd, fcntl.LOCK_UN)
        return withheld

    def _overlap(self, other: str, gpus: list[Gpu]) -> Overlap:
        ways = ", and ".join(f"{OWNERS[service]} for {service}" for service in (other, self._service))
        return Overlap(
            f"{other} already offers {', '.join(map(_label, gpus))}",
            cure=f"Stop it, or give the two different GPUs: with {ways}.",
            code="kubernetes.overlap",
        )


def _label(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})"


def _is_locked(fd: int, gpu: Gpu, service: str) -> bool:
    kind, *_ = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _byte_lock(fcntl.F_WRLCK, gpu, service)))
    return bool(kind != fcntl.F_UNLCK)


def _byte_lock(kind: int, gpu: Gpu, service: str) -> bytes:
    """Describes a lock on the byte of one GPU and one service.

    From the highest bits down, its offset is the number of a pair of services, a hash of the UUID, and one bit
    for the service within its pair.
    """
    digest = int.from_bytes(hashlib.sha256(gpu.uuid.lower().encode()).digest()[:_HASH_BYTES], "big")
    pair, member = divmod(list(OWNERS).index(service), 2)
    offset = (pair << 8 * _HASH_BYTES | digest) << 1 | member
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)
