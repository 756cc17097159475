"""Runs in a process of its own, which `nvml` starts: NVML can hang or crash, and it cannot be unloaded.

It prints one JSON line for each step, so that the parent knows which GPU was to blame.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from gpu_runtime.linux import syscalls
from gpu_runtime.node.driver.catalog import BRANDS

T = TypeVar("T")
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def start_nvml(library: str, *companions: str) -> None:
    for companion in companions:
        with contextlib.suppress(OSError):
            ctypes.CDLL(companion)
    # pynvml asks the loader for the SONAME, and gets the copy that is already loaded.
    ctypes.CDLL(library)
    pynvml.nvmlInit()


def text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def optional(call: Callable[[], T], default: T) -> T:
    try:
        return call()
    except pynvml.NVMLError as error:
        if error.value not in (*_UNSUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION):
            raise
        return default


def bus_id(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def describe_gpu(handle: Any) -> dict[str, Any]:
    mig_mode = optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0], None)
    brand = optional(lambda: pynvml.nvmlDeviceGetBrand(handle), 0)
    capability = optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(handle), (0, 0))
    return {
        "minor": pynvml.nvmlDeviceGetMinorNumber(handle),
        "uuid": text(pynvml.nvmlDeviceGetUUID(handle)),
        "bus_id": bus_id(pynvml.nvmlDeviceGetPciInfo(handle)),
        "name": text(pynvml.nvmlDeviceGetName(handle)),
        "brand": BRANDS[brand] if brand < len(BRANDS) else "unknown",
        "compute_capability": "{}.{}".format(*capability),
        "memory": optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total, 0),
        "mig_capable": mig_mode is not None,
        "mig_enabled": bool(mig_mode),
        "mig_devices": [describe_mig(index, mig) for index, mig in mig_handles(handle)] if mig_mode else [],
    }


def mig_handles(parent: Any) -> list[tuple[int, Any]]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handles.append((index, pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)))
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                raise
    return handles


def describe_mig(index: int, handle: Any) -> dict[str, Any]:
    return {
        "index": index,
        "uuid": text(pynvml.nvmlDeviceGetUUID(handle)),
        "profile": text(optional(lambda: pynvml.nvmlDeviceGetName(handle), "")).partition(" MIG ")[2],
        "gpu_instance": pynvml.nvmlDeviceGetGpuInstanceId(handle),
        "compute_instance": pynvml.nvmlDeviceGetComputeInstanceId(handle),
        "memory": optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total, 0),
    }


def _parent_has_gone() -> bool:
    """It may have been killed while Python was starting. Nothing would then end a call that hangs."""
    poller = select.poll()
    poller.register(1, select.POLLERR)
    return bool(poller.poll(0))


def main() -> None:
    wanted, libraries = json.loads(sys.argv[1]), sys.argv[2:]
    syscalls.die_with_parent()
    if _parent_has_gone():
        return
    # The working directory is the bundle, where a crash at each start would leave a core file.
    syscalls.lower_limit(syscalls.RLIMIT_CORE, 0)
    # NVML prints to stdout when it is unhappy.
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        start_nvml(*libraries)
        cuda, count = pynvml.nvmlSystemGetCudaDriverVersion(), pynvml.nvmlDeviceGetCount()
    except (OSError, pynvml.NVMLError) as error:
        print(json.dumps({"fault": str(error)}), file=report)
        return
    print(json.dumps({"cuda": f"{cuda // 1000}.{cuda % 1000 // 10}", "count": count}), file=report)
    for item in range(count) if wanted is None else wanted:
        try:
            lookup = (
                pynvml.nvmlDeviceGetHandleByUUID
                if isinstance(item, str)
                else pynvml.nvmlDeviceGetHandleByIndex
            )
            answer = describe_gpu(lookup(item))
        except pynvml.NVMLError as error:
            answer = {"fault": str(error)}
        print(json.dumps(answer), file=report)
