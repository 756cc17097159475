"""The node's resource pool: the devices that are the DRA driver's to give, by their names in the slices."""

from __future__ import annotations

import os
import re
import threading
import time
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.ownership import Ownership
from gpu_runtime.kubernetes.common.selection import Selection, select_gpus
from gpu_runtime.kubernetes.dra.devices import SliceDevice, describe
from gpu_runtime.kubernetes.dra.partition_devices import describe_partitions
from gpu_runtime.kubernetes.dra.partitioner import Partitioner, Survey, is_partitionable
from gpu_runtime.node import procfs
from gpu_runtime.node.mig.control import MigControl
from gpu_runtime.node.model import Gpu, accelerators_of
from gpu_runtime.node.nvml.client import ask_about_each, nvml_if_any
from gpu_runtime.service.watcher import NodeState

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_WITHHELD_RETRY_SECONDS = 5


class Pool(NamedTuple):
    """The pool, as it follows from one state of the node."""

    state: NodeState
    gpus: tuple[Gpu, ...]
    """Those that are ours, with all of their MIG devices."""
    devices: dict[str, SliceDevice]
    """Unhealthy ones too."""
    warnings: list[str]
    counter_sets: tuple[dict[str, Any], ...] = ()
    """One for each GPU that is partitioned on demand."""


class PoolCache:
    """Builds the pool, which takes NVML and the GPUs' locks, only when it may have changed. Any thread may use it."""

    def __init__(self, selection: Selection, ownership: Ownership, partitioner: Partitioner | None) -> None:
        """There is a `partitioner` if dynamic MIG is on."""
        self._partitioner, self._surveys = partitioner, dict[str, Survey]()
        self._selection, self.ownership = selection, ownership
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._details: dict[Gpu, dict[str, Any]] = {}
        self._retry_at, self._retry_after = float("inf"), _FIRST_RETRY_SECONDS

    def pool_of(self, state: NodeState, *, retry: bool = False) -> Pool:
        """Gives the pool. With `retry`, what was lacking last time is asked for at once."""
        with self._lock:
            due = self._retry_at <= time.monotonic() + (_LONGEST_RETRY_SECONDS if retry else 0)
            if not self._pool or self._pool.state != state or due or self.ownership.has_lapsed():
                self._pool = self._build(state)
            return self._pool

    def expire(self) -> None:
        """Has the pool built anew at the next call. It waits for no lock."""
        self._retry_at = 0

    def _build(self, state: NodeState) -> Pool:
        node, warnings = state.node, list[str]()
        selected = select_gpus(node.gpus, self._selection, warnings, "--")
        owned = self.ownership.acquire(selected)
        gpus = tuple(gpu for gpu in node.gpus if gpu.uuid in owned)
        details = self._read_details(state, gpus, warnings)
        wanted = {accelerator.uuid for accelerator in accelerators_of(selected)}
        by_gpu = {
            gpu: [
                device
                for device in describe(node, gpu, details[gpu.uuid], _pcie_root(state, gpu))
                if device.accelerator.uuid in wanted
            ]
            for gpu in gpus
            if gpu.uuid in details
        }
        described = {device.accelerator.uuid for its in by_gpu.values() for device in its}
        lacking = [
            f"{accelerator.uuid} is not offered: NVML does not describe it in full. "
            "For MIG, give the driver CAP_SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all."
            for accelerator in accelerators_of(gpus)
            if accelerator.is_usable and not accelerator.gpu.fault and accelerator.uuid in wanted - described
        ]
        counter_sets = []
        for gpu, survey in self._survey(state, list(by_gpu), lacking).items():
            (whole,) = describe(
                node, gpu._replace(mig_enabled=False), details[gpu.uuid], _pcie_root(state, gpu)
            )
            by_gpu[gpu], counter_set = describe_partitions(gpu, whole, by_gpu[gpu], survey)
            counter_sets.append(counter_set)
        devices = {device.entry["name"]: device for its in by_gpu.values() for device in its}
        if lacking:
            self._retry_at = time.monotonic() + self._retry_after
            self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY_SECONDS)
        else:
            self._retry_at, self._retry_after = float("inf"), _FIRST_RETRY_SECONDS
        if self.ownership.problem:
            self._retry_at = min(self._retry_at, time.monotonic() + _WITHHELD_RETRY_SECONDS)
        return Pool(state, gpus, devices, [*warnings, *lacking, self.ownership.problem], tuple(counter_sets))

    def _survey(self, state: NodeState, gpus: list[Gpu], lacking: list[str]) -> dict[Gpu, Survey]:
        """Gives the instances of the GPUs that are partitioned on demand. One that has failed keeps its last."""
        if not self._partitioner:
            return {}
        # Not a GPU of which only some MIG devices are included.
        gpus = [
            gpu
            for gpu in gpus
            if gpu.mig_capable and select_gpus((gpu._replace(mig_devices=()),), self._selection, [])
        ]
        control, working = (
            MigControl(state.settings, state.node.driver),
            [gpu for gpu in gpus if not gpu.fault],
        )
        for uuid, found in self._partitioner.survey(control, working).items():
            if isinstance(found, Refusal):
                lacking.append(f"dynamic MIG cannot follow {uuid}: {found}")
            else:
                self._surveys[uuid] = found
        known = {gpu: self._surveys[gpu.uuid] for gpu in gpus if gpu.uuid in self._surveys}
        return {gpu: survey for gpu, survey in known.items() if is_partitionable(survey.now)}

    def _read_details(self, state: NodeState, gpus: tuple[Gpu, ...], warnings: list[str]) -> dict[str, Any]:
        """Gives what NVML knows of each GPU beyond the node's model, by UUID.

        Only a GPU that has changed is asked again, so a failed one keeps its devices' names.
        """
        keys = {gpu.uuid: gpu._replace(index=0, fault="") for gpu in gpus}
        found = {uuid: self._details[key] for uuid, key in keys.items() if key in self._details}
        unknown = [
            gpu
            for gpu in gpus
            if not gpu.fault
            and (
                gpu.uuid not in found
                or any(mig.uuid not in found[gpu.uuid]["migs"] for mig in gpu.mig_devices)
            )
        ]
        libraries = nvml_if_any(state.node.driver)
        try:
            found |= ask_about_each("details", libraries, unknown, state.settings.nvml_timeout)
        except Refusal as bug:
            warnings.append(str(bug))
        self._details = {keys[uuid]: answer for uuid, answer in found.items()}
        return found


def _pcie_root(state: NodeState, gpu: Gpu) -> str:
    """Gives the root complex above the GPU, such as pci0000:3a, or "" if sysfs does not show it."""
    path = os.path.realpath(procfs.pci_path(state.settings.host_root, gpu.bus_id))
    found = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2})/", path)
    return found[1] if found else ""
