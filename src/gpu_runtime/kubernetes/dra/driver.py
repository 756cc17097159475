"""The driver's main loop: from the inventory and the faults to the slices and the claims' specs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.notices import Notices
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.kubernetes.common import specs, tenants
from gpu_runtime.kubernetes.common.ownership import DRA_DRIVER, Overlap, Ownership
from gpu_runtime.kubernetes.dra import names
from gpu_runtime.kubernetes.dra.catalog import Catalog, Stock
from gpu_runtime.kubernetes.dra.cluster import Cluster
from gpu_runtime.kubernetes.dra.config import Config
from gpu_runtime.kubernetes.dra.endpoint import Endpoint
from gpu_runtime.kubernetes.dra.prepare import Preparer
from gpu_runtime.kubernetes.dra.servicer import Servicer
from gpu_runtime.kubernetes.dra.slices import Publisher
from gpu_runtime.node.health.ledger import FaultStore
from gpu_runtime.node.health.memory import Memory
from gpu_runtime.node.health.monitor import Monitor, Subject
from gpu_runtime.node.health.policy import read_policy
from gpu_runtime.node.nvml.client import nvml_libraries
from gpu_runtime.service import process as service
from gpu_runtime.service.watcher import NodeWatcher, Observation

_TICK_SECONDS = 0.25
_SUBSCRIBE_SECONDS = 4
_STUCK_SECONDS = 300


class Driver:
    def __init__(self, config: Config, explain: Callable[[Exception], str]) -> None:
        """`explain` puts a claim's failure into words."""
        self.wake = threading.Event()
        settings = load_settings(find_config())
        config = config._replace(kubelet_root_dir=config.kubelet_root_dir or settings.kubelet_root_dir)
        self._config = config
        cluster = Cluster(config.kubeconfig, config.node_name)

        policy = read_policy(os.environ, config.health_quiet_period, config.health_poll_interval)
        # It reads the device plugin's faults, but keeps its own apart: each would overwrite the other's.
        places = [names.driver_dir(config.kubelet_root_dir), settings.state_dir, config.plugin_dir]
        self.ledger = FaultStore(policy, Memory(places, settings.host_root), self.wake.set)
        self._tracker = NodeWatcher(config.needs, self.wake.set)
        self.monitor = Monitor(policy, self.ledger, self._tracker.refresh)
        find_tenants = partial(tenants.of_device_plugin, config.kubelet_root_dir, config.plugin_dir)
        self.ownership = Ownership(DRA_DRIVER, config.plugin_dir, find_tenants)
        self._catalog = Catalog(config.selection, self.ownership)

        self.publisher = Publisher(cluster, config.reconcile_interval)
        self._preparer = Preparer(config, cluster, self._tracker, self._catalog, self.ledger)
        self.servicer = Servicer(self._preparer, config.node_name, explain)
        self.endpoint = Endpoint(config.kubelet_root_dir, self.servicer.handler(), self.publisher.check)

        self.stock: Stock | None = None
        self._problem = self._tracker.findings.problem
        self._spec_problem, self._claim_problems = "", list[str]()
        self._renew_at = 0.0
        self._notices = Notices()
        self._turned_at = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        """The slices, specs and records stay when it ends, so that a restart disturbs no pod."""
        self._preparer.recover()
        # The kubelet may not have made it yet. If it cannot be had, the first lock says why.
        with contextlib.suppress(OSError):
            os.makedirs(self._config.plugin_dir, 0o750, exist_ok=True)
        self._tracker.start()
        threads = [self.monitor.thread, *self.publisher.threads]
        for thread in threads:
            thread.start()
        service.announce_ready()
        try:
            while not stop.is_set():
                self.wake.clear()
                if not all(thread.is_alive() for thread in (self._tracker.thread, *threads)):
                    raise Refusal("a part of the driver has ended. Restart it, and report this as a bug.")
                # Before the first look, an empty pool would be a lie, and an overlap is not ruled out.
                if (findings := self._tracker.findings) != Observation():
                    self._turn(findings)
                self._turned_at = time.monotonic()
                self.wake.wait(_TICK_SECONDS)
        finally:
            self.endpoint.close()

    def reload(self) -> None:
        """Safe in a signal handler."""
        self._renew_at = 0
        threading.Thread(target=self._tracker.refresh, daemon=True).start()

    def why_unready(self) -> str:
        return "\n".join(filter(None, [self._problem, self.endpoint.problem, self.publisher.problem]))

    def why_stuck(self) -> str:
        stuck = time.monotonic() - self._turned_at > _STUCK_SECONDS
        return "the driver has stopped working. Restart it." if stuck else ""

    def _turn(self, findings: Observation) -> None:
        stock, problem = None, ""
        if time.monotonic() >= self._renew_at:
            self._catalog.expire()  # a plugin that takes no lock may have given out one of our GPUs
        try:
            if findings.inventory and not findings.driver_gone:
                stock = self._catalog.stock_of(findings.inventory)
        except Overlap as overlap:
            # Pods that hold claims cannot end unless we stay to unprepare them.
            if not self._preparer.store.read_all():
                raise
            problem = str(overlap)
        except (Refusal, OSError) as error:
            problem = reason(error)
        if stock is not self.stock or time.monotonic() >= self._renew_at:
            self._adopt(stock)
        if stock and not stock.devices:
            problem = self.ownership.problem or (
                f"none of this node's {len(stock.inventory.node.gpus)} GPUs can be offered. Check --include, "
                "--exclude and the MIG devices against `gpu-runtime-ctl list`."
            )
        problem = problem or self._spec_problem

        # Taints are alpha, so an unhealthy device is left out. So are all, if no claim could be prepared.
        devices = stock.devices.values() if stock and not problem else ()
        fit = [each for each in devices if not self.ledger.fault_of(each.grant.gpu, each.grant.mig)]
        # A pod that is scheduled before the kubelet knows of us fails to prepare, and waits long to try again.
        if self.endpoint.registrations:
            self.publisher.offer([each.entry for each in fit])
        # Also with no GPU: pods cannot end until their claims are unprepared.
        self.endpoint.tend()
        self._problem = problem or findings.problem
        self._notices.say([problem, *(stock.warnings if stock else ()), *self._claim_problems])

    def _adopt(self, stock: Stock | None) -> None:
        self.stock, self._renew_at = stock, time.monotonic() + self._config.reconcile_interval
        self._spec_problem, self._claim_problems = "", []
        if not stock:
            self.monitor.watch(Subject(), 0)
            return
        inventory = stock.inventory
        libraries = tuple(nvml_libraries(inventory.node.driver))
        self.monitor.watch(
            Subject(libraries, stock.gpus, inventory.settings.nvml_timeout), _SUBSCRIBE_SECONDS
        )
        try:
            specs.host_spec(inventory, names.CDI_KIND, {}, self._config.hook_path)
        except (Refusal, OSError) as error:
            self._spec_problem, self._renew_at = reason(error), min(self._renew_at, time.monotonic() + 1)
        else:
            self._claim_problems = self._preparer.keep_specs(stock)
