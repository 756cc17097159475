"""XIDs from the kernel's log. Reading it opens no GPU, and it holds those from before the reader started."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpu_runtime.base.errors import reason
from gpu_runtime.linux.files import under

_DEVICE = "/dev/kmsg"
_LARGER_THAN_A_RECORD = 1 << 16
# The prefix is that of Documentation/ABI/testing/dev-kmsg in Linux. A priority below 8 has the facility LOG_KERN,
# which no process can write. The text is that of krcReportXid in src/nvidia/src/kernel/gpu/rc/kernel_rc.c of
# NVIDIA's open-gpu-kernel-modules. It must begin the record, since a process's name can follow in the same line.
_XID = re.compile(
    rb"[0-7],(?P<sequence>\d{1,20}),(?P<microseconds>\d{1,20}),[^;]*;"
    rb"NVRM: Xid \(PCI:(?P<slot>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
    rb"(?: GPU-I:(?P<gpu_instance>\d{1,5}))?(?: GPU-CI:(?P<compute_instance>\d{1,5}))?\): (?P<xid>\d{1,10}),"
)


class LoggedXid(NamedTuple):
    """One `NVRM: Xid` line."""

    sequence: int
    """The record's number, which grows until the next boot."""
    seen: float
    """When it happened, by the monotonic clock."""
    slot: str
    """The GPU's bus id without its function, as the driver prints it."""
    xid: int
    gpu_instance: int | None = None
    compute_instance: int | None = None


def parse_record(record: bytes) -> LoggedXid | None:
    if not (found := _XID.match(record)):
        return None
    instance = (None if found[name] is None else int(found[name]) for name in LoggedXid._fields[-2:])
    seen = int(found["microseconds"]) / 1e6
    return LoggedXid(int(found["sequence"]), seen, found["slot"].decode(), int(found["xid"]), *instance)


class KernelLog:
    """Follows the log from its oldest record, and never waits."""

    def __init__(self, host_root: str) -> None:
        self.problem = ""
        """Why it cannot be read."""
        self._path = under(host_root, _DEVICE)
        self._fd: int | None = None
        self._unfinished = b""

    def read(self) -> list[LoggedXid]:
        """Gives the XIDs that are new since the last call."""
        is_following = self._fd is not None
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            xids = list(filter(None, map(parse_record, self._records(self._fd))))
        except OSError as error:
            self.problem = reason(error)
            return []
        self.problem, now = "", time.monotonic()
        # The log's clock drifts from the monotonic one, so it is believed only where there is nothing better.
        return [xid._replace(seen=now if is_following else min(now, xid.seen)) for xid in xids]

    def _records(self, fd: int) -> Iterator[bytes]:
        while True:
            try:
                data = os.read(fd, _LARGER_THAN_A_RECORD)
            except BrokenPipeError:
                continue  # Records were overwritten before we came to them. The next read has the oldest left.
            except BlockingIOError:
                return
            if not data:
                return
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            yield from lines

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
