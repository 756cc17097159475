"""Keeps a service's picture of the node true, from a thread of its own: asking NVML can take minutes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.notices import Notices
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.node import changes, host, procfs
from gpu_runtime.node.devices import UVM, existing_node
from gpu_runtime.node.inventory import load_driver
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Gpu, Node
from gpu_runtime.node.nvml import topology
from gpu_runtime.node.nvml.client import nvml_libraries
from gpu_runtime.service.roots import Roots, host_settings, settings_for

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0
_LONGEST_RETRY_SECONDS = 30
_FAILED_GPU_RETRY_SECONDS = 300


class Needs(NamedTuple):
    roots: Roots = Roots()
    device_nodes: bool = False
    """The service hands out nodes itself, so the modules have to be loaded and the nodes made."""
    features: frozenset[str] = frozenset()
    imex_channels: tuple[int, ...] = ()
    links: bool = True


class Inventory(NamedTuple):
    needs: Needs
    settings: Settings
    host_settings: Settings
    """With the roots as the host spells them."""
    node: Node
    links: topology.Links


class Observation(NamedTuple):
    inventory: Inventory | None = None
    """The last that could be taken."""
    problem: str = "the GPUs have not been looked for yet."
    """Why there is no newer one."""
    driver_gone: bool = False
    """No container can be given a GPU."""


class NodeWatcher:
    def __init__(self, needs: Needs, on_change: Callable[[], None]) -> None:
        self.findings = Observation()
        self._needs, self._on_change = needs, on_change
        self._wake, self._forced = threading.Event(), threading.Event()
        self._notices = Notices()
        self._seen: object = ()
        self._retry_at, self._retry_after = float("inf"), 1.0
        self._links: topology.Links = {}
        self._linked: set[tuple[str, bool]] = set()
        self._modules_loaded = False
        self._checked = threading.Condition()
        self._checks_begun = self._checks_done = 0
        self.thread = threading.Thread(target=self._run, name="inventory", daemon=True)

    def start(self) -> None:
        self.thread.start()
        changes.wake_on_uevents(self._wake)

    def require(self, needs: Needs) -> None:
        self._needs = needs
        self._wake.set()

    def refresh(self) -> None:
        """Asks NVML again, though procfs may show no change."""
        self._forced.set()
        self._wake.set()

    def confirm(self, timeout: float) -> Observation | None:
        """The findings of a check that begins after this call, or None if that takes too long."""
        with self._checked:
            begun = self._checks_begun
            self._wake.set()
            return (
                self.findings if self._checked.wait_for(lambda: self._checks_done > begun, timeout) else None
            )

    def _run(self) -> None:
        while True:
            with self._checked:
                self._wake.clear()
                self._checks_begun += 1
            before = time.thread_time()
            try:
                looked = self._check()
            except Exception as error:
                self._seen, looked = (), False
                self._publish(self.findings._replace(problem=reason(error)), [])
            with self._checked:
                self._checks_done = self._checks_begun
                self._checked.notify_all()
            # With nowhere to cache, each check searches for the driver's files. That may take 2% of a core.
            pause = 0 if looked else 50 * (time.thread_time() - before)
            self._wake.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _check(self) -> bool:
        needs, configured = self._needs, load_settings(find_config())
        settings = settings_for(configured, needs.roots)
        state = needs, settings, changes.fingerprint(settings)
        changed = state != self._seen
        if not (changed or self._forced.is_set() or time.monotonic() >= self._retry_at):
            return False
        self._forced.clear()
        self._seen = state
        warnings: list[str] = []
        try:
            node = self._load(settings, needs, warnings)
        except (Refusal, OSError) as error:
            self._retry_after = 1 if changed else min(2 * self._retry_after, _LONGEST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_after
            gone = not _has_driver(settings)
            self._modules_loaded &= not gone
            self._publish(Observation(self.findings.inventory, reason(error), gone), warnings)
            return True
        failed = any(gpu.fault for gpu in node.gpus)
        self._retry_at = time.monotonic() + (_FAILED_GPU_RETRY_SECONDS if failed else float("inf"))
        if needs.links:
            self._read_links(node, settings)
        on_host = host_settings(configured, settings, needs.roots)
        self._publish(Observation(Inventory(needs, settings, on_host, node, self._links), ""), warnings)
        return True

    def _load(self, settings: Settings, needs: Needs, warnings: list[str]) -> Node:
        # Only once for each load of the driver: loading a module later would fight an operator's rmmod.
        if needs.device_nodes and not self._modules_loaded and procfs.driver_version(settings.host_root):
            self._modules_loaded = True
            missing = "nvidia-uvm" not in procfs.majors(settings.host_root)
            problem = host.load_module(settings, "nvidia-uvm") if missing else ""
            # A container's /proc/devices need not list the module of a node that it was given.
            if problem and not existing_node(settings.dev_root, UVM[0]):
                warnings.append(f"CUDA needs the module nvidia-uvm: {problem}. Load it on the host.")
        scope = Scope(
            mig=True, drm=needs.device_nodes, features=needs.features, imex_channels=needs.imex_channels
        )
        node = load_node(settings, scope, warnings, fresh=True)
        if needs.device_nodes:
            host.create_nodes(settings, list(node.devices.nodes.values()), warnings)
        warnings += [
            f"GPU {gpu.index} at {gpu.bus_id} has failed: {gpu.fault}." for gpu in node.gpus if gpu.fault
        ]
        return node._replace(gpus=tuple(map(self._as_last_described, node.gpus)))

    def _as_last_described(self, gpu: Gpu) -> Gpu:
        """A failed GPU keeps its ids and its MIG devices, which pods may hold."""
        earlier = self.findings.inventory.node.gpus if gpu.fault and self.findings.inventory else ()
        known = next((each for each in earlier if each.bus_id == gpu.bus_id), gpu)
        return known._replace(index=gpu.index, fault=gpu.fault)

    def _read_links(self, node: Node, settings: Settings) -> None:
        """Wiring does not change, so only a new GPU is a reason to ask, or MIG, which turns NVLink off."""
        working = [gpu for gpu in node.gpus if not gpu.fault]
        present = {(gpu.uuid, gpu.mig_enabled) for gpu in working}
        if not present <= self._linked:
            found = topology.read_links(nvml_libraries(node.driver), working, settings.nvml_timeout)
            self._links = self._links | found
            self._linked = present if found else set()

    def _publish(self, findings: Observation, warnings: list[str]) -> None:
        self._notices.say([*warnings, findings.problem])
        if findings != self.findings:
            if findings.inventory and not findings.problem:
                node = findings.inventory.node
                structlog.get_logger().info("found", driver=node.driver.version, gpus=len(node.gpus))
            self.findings = findings
            self._on_change()


def _has_driver(settings: Settings) -> bool:
    version = procfs.driver_version(settings.host_root)
    try:
        return bool(version and load_driver(settings, version))
    except (Refusal, OSError):
        return False
