"""Runs in a process of its own, which `catalog` starts. For each GPU it prints what only slices need."""

from __future__ import annotations

from typing import Any

import pynvml

from gpu_runtime.node.nvml.child import mig_handles, optional, text
from gpu_runtime.node.nvml.service_child import begin

_CAPACITIES = {
    "multiprocessors": "multiprocessorCount",
    "copyEngines": "sharedCopyEngineCount",
    "decoders": "sharedDecoderCount",
    "encoders": "sharedEncoderCount",
    "jpegEngines": "sharedJpegCount",
    "ofaEngines": "sharedOfaCount",
}


def _describe_mig(parent: Any, handle: Any) -> dict[str, Any]:
    instance = pynvml.nvmlDeviceGetGpuInstanceById(parent, pynvml.nvmlDeviceGetGpuInstanceId(handle))
    info, attributes = pynvml.nvmlGpuInstanceGetInfo(instance), pynvml.nvmlDeviceGetAttributes(handle)
    return {
        "profile_id": info.profileId,
        "start": info.placement.start,
        "size": info.placement.size,
        "capacity": {name: getattr(attributes, field) for name, field in _CAPACITIES.items()},
    }


def _describe(handle: Any) -> dict[str, Any]:
    migs = {}
    in_mig_mode = optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0], 0)
    for _, mig in mig_handles(handle) if in_mig_mode else ():
        try:
            migs[text(pynvml.nvmlDeviceGetUUID(mig))] = _describe_mig(handle, mig)
        except pynvml.NVMLError:
            continue
    return {"architecture": optional(lambda: pynvml.nvmlDeviceGetArchitecture(handle), 0), "migs": migs}


def main() -> None:
    uuids, report = begin()
    for uuid in uuids:
        try:
            report(**_describe(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
        except pynvml.NVMLError as error:
            report(fault=str(error))
