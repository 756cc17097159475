"""One NVML child that watches some GPUs, and its deadlines."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_runtime.node.model import Gpu
from gpu_runtime.node.nvml import client


class Watch(client.Child):
    """A child that runs the query `watch`. It dies with the thread that made it.

    Its messages are, by their keys:

        asking              it is about to probe this GPU
        gpu, mig            the GPU has answered, and has these MIG devices
        gpu, failure        the GPU has failed, and is not probed again
        gpu, xid, instance  the GPU has reported an XID
        gpu, no_events      NVML will not report the GPU's XIDs, for this reason
        round               it has been through all the GPUs, and pauses
        failure             NVML has failed as a whole
    """

    def __init__(
        self, libraries: Sequence[str], gpus: Sequence[Gpu], interval: float, timeout: float
    ) -> None:
        self.uuids = {gpu.uuid for gpu in gpus}
        """The GPUs that it still probes."""
        self.subscribed = False
        """It has subscribed to the events of them all."""
        self.ended = False
        self.probed_at: dict[str, float] = {}
        """When it last began to probe each GPU."""
        self._interval, self._timeout = interval, timeout
        self._asking: str | None = None
        self._deadline = time.monotonic() + max(2 * timeout, client.time_to_start(timeout, len(gpus)))
        self._ends_at = math.inf
        super().__init__("watch", client.question_about(gpus) | {"interval": interval}, libraries)

    def end_within(self, seconds: float) -> None:
        self._ends_at = min(self._ends_at, time.monotonic() + seconds)

    def news(self) -> Iterator[dict[str, Any]]:
        """Yields the messages that have arrived, without waiting. Raises a Refusal for a fault of our own."""
        with contextlib.suppress(TimeoutError):
            for message in self.read(deadline=0):
                yield self._follow(message)
        if not self.ended and time.monotonic() > self._deadline:
            yield self._follow({"failure": client.hang(self._timeout)})
        self.ended |= time.monotonic() > self._ends_at

    def _follow(self, message: dict[str, Any]) -> dict[str, Any]:
        """Notes the child's progress, and puts a hang or a crash down to the GPU that was being probed."""
        # XIDs come from another thread, and do not show that the probing is alive. `no_events` comes mid-probe.
        if "xid" in message or "no_events" in message:
            return message
        if "failure" in message and "gpu" not in message:
            self.ended = True
            blames_gpu = self._asking and message["failure"].kind in (client.HANG, client.CRASH)
            return message | {"gpu": self._asking} if blames_gpu else message
        if "failure" in message:
            self.uuids.discard(message["gpu"])
        self._asking = message.get("asking")
        if self._asking:
            self.probed_at[self._asking] = time.monotonic()
        self.subscribed |= "round" in message
        self._deadline = time.monotonic() + self._timeout + (self._interval if "round" in message else 0)
        return message
