"""Counts grants and refusals by following `log-file`, so that a start does no more than it does without a service."""

from __future__ import annotations

import json
import os
import stat
from collections import Counter

from gpu_runtime.base import limits
from gpu_runtime.base.errors import reason
from gpu_runtime.service.job import Round

# They are listed from the first, since Prometheus sees no increase in a counter that is born at 1.
_WAYS_IN = ("wrapper", "hook", "cdi", "nvidia-container-cli")
_MOST_KEYS, _OTHER = 256, "other"
_BYTES_IN_A_ROUND = limits.MIB


class StartCounter:
    """The job that counts the log's records, from the service's start on. It follows a log that is rotated."""

    def __init__(self) -> None:
        self.grants = Counter(dict.fromkeys(_WAYS_IN, 0))
        """By the way in. Like `refusals`, it is replaced and never changed, so any thread may read it."""
        self.refusals: Counter[str] = Counter()
        """By code."""
        self.is_following = False
        self._path = ""
        self._fd: int | None = None
        self._unfinished = b""

    def reconcile(self, now: Round, warnings: list[str]) -> None:
        try:
            self.follow(now.state.settings.log_file)
        except OSError as error:
            self.is_following = False
            warnings.append(f"grants and refusals are not counted: {reason(error)}. Check log-file.")

    def follow(self, path: str) -> None:
        """Counts what is new. A log that is not there yet will be counted from its first line."""
        is_another_log, self._path = path != self._path, path
        if is_another_log:
            self.close()
        if self._fd is not None and self._count_new(self._fd) and self._was_rotated(self._fd):
            self.close()
        if self._fd is None and os.path.exists(path):
            self._open(from_end=is_another_log or not self.is_following)
        self.is_following = bool(path)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._unfinished = None, b""

    def _open(self, *, from_end: bool) -> None:
        # To read a pipe or a terminal would take the records from whoever they are meant for.
        if not stat.S_ISREG(os.stat(self._path).st_mode):
            raise OSError(f"{self._path} is not a regular file")
        self._fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._fd, 0, os.SEEK_END if from_end else os.SEEK_SET)
        self._count_new(self._fd)

    def _was_rotated(self, fd: int) -> bool:
        try:
            return not os.path.samestat(os.fstat(fd), os.stat(self._path))
        except FileNotFoundError:
            return True

    def _count_new(self, fd: int) -> bool:
        """Counts as many records as a round has time for, and says whether those were all."""
        if os.fstat(fd).st_size < os.lseek(fd, 0, os.SEEK_CUR):  # logrotate's copytruncate
            os.lseek(fd, 0, os.SEEK_SET)
            self._unfinished = b""
        data = os.read(fd, _BYTES_IN_A_ROUND)
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[:_BYTES_IN_A_ROUND]
        grants, refusals = self.grants.copy(), self.refusals.copy()
        for record in map(_parse, lines):
            if record.get("event") == "grant":
                _count(grants, record.get("via"))
            elif record.get("event") == "refusal":
                _count(refusals, record.get("code"))
        self.grants, self.refusals = grants, refusals
        return len(data) < _BYTES_IN_A_ROUND


def _parse(line: bytes) -> dict[str, object]:
    """Gives a record's fields. A line that a full disk has cut short has none."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _count(counts: Counter[str], key: object) -> None:
    has_room = len(counts) < _MOST_KEYS
    counts[key if isinstance(key, str) and (has_room or key in counts) else _OTHER] += 1
