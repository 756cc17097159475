"""Runs in a process of its own, which `watch` starts. It reports XIDs, and asks each GPU in turn how it is.

It names a GPU before it touches it, so that the parent knows which to blame for a hang or a crash.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpu_runtime.node.nvml.child import mig_handles, optional, text
from gpu_runtime.node.nvml.service_child import begin

_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MILLISECONDS = 5000


def _address(handle: Any) -> bytes:
    return bytes(handle)


def _relay_events(events: Any, uuids: dict[bytes, str], report: Callable[..., None]) -> None:
    while True:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS)
            # A GPU that has fallen off the bus can no longer tell its UUID.
            uuid = uuids.get(_address(event.device)) or text(pynvml.nvmlDeviceGetUUID(event.device))
        except pynvml.NVMLError as error:
            # The error does not say which GPU has failed. Polling will.
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(1)
            continue
        instance = [
            None if each == _NO_INSTANCE else each for each in (event.gpuInstanceId, event.computeInstanceId)
        ]
        report(gpu=uuid, xid=event.eventData, instance=instance)


def _probe(handle: Any) -> list[str] | None:
    """The UUIDs of its MIG devices, or None if MIG is off."""
    # NVML answers some questions from memory, but this one goes to the driver.
    optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle), None)
    if not optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0], 0):
        return None
    found = []
    # An instance that is destroyed meanwhile is no fault of the GPU.
    with contextlib.suppress(pynvml.NVMLError):
        for _, mig in mig_handles(handle):
            found.append(text(pynvml.nvmlDeviceGetUUID(mig)))
    return found


def main() -> None:
    question, report = begin()
    events = optional(pynvml.nvmlEventSetCreate, None)
    handles: dict[str, Any] = {}
    by_address: dict[bytes, str] = {}

    def attach(uuid: str) -> None:
        handle = handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        by_address[_address(handle)] = uuid
        if events is not None:
            kind = pynvml.nvmlEventTypeXidCriticalError
            optional(lambda: pynvml.nvmlDeviceRegisterEvents(handle, kind, events), None)

    if events is not None:
        threading.Thread(target=_relay_events, args=(events, by_address, report), daemon=True).start()
    working = list(question["uuids"])
    while True:
        for uuid in tuple(working):
            report(asking=uuid)
            try:
                if uuid not in handles:
                    attach(uuid)
                report(gpu=uuid, mig=_probe(handles[uuid]))
            except pynvml.NVMLError as error:
                working.remove(uuid)
                report(gpu=uuid, fault=str(error))
        report(round=True)
        time.sleep(question["interval"])
