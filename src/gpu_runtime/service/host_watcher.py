"""The node service's watcher: all that it does that can take minutes, in a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cdi import publish
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import children, uevents
from gpu_runtime.node import record
from gpu_runtime.node.driver.snapshot import keep_driver
from gpu_runtime.node.links import cached_links
from gpu_runtime.node.mig.locks import ModeChanges, mode_changes
from gpu_runtime.node.mig.restore import restore_layouts
from gpu_runtime.node.model import Driver, Gpu, Links, Node
from gpu_runtime.node.view import caller_view
from gpu_runtime.service import undrained, watcher

_EMPTY_MIG_SECONDS = 300


class Sighting(NamedTuple):
    """The node as NVML described it at one moment, without the host's faults and drains."""

    node: Node
    fingerprint: record.Fingerprint
    """From before NVML was asked, so that a change in between cannot pass for described."""
    asked_at: float
    """By the monotonic clock."""
    links: Links
    spared: frozenset[int] = frozenset()
    """The indices of the drained GPUs that NVML was not asked about. They are as it described them earlier."""

    @property
    def asked(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.node.gpus if gpu.index not in self.spared)


class HostState(NamedTuple):
    """The outcome of a HostWatcher's latest update."""

    settings: Settings
    config_path: str
    driver: Driver | None = None
    """None if none is loaded, or its files cannot be found."""
    sighting: Sighting | None = None
    """The latest under these settings and this driver. It stays when NVML then fails as a whole."""
    is_settled: bool = False
    """Whether an update has ended, well or badly."""


class HostWatcher(watcher.Watcher):
    """Keeps the driver's snapshot, the modules and the host's nodes, and replaces `state` after each update."""

    longest_retry_seconds = 60

    def __init__(self, interval: float, on_change: Callable[[], None]) -> None:
        super().__init__()
        self.state: HostState | None = None
        """None until the configuration has been read."""
        self.has_tried = False
        self._interval, self._on_change = interval, on_change
        self._config_path, self._is_stuck = "", False
        self._fingerprint: record.Fingerprint | None = None
        self._mode_changes = self._sighted_modes = ModeChanges()
        self.thread = threading.Thread(target=self._run, name="node", daemon=True)

    def start(self) -> None:
        self.thread.start()
        uevents.wake_on_gpu_events(self.wake)

    def refresh(self) -> None:
        if not self._is_stuck:
            super().refresh()

    def _run(self) -> None:
        while True:
            self.wake.clear()
            # While one query is stuck in the driver, another would only join it.
            self._is_stuck = children.any_stuck()
            if self.check() or not self.has_tried:
                self.has_tried = True
                self._on_change()
            self.wake.wait(self._interval)

    def _settings(self) -> Settings:
        self._config_path = find_config()
        settings = load_settings(self._config_path)
        if self.state is None or self.state.settings != settings:
            self.state = HostState(settings, self._config_path)
        return settings

    def _has_own_reason(self) -> bool:
        assert self.state
        if mode_changes(self.state.settings) != self._mode_changes:
            return True
        return record.take_fingerprint(self.state.settings.host_root) != self._fingerprint

    def _is_retry_due(self) -> bool:
        return not self._is_stuck and super()._is_retry_due()

    def _update(self, settings: Settings, warnings: list[str]) -> float:
        fingerprint = self._fingerprint = record.take_fingerprint(settings.host_root)
        self._mode_changes = mode_changes(settings)
        if caller_view(settings).is_confined:
            raise Refusal(
                "the device cgroup of this service hides some GPUs from it, so it cannot speak for the node",
                cure="Run it outside any job, and without DeviceAllow.",
                code="node.confined",
            )
        has_snapshot = self._take_snapshot(settings, warnings)
        sighting = self._look_past_drains(settings, fingerprint, warnings)
        sighting = sighting or self._look_at_all(settings, fingerprint, warnings)
        node, self._sighted_modes = sighting.node, self._mode_changes
        self.state = HostState(settings, self._config_path, node.driver, sighting, is_settled=True)
        if not has_snapshot:
            return self._back_off()
        # procfs does not show that such a GPU has left MIG mode.
        is_empty = any(gpu.mig_enabled and not gpu.mig_devices for gpu in node.gpus)
        return _EMPTY_MIG_SECONDS if is_empty else watcher.NEVER

    def _look_at_all(
        self, settings: Settings, fingerprint: record.Fingerprint, warnings: list[str]
    ) -> Sighting:
        asked_at = time.monotonic()
        with self._turn_to_load_modules(settings) as may_load:
            node = publish.load_whole_node(settings, warnings, load_modules=may_load, health=False)
        # Before the first sighting, so that the engines find the MIG devices when they restart containers.
        if restore_layouts(settings, node, warnings):
            fingerprint = self._fingerprint = record.take_fingerprint(settings.host_root)
            node = publish.load_whole_node(settings, warnings, load_modules=False, health=False)
        return Sighting(node, fingerprint, asked_at, cached_links(settings, node))

    def _look_past_drains(
        self, settings: Settings, fingerprint: record.Fingerprint, warnings: list[str]
    ) -> Sighting | None:
        """Renews the last sighting but for the drained GPUs. Gives None if none is drained, or it is too old."""
        last = self.state.sighting if self.state else None
        if last is None or self._mode_changes != self._sighted_modes:
            return None
        spared = undrained.gpus_to_spare(settings, last.node, last.fingerprint, fingerprint)
        if not spared or watcher.usable_driver(settings) != last.node.driver:
            return None
        asked_at = time.monotonic()
        node = undrained.renew_others(settings, last.node, spared, warnings)
        return Sighting(node, fingerprint, asked_at, last.links, spared)

    def _take_snapshot(self, settings: Settings, warnings: list[str]) -> bool:
        """Keeps the driver if the settings ask for that, and says whether nothing went wrong."""
        try:
            if directory := keep_driver(settings):
                structlog.get_logger().info("driver kept", directory=directory)
        except Refusal as refusal:
            warnings.append(str(as_refusal(refusal)))
            return False
        return True

    def _failed(self, refusal: Refusal, settings: Settings | None) -> None:
        if settings and self.state:
            driver = watcher.usable_driver(settings)
            sighting = self.state.sighting if driver == self.state.driver else None
            self.state = HostState(settings, self._config_path, driver, sighting, is_settled=True)
