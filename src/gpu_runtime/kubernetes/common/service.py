"""The skeleton of a Kubernetes node service: its parts, its loop, its probes and its common metrics.

A service subclasses `Service`, and brings the outside world into line with the node in `reconcile`.

Threads

- The main thread runs `reconcile`, four times a second and whenever `wake` is set. Signal handlers only set
  flags. Whatever the other threads read of a service is replaced, and never changed in place.
- The node watcher and the health monitor have a thread each, because NVML can take minutes to answer. The first
  replaces `watcher.observation`, the second writes to `faults`, and both set `wake`.
- Each gRPC socket has a pool of threads for the kubelet's calls, and the status port a thread for each request.
- With access to the API server, `own_node` has a thread that watches the Node and sets `wake`, and one that
  patches it. `events` has one that sends what any thread records.
- A service may add its own to `threads`, as a DRA driver does for its ResourceSlices. If one of `threads` ends,
  so does the process.

Locks

- Within the process, the fault store, the monitor, `own_node`, a device plugin's `Servicer`, and the DRA driver's
  `PoolCache` and `Preparer` each have one, and no thread holds two. Only the `PoolCache`'s is held while NVML is
  asked, so Allocate and NodeUnprepareResources never wait for that.
- Between processes, `Ownership` locks each GPU that a service offers, and a DRA driver locks its own directory.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import structlog
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.kubernetes.common.events import EventRecorder
from gpu_runtime.kubernetes.common.in_use import InUse
from gpu_runtime.kubernetes.common.options import ServiceConfig
from gpu_runtime.kubernetes.common.ownership import Ownership
from gpu_runtime.node.health.faults import FaultStore
from gpu_runtime.node.health.monitor import Monitor, Targets
from gpu_runtime.node.health.policy import read_policy
from gpu_runtime.node.health_store import drain_of
from gpu_runtime.node.model import Gpu
from gpu_runtime.node.nvml.client import nvml_libraries
from gpu_runtime.service import process
from gpu_runtime.service.status import serve_status
from gpu_runtime.service.watcher import NodeState, NodeWatcher, Observation

if TYPE_CHECKING:
    from gpu_runtime.kubernetes.common.cluster import Cluster
    from gpu_runtime.kubernetes.common.own_node import OwnNode

_TICK_SECONDS = 0.25
_SUBSCRIBE_SECONDS = 4

Samples = Mapping[tuple[str, ...], int]
"""A metric's values, by the values of its labels."""


class Service(Collector):
    """A long-running process that follows this node's GPUs on behalf of Kubernetes."""

    name: str
    """Its command. With underscores, it is the prefix of its metrics."""
    stuck_after: float = 120
    """The seconds without progress after which /healthz fails."""

    def __init__(
        self,
        config: ServiceConfig,
        settings: Settings,
        own_dirs: Sequence[str] = (),
        cluster: Cluster | None = None,
    ) -> None:
        """Wires the parts together, and starts none.

        `own_dirs` are where release 0.1 of this service kept its faults, besides state-dir and the plugin directory.
        A service that cannot work without the API server gives its own `cluster`.
        """
        self.wake = threading.Event()
        policy = read_policy(os.environ, config.health_quiet_period, config.health_poll_interval)
        self.faults = FaultStore(policy, settings, self.wake.set, [*own_dirs, config.plugin_dir])
        self.watcher = NodeWatcher(config.watch_options, self.wake.set)
        self.monitor = Monitor(policy, self.faults, self.watcher.refresh)
        self.ownership = Ownership(self.name, config.plugin_dir, self.find_in_use)
        """It locks nothing until it is asked to, so a service that offers no GPUs can ignore it."""
        self.own_node = self._follow_own_node(config, cluster) if config.node_name else None
        """None if the service has no node name, or no credentials."""
        self.threads = [self.monitor.thread, *(self.own_node.threads if self.own_node else ())]
        self.events = EventRecorder(self.own_node.cluster if self.own_node else None, self.name)
        self.threads += self.events.threads
        self.notices = process.Notices()
        self._offered, self._drains = Targets(), self.faults.drains
        self._listen, self._hung_up = config.listen, False
        self._progress_at = time.monotonic()

    def _follow_own_node(self, config: ServiceConfig, cluster: Cluster | None) -> OwnNode | None:
        # Imported here, so that a plugin which does not use the API server does not carry its client.
        from gpu_runtime.kubernetes.common.cluster import Cluster
        from gpu_runtime.kubernetes.common.own_node import OwnNode

        try:
            return OwnNode(cluster or Cluster(config.kubeconfig, config.node_name), self.wake.set)
        except Refusal as refusal:
            message = f"{refusal} Until then, the Node's labels are neither read nor written."
            structlog.get_logger().warning("warning", message=message)
            return None

    @abstractmethod
    def reconcile(self, observation: Observation) -> None:
        """Does whatever is due, given the latest look at the node. It must be cheap when nothing has changed."""

    @abstractmethod
    def reload(self) -> None:
        """Answers SIGHUP, in the main thread. NVML is being asked again already."""

    @abstractmethod
    def close(self) -> None:
        """Stops serving. What running pods depend on must stay, so that a restart disturbs none."""

    @abstractmethod
    def why_unready(self) -> str:
        """Says why /readyz fails, or gives an empty string. Any thread may call it."""

    def find_in_use(self, gpus: list[Gpu]) -> InUse:
        """Finds those of `gpus` that pods still have from another service. One that offers GPUs overrides it."""
        return {}

    def run(self) -> None:
        """Serves until SIGTERM, SIGINT or SIGQUIT."""
        stop = process.stop_on_signals(self.wake)
        signal.signal(signal.SIGQUIT, signal.getsignal(signal.SIGTERM))
        signal.signal(signal.SIGHUP, self._note_hangup)
        if self._listen:
            port = serve_status(self._listen, self, ready=self.why_unready, alive=self.why_stuck)
            structlog.get_logger().info("listening", host=self._listen[0], port=port)
        self.watcher.start()
        for thread in self.threads:
            thread.start()
        process.announce_ready()
        try:
            while not stop.is_set():
                self.wake.clear()
                self._check_threads()
                if self._hung_up:
                    self._hung_up = False
                    self.watcher.refresh()
                    self.reload()
                self._follow_host_faults()
                self.reconcile(self.watcher.observation)
                self.note_progress()
                self.wake.wait(_TICK_SECONDS)
        finally:
            self.close()

    def _note_hangup(self, *_: object) -> None:
        self._hung_up = True

    def _check_threads(self) -> None:
        for thread in (self.watcher.thread, *self.threads):
            if not thread.is_alive():
                raise Refusal(
                    f"its {thread.name} thread has ended",
                    cure="Restart it, and report this as a bug.",
                    code="internal.thread-ended",
                )

    def note_progress(self) -> None:
        """Keeps /healthz content. A `reconcile` with many slow steps calls it after each."""
        self._progress_at = time.monotonic()

    def why_stuck(self) -> str:
        """Says why /healthz fails, or gives an empty string."""
        stuck = time.monotonic() - self._progress_at > self.stuck_after
        return f"{self.name} has stopped working. Restart it." if stuck else ""

    def watch_health(self, state: NodeState | None, gpus: tuple[Gpu, ...] = ()) -> None:
        """Has the monitor watch these GPUs, and waits a little for that: an earlier XID would be missed."""
        self._offered = Targets()
        if state:
            self._offered = Targets(
                tuple(nvml_libraries(state.node.driver)), gpus, state.settings.nvml_timeout
            )
        self._watch_undrained()

    def _watch_undrained(self) -> None:
        """Lets go of the drained GPUs, which cannot be reset while the monitor has them open."""
        self._drains = self.faults.drains
        gpus = tuple(gpu for gpu in self._offered.gpus if not drain_of(gpu, self._drains))
        self.monitor.watch(
            self._offered._replace(gpus=gpus), _SUBSCRIBE_SECONDS if self._offered.libraries else 0
        )

    def _follow_host_faults(self) -> None:
        self.faults.refresh()
        if self.faults.drains.keys() != self._drains.keys():
            if self._drains.keys() - self.faults.drains.keys():
                self.watcher.refresh()  # it may have been reset, or given other MIG devices
            self._watch_undrained()

    def collect(self) -> Iterator[Metric]:
        """Reads the metrics from the service's state, at each scrape. A subclass adds its own."""
        yield self.gauge("ready", "Whether /readyz succeeds.", not self.why_unready())
        yield self.gauge(
            "health_watched", "Whether the GPUs' health is being watched.", not self.monitor.problem
        )
        yield self.gauge(
            "gpus_withheld", "GPUs that another service or its pods have.", len(self.ownership.withheld)
        )

    def gauge(self, name: str, meaning: str, value: int | Samples, *labels: str) -> Metric:
        return _filled(GaugeMetricFamily(self._metric_name(name), meaning, labels=labels), value)

    def counter(self, name: str, meaning: str, value: int | Samples, *labels: str) -> Metric:
        return _filled(CounterMetricFamily(self._metric_name(name), meaning, labels=labels), value)

    def _metric_name(self, name: str) -> str:
        return f"{self.name.replace('-', '_')}_{name}"


def _filled(family: GaugeMetricFamily | CounterMetricFamily, value: int | Samples) -> Metric:
    samples: Samples = {(): value} if isinstance(value, int) else value
    for labels, number in samples.items():
        family.add_metric(labels, int(number))
    return family
