"""Runs in a process of its own, which `topology` starts. It prints one line for each GPU."""

from __future__ import annotations

import contextlib
from typing import Any

import pynvml

from gpu_runtime.node.nvml.child import bus_id
from gpu_runtime.node.nvml.service_child import begin


def _nvlink_peers(handle: Any) -> list[str]:
    peers = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                peers.append(bus_id(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link)))
    return peers


def main() -> None:
    uuids, report = begin()
    earlier: dict[str, Any] = {}
    for uuid in uuids:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            report(fault=str(error))
            continue
        ancestors = {}
        for other, its_handle in earlier.items():
            with contextlib.suppress(pynvml.NVMLError):
                ancestors[other] = pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, its_handle)
        report(peers=_nvlink_peers(handle), ancestors=ancestors)
        earlier[uuid] = handle
