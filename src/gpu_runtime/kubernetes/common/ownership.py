"""Keeps the device plugin and the DRA driver, which share no accounts, from offering the same GPU.

Each GPU has one byte for each service in the range of the kubelet's device plugin directory, and a service
holds a read lock on its own. The locks are on the directory itself, since the kubelet clears out what is in
it, and they end with the process, however it ends. Pods outlast them, so a free GPU is also checked for tenants.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import struct
from collections.abc import Callable, Iterable

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.tenants import Tenants
from gpu_runtime.linux import files
from gpu_runtime.node.model import Gpu

PLUGIN, DRA_DRIVER = _SERVICES = ("gpu-device-plugin", "gpu-dra-driver")
_FLOCK = struct.Struct("hhqqi4x")


class Overlap(Refusal):
    """The service came second, and must not start."""


class Ownership:
    def __init__(self, service: str, directory: str, find_tenants: Callable[[list[Gpu]], Tenants]) -> None:
        self.problem = ""
        """Why some GPUs were not had at the last claim."""
        self.withheld: list[str] = []
        """Their UUIDs."""
        self._service, self._directory = service, directory
        self._rival = DRA_DRIVER if service == PLUGIN else PLUGIN
        self.find_tenants = find_tenants
        self._fd: int | None = None

    def claim(self, gpus: Iterable[Gpu]) -> set[str]:
        """Holds these GPUs and no others, and gives the UUIDs of those that it has.

        An overlap at the first claim is an error. Later it only keeps that GPU from being added, as a
        tenant always does.
        """
        wanted = {gpu.uuid: gpu for gpu in gpus}
        try:
            fd = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
            try:
                taken, tenants = self._lock(fd, wanted)
            except BaseException:
                os.close(fd)
                raise
        except OSError as error:
            raise Refusal(
                f"cannot lock the GPUs in {self._directory}: {reason(error)}. Run as root, with the kubelet's "
                "device plugin directory in --plugin-dir."
            ) from None
        # The old locks go only now, so that a GPU which stays is never free.
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self.withheld = fd, [gpu.uuid for gpu in (*taken, *tenants)]
        problems = [f"GPU {gpu.index} ({gpu.uuid}) is not offered yet: {why}" for gpu, why in tenants.items()]
        self.problem = "\n".join([self._complaint(taken), *problems] if taken else problems)
        return wanted.keys() - self.withheld

    def has_lapsed(self) -> bool:
        """Whether the directory was replaced, which leaves the locks where nobody looks."""
        now = files.status_of(self._directory)
        return self._fd is not None and now is not None and not os.path.samestat(now, os.fstat(self._fd))

    def _lock(self, fd: int, wanted: dict[str, Gpu]) -> tuple[list[Gpu], Tenants]:
        """Gives those that the rival has locked, and those that its pods have."""
        # Of two that start at once, exactly one comes first.
        fcntl.flock(fd, fcntl.LOCK_EX)
        taken = [gpu for uuid, gpu in wanted.items() if _is_locked(fd, uuid, self._rival)]
        if taken and self._fd is None:
            raise Overlap(self._complaint(taken))
        free = [gpu for gpu in wanted.values() if gpu not in taken]
        tenants = self.find_tenants(free)
        # One with a tenant stays unlocked, so that the rival can come back to it.
        for gpu in free:
            if gpu not in tenants:
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _byte(fcntl.F_RDLCK, gpu.uuid, self._service))
        fcntl.flock(fd, fcntl.LOCK_UN)
        return taken, tenants

    def _complaint(self, taken: list[Gpu]) -> str:
        names = ", ".join(f"GPU {gpu.index} ({gpu.uuid})" for gpu in taken)
        return (
            f"{self._rival} already offers {names}. Stop it, or give the two different GPUs: with --include or "
            f"--exclude for {DRA_DRIVER}, and devices.include or devices.exclude for {PLUGIN}."
        )


def _is_locked(fd: int, uuid: str, service: str) -> bool:
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _byte(fcntl.F_WRLCK, uuid, service))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def _byte(kind: int, uuid: str, service: str) -> bytes:
    """The place is a format: releases that run side by side have to agree on it."""
    number = int.from_bytes(hashlib.sha256(uuid.lower().encode()).digest()[:7], "big")
    return _FLOCK.pack(kind, os.SEEK_SET, 2 * number + _SERVICES.index(service), 1, 0)
