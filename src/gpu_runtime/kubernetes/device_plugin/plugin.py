"""The plugin's main loop: from the configuration, the inventory and the faults to what the kubelet is told."""

from __future__ import annotations

import os
import threading
import time
from functools import partial
from typing import Any

import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.notices import Notices
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.kubernetes.common import tenants
from gpu_runtime.kubernetes.common.ownership import PLUGIN, Overlap, Ownership
from gpu_runtime.kubernetes.common.selection import select_gpus
from gpu_runtime.kubernetes.device_plugin.allocate import prepare_terms
from gpu_runtime.kubernetes.device_plugin.endpoint import Endpoint
from gpu_runtime.kubernetes.device_plugin.prefer import Chooser
from gpu_runtime.kubernetes.device_plugin.resources import Devices, make_resources
from gpu_runtime.kubernetes.device_plugin.servicer import Offer, Servicer
from gpu_runtime.kubernetes.device_plugin.sources import load_config
from gpu_runtime.linux import files
from gpu_runtime.node.health.ledger import Fault, FaultStore
from gpu_runtime.node.health.memory import Memory
from gpu_runtime.node.health.monitor import Monitor, Subject
from gpu_runtime.node.health.policy import read_policy
from gpu_runtime.node.model import Accelerator
from gpu_runtime.node.nvml.client import nvml_libraries
from gpu_runtime.service import process as service
from gpu_runtime.service.watcher import Inventory, NodeWatcher, Observation

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 5
_SUBSCRIBE_SECONDS = 4
_STUCK_SECONDS = 120


class Plugin:
    def __init__(self, overrides: dict[str, Any]) -> None:
        self.wake = threading.Event()
        self._overrides, self._hung_up = overrides, False
        self._config_warnings: list[str] = []
        self._stamp_read = self._stamp_seen = files.stamp(overrides.get("config_file", ""))
        config = self._config = load_config(overrides, self._config_warnings)
        self.config_problem = ""
        self.listen = config.listen

        settings = load_settings(find_config())
        policy = read_policy(os.environ, config.health_quiet_period, config.health_poll_interval)
        memory = Memory([settings.state_dir, config.plugin_dir], settings.host_root)
        self.ledger = FaultStore(policy, memory, self.wake.set)
        self._tracker = NodeWatcher(config.needs, self.wake.set)
        self.monitor = Monitor(policy, self.ledger, self._tracker.refresh)
        find_tenants = partial(tenants.of_dra_driver, settings.kubelet_root_dir, settings.host_root)
        self.ownership = Ownership(PLUGIN, config.plugin_dir, find_tenants)

        self.endpoints: dict[str, Endpoint] = {}
        self._findings = Observation()
        self._offers: dict[str, Offer] = {}
        self._offered_for: object = None
        self._offer_problem, self._retry_at = "", float("inf")
        self._offer_warnings: list[str] = []
        self._unready = self._findings.problem
        self._notices = Notices()
        self._turned_at = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        self._tracker.start()
        self.monitor.thread.start()
        service.announce_ready()
        try:
            while not stop.is_set():
                self.wake.clear()
                self._turn()
                self.wake.wait(_TICK_SECONDS)
        finally:
            for endpoint in self.endpoints.values():
                endpoint.close(for_good=False)

    def reload(self) -> None:
        """Safe in a signal handler."""
        self._hung_up = True

    def why_unready(self) -> str:
        return self._unready

    def why_stuck(self) -> str:
        stuck = time.monotonic() - self._turned_at > _STUCK_SECONDS
        return "the plugin has stopped working. Restart it." if stuck else ""

    def fault_of(self, grant: Accelerator) -> Fault | None:
        if self._findings.driver_gone:
            return Fault("the driver is not usable")
        return self.ledger.fault_of(grant.gpu, grant.mig)

    def _turn(self) -> None:
        if not (self._tracker.thread.is_alive() and self.monitor.thread.is_alive()):
            raise Refusal(
                "the GPUs are no longer being watched. Restart the plugin, and report this as a bug."
            )
        self._follow_config()
        findings = self._findings = self._tracker.findings
        inventory = findings.inventory
        due = (inventory, self._config) != self._offered_for or time.monotonic() >= self._retry_at
        due = due or self.ownership.has_lapsed()
        if findings.driver_gone:
            self.monitor.watch(Subject(), 0)
            self._offered_for = None
        elif due and inventory and inventory.needs == self._config.needs:
            self._offered_for = inventory, self._config
            self._make_offers(inventory)
        self._serve_offers()

        problems = [self._offer_problem, *(endpoint.problem for endpoint in self.endpoints.values())]
        # After a mere failure of NVML the last inventory is still served.
        lacking = findings.problem if findings.driver_gone or not self._offers else ""
        self._unready = "\n".join(dict.fromkeys(filter(None, [lacking, *problems])))
        self._notices.say([*self._config_warnings, self.config_problem, *self._offer_warnings, *problems])
        self._turned_at = time.monotonic()

    def _follow_config(self) -> None:
        stamp, before = files.stamp(self._config.config_file), self._stamp_seen
        self._stamp_seen = stamp
        # A file that is being written is empty for a moment, and an empty one is valid.
        if not self._hung_up and (stamp == self._stamp_read or stamp != before):
            return
        if self._hung_up:
            self._hung_up, self._offered_for = False, None
            self._tracker.refresh()
        self._stamp_read, self._config_warnings, self.config_problem = stamp, [], ""
        try:
            self._config = load_config(self._overrides, self._config_warnings)
        except Refusal as refusal:
            self.config_problem = f"{refusal} The earlier settings stay in force."
            return
        self._tracker.require(self._config.needs)
        structlog.get_logger().info("configuration read", file=self._config.config_file)

    def _make_offers(self, inventory: Inventory) -> None:
        config, gpus = self._config, inventory.node.gpus
        self._offer_warnings, self._offer_problem, self._retry_at = [], "", float("inf")
        selected = {gpu.uuid for gpu in select_gpus(gpus, config.selection, [])}
        libraries = tuple(nvml_libraries(inventory.node.driver))
        watched = tuple(gpu for gpu in gpus if gpu.uuid in selected)
        self.monitor.watch(Subject(libraries, watched, inventory.settings.nvml_timeout), _SUBSCRIBE_SECONDS)
        try:
            resources = self._owned(make_resources(gpus, config, self._offer_warnings))
            if not resources:
                raise Refusal(
                    self.ownership.problem
                    or f"none of this node's {len(gpus)} GPUs can be offered. Check devices.include, "
                    "devices.exclude and migStrategy against `gpu-runtime-ctl list`."
                )
            terms = prepare_terms(inventory, config, self._offer_warnings)
        except Overlap:
            raise
        except (Refusal, OSError) as error:
            self._offers, self._offer_problem = {}, reason(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        self._offers = {
            name: Offer(devices, Chooser(devices, inventory.links, config.replica_policy), terms)
            for name, devices in resources.items()
        }

    def _owned(self, resources: dict[str, Devices]) -> dict[str, Devices]:
        """Without the GPUs that the DRA driver or its claims have."""
        owned = self.ownership.claim(each.gpu for devices in resources.values() for each in devices.values())
        if self.ownership.problem:
            self._offer_warnings.append(self.ownership.problem)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        return {
            name: kept
            for name, devices in resources.items()
            if (kept := {id_: each for id_, each in devices.items() if each.gpu.uuid in owned})
        }

    def _serve_offers(self) -> None:
        # What is taken away goes first, so that no device is ever on offer under two names.
        for name in self.endpoints.keys() - self._offers.keys():
            self.endpoints[name].close(for_good=True)
            structlog.get_logger().info("withdrawn", resource=name)
        self.endpoints = {name: self.endpoints.get(name) or self._endpoint(name) for name in self._offers}
        for name, endpoint in self.endpoints.items():
            offer = self._offers[name]
            unhealthy = frozenset(each.uuid for each in offer.chooser.physical if self.fault_of(each))
            endpoint.servicer.update(offer, unhealthy)
        for endpoint in self.endpoints.values():
            endpoint.tend()
            self._turned_at = time.monotonic()

    def _endpoint(self, name: str) -> Endpoint:
        directory, kubelet = self._config.plugin_dir, self._config.kubelet_socket
        kubelet = os.path.join(directory, "kubelet.sock") if kubelet is None else kubelet
        return Endpoint(Servicer(name, self._offers[name]), directory, kubelet)
