"""The devices that are the driver's to give, by their names in the slices."""

from __future__ import annotations

import os
import re
import threading
import time
from typing import Any, NamedTuple

from gpu_runtime.kubernetes.common.ownership import Ownership
from gpu_runtime.kubernetes.common.selection import Selection, select_gpus
from gpu_runtime.kubernetes.dra.devices import Device, describe
from gpu_runtime.node import procfs
from gpu_runtime.node.model import Gpu
from gpu_runtime.node.nvml.ask import ask_about_each
from gpu_runtime.node.nvml.client import nvml_libraries
from gpu_runtime.service.watcher import Inventory

_CHILD = "gpu_runtime.node.nvml.details_child"
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_TENANT_SECONDS = 5


class Stock(NamedTuple):
    inventory: Inventory
    gpus: tuple[Gpu, ...]
    """Those that are ours, with all of their MIG devices."""
    devices: dict[str, Device]
    """Unhealthy ones too."""
    warnings: list[str]


class Catalog:
    """Any thread may use it."""

    def __init__(self, selection: Selection, ownership: Ownership) -> None:
        self._selection, self.ownership = selection, ownership
        self._lock = threading.Lock()
        self._stock: Stock | None = None
        self._details: dict[Gpu, dict[str, Any]] = {}
        self._retry_at, self._retry_after = float("inf"), _FIRST_RETRY_SECONDS

    def stock_of(self, inventory: Inventory, *, retry: bool = False) -> Stock:
        """With `retry`, what was lacking last time is asked for at once."""
        with self._lock:
            due = self._retry_at <= time.monotonic() + (_LONGEST_RETRY_SECONDS if retry else 0)
            if not self._stock or self._stock.inventory != inventory or due or self.ownership.has_lapsed():
                self._stock = self._take(inventory)
            return self._stock

    def expire(self) -> None:
        """Has the next stock taken anew. It waits for no lock."""
        self._retry_at = 0

    def _take(self, inventory: Inventory) -> Stock:
        node, warnings = inventory.node, list[str]()
        selected = select_gpus(node.gpus, self._selection, warnings, "--")
        owned = self.ownership.claim(selected)
        gpus = tuple(gpu for gpu in node.gpus if gpu.uuid in owned)
        details = self._read_details(inventory, gpus)
        wanted = {gpu.uuid for gpu in selected} | {mig.uuid for gpu in selected for mig in gpu.mig_devices}
        devices = {
            device.entry["name"]: device
            for gpu in gpus
            if gpu.uuid in details
            for device in describe(node, gpu, details[gpu.uuid], _pcie_root(inventory, gpu))
            if device.grant.uuid in wanted
        }
        described = {device.grant.uuid for device in devices.values()}
        lacking = [
            f"{each.uuid} is not offered: NVML does not describe it in full. "
            "For MIG, give the driver CAP_SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all."
            for gpu in gpus
            for each in (gpu.mig_devices if gpu.mig_enabled else (gpu,))
            if not gpu.fault and each.uuid in wanted - described
        ]
        if lacking:
            self._retry_at = time.monotonic() + self._retry_after
            self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY_SECONDS)
        else:
            self._retry_at, self._retry_after = float("inf"), _FIRST_RETRY_SECONDS
        if self.ownership.problem:
            self._retry_at = min(self._retry_at, time.monotonic() + _TENANT_SECONDS)
        return Stock(inventory, gpus, devices, [*warnings, *lacking, self.ownership.problem])

    def _read_details(self, inventory: Inventory, gpus: tuple[Gpu, ...]) -> dict[str, Any]:
        """By UUID. Only a GPU that has changed is asked again, so a failed one keeps its devices' names."""
        keys = {gpu.uuid: gpu._replace(index=0, fault="") for gpu in gpus}
        found = {uuid: self._details[key] for uuid, key in keys.items() if key in self._details}
        unknown = [
            gpu.uuid
            for gpu in gpus
            if not gpu.fault
            and (gpu.uuid not in found or any(m.uuid not in found[gpu.uuid]["migs"] for m in gpu.mig_devices))
        ]
        libraries = nvml_libraries(inventory.node.driver)
        found |= ask_about_each(_CHILD, libraries, unknown, inventory.settings.nvml_timeout)
        self._details = {keys[uuid]: answer for uuid, answer in found.items()}
        return found


def _pcie_root(inventory: Inventory, gpu: Gpu) -> str:
    path = os.path.realpath(procfs.pci_path(inventory.settings.host_root, gpu.bus_id))
    found = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2})/", path)
    return found[1] if found else ""
