"""Takes a costly sample only when somebody asks, and never more than one at a time."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from gpu_runtime.base.failure import as_refusal
from gpu_runtime.service.process import Notices

T = TypeVar("T")


class Sampler(Generic[T]):
    """Calls `take` in a thread of its own, so that a sample which hangs delays nobody for long.

    `take` gives None if it has nothing to tell, and an exception in it becomes a warning. It rests for `pause`
    seconds between samples, however many ask. A sample serves for `lifetime` seconds if the next is late.
    """

    def __init__(self, take: Callable[[], T | None], *, pause: float, lifetime: float) -> None:
        self._take, self._pause, self._lifetime = take, pause, lifetime
        self._latest: tuple[float, T | None] = (-math.inf, None)
        self._began_at = -math.inf
        self._lock, self._idle, self._notices = threading.Lock(), threading.Event(), Notices()
        self._idle.set()

    def begin(self) -> None:
        """Begins a sample, unless one is under way or has just ended."""
        with self._lock:
            if self._idle.is_set() and time.monotonic() >= self._latest[0] + self._pause:
                self._idle.clear()
                threading.Thread(target=self._run, name="sample", daemon=True).start()

    def result(self, deadline: float) -> T | None:
        """Waits for the sample that is under way, at most until `deadline`, and gives the latest."""
        self._idle.wait(max(0, deadline - time.monotonic()))
        ended_at, sample = self._latest
        return sample if time.monotonic() < ended_at + self._lifetime else None

    def fresh(self, deadline: float) -> T | None:
        """Waits for a sample that begins after this call, and gives None if there is none by `deadline`."""
        asked_at = time.monotonic()
        while self._began_at < asked_at:
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(left, max(0, self._latest[0] + self._pause - time.monotonic())))
            if self._began_at < asked_at:
                self.begin()
                self._idle.wait(max(0, deadline - time.monotonic()))
        return self._latest[1]

    def _run(self) -> None:
        sample, warning, began_at = None, "", time.monotonic()
        try:
            sample = self._take()
        except Exception as error:
            warning = f"a sample for the metrics or for `ps` is missing: {as_refusal(error)}"
        self._notices.say([warning])
        self._latest = time.monotonic(), sample
        self._began_at = began_at
        self._idle.set()
