"""One child that watches some GPUs, and its deadlines."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from typing import Any

from gpu_runtime.linux import children
from gpu_runtime.linux.python import python_command

Report = dict[str, Any]


class Watch:
    """The child dies with the thread that made it."""

    def __init__(self, libraries: Sequence[str], uuids: list[str], interval: float, timeout: float) -> None:
        self.uuids = set(uuids)
        """Those that it still asks about."""
        self.armed = False
        """It has subscribed to the events of them all."""
        self.ended = False
        self._interval, self._timeout = interval, timeout
        self._asking: str | None = None
        self._buffer = b""
        # Some drivers wake every GPU as NVML starts, which takes seconds for each.
        self._deadline = time.monotonic() + timeout * max(2, len(uuids) / 4)
        question = json.dumps({"uuids": uuids, "interval": interval})
        command = python_command("gpu_runtime.node.health.watch_child")
        self._pid, self.fd = children.spawn([*command, question, *libraries])

    def read(self) -> list[Report]:
        """What it has said, without waiting. A fault with no `gpu` is NVML's own."""
        try:
            chunk = children.read_some(self.fd, 0)
        except TimeoutError:
            chunk = None
        if chunk == b"":
            return [self._end("NVML crashed")]
        *lines, self._buffer = (self._buffer + (chunk or b"")).split(b"\n")
        reports = [json.loads(line) for line in lines]
        for report in reports:
            # Events come from another thread, and do not show that the polling is alive.
            if "xid" in report:
                continue
            self._asking = report.get("asking")
            self.armed |= "round" in report
            self._deadline = time.monotonic() + self._timeout + (self._interval if "round" in report else 0)
            if "fault" in report:
                self.uuids.discard(report.get("gpu"))
                self.ended = "gpu" not in report
        if time.monotonic() > self._deadline:
            reports.append(self._end(f"NVML gave no answer within {self._timeout:g} s"))
        return reports

    def _end(self, why: str) -> Report:
        self.ended = True
        return {"fault": why, **({"gpu": self._asking} if self._asking else {})}

    def close(self) -> None:
        os.close(self.fd)
        children.end_child(self._pid)
