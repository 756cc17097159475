"""The metrics of `serve --listen`: the GPUs' health, who holds them, how busy they are, and how starts have fared.

Health and the counts of starts are what the service knows anyway. Usage and holders cost a question to NVML and a
pass over /proc, so they are sampled only when Prometheus asks. This is not in `service` because it builds on `ps`.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

import structlog
from prometheus_client.core import Metric

from gpu_runtime.diagnostics.ps.holders import find_holdings
from gpu_runtime.diagnostics.ps.report import Holding, Pod, Report
from gpu_runtime.node.model import Accelerator, Gpu, Node, accelerators_of
from gpu_runtime.node.nvml.usage import Usage
from gpu_runtime.service.metrics import Samples, ServiceMetrics
from gpu_runtime.service.sampler import Sampler
from gpu_runtime.service.serve import NodeService
from gpu_runtime.service.start_counter import StartCounter
from gpu_runtime.service.status import serve_status
from gpu_runtime.service.usage_sampler import LIFETIME_SECONDS, PAUSE_SECONDS, UsageSampler

# Prometheus gives a scrape 10 s by default.
_PATIENCE_SECONDS = 3
_DEVICE = ("uuid", "index")
_HOLDER = ("engine", "container_id", "container_name", "pid", "pod_namespace", "pod_name")
_NO_POD = Pod("", "", "", "")


def listen(service: NodeService, usage: UsageSampler, address: tuple[str, int]) -> None:
    """Serves the metrics and probes of a service that is about to run."""
    starts = StartCounter()
    service.jobs.append(starts)
    metrics = HostMetrics(service, usage, starts)
    port = serve_status(address, metrics, ready=service.why_unready, alive=service.why_stuck)
    structlog.get_logger().info("listening", host=address[0], port=port)


class HostMetrics(ServiceMetrics):
    """Each scrape runs in a thread of its own, and only reads the service."""

    name = "gpu-runtime"

    def __init__(self, service: NodeService, usage: UsageSampler, starts: StartCounter) -> None:
        self._service, self._usage, self._starts = service, usage, starts
        self._holders = Sampler(self._sample_holders, pause=PAUSE_SECONDS, lifetime=LIFETIME_SECONDS)

    def collect(self) -> Iterator[Metric]:
        usage, holders = self._take_samples()
        now, health = self._service.latest, self._service.health
        node = now.node if now else None
        devices = accelerators_of(node.gpus) if node else []
        sources: Samples = {
            ("faults",): bool(health and health.is_watching),
            ("starts",): self._starts.is_following,
            ("holders",): bool(holders and holders.complete),
            ("usage",): usage is not None and not self._usage.unanswered,
        }
        yield self.gauge("ready", "Whether /readyz succeeds.", not self._service.why_unready())
        yield self.gauge("source_up", "Whether a group of metrics is complete.", sources, "source")
        yield from self._inventory_metrics(node, devices)
        yield from self._health_metrics(devices)
        yield from self._usage_metrics(devices, usage or {})
        yield from self._holder_metrics(devices, holders)
        yield from self._start_metrics()

    def _take_samples(self) -> tuple[dict[str, Usage] | None, Report | None]:
        if not (self._service.latest and self._service.latest.node):
            return None, None
        self._usage.begin()
        self._holders.begin()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        return self._usage.result(deadline), self._holders.result(deadline)

    def _sample_holders(self) -> Report | None:
        now = self._service.latest
        return find_holdings(now.state.settings, now.node.gpus) if now and now.node else None

    def _inventory_metrics(self, node: Node | None, devices: list[Accelerator]) -> Iterator[Metric]:
        versions: Samples = {(node.driver.version, node.cuda_version): 1} if node else {}
        yield self.gauge("driver_info", "The loaded driver.", versions, "driver_version", "cuda_version")
        about = {
            (*_labels(one), one.gpu.name, one.gpu.bus_id, one.mig.profile if one.mig else ""): 1
            for one in devices
        }
        yield self.gauge("device_info", "A GPU or MIG device.", about, *_DEVICE, "model", "bus_id", "profile")
        sizes = {_labels(one): size for one in devices if (size := (one.mig or one.gpu).memory)}
        yield self.gauge("device_memory_total_bytes", "A device's memory.", sizes, *_DEVICE)

    def _health_metrics(self, devices: list[Accelerator]) -> Iterator[Metric]:
        healthy = {_labels(one): not (one.gpu.fault or (one.mig and one.mig.fault)) for one in devices}
        yield self.gauge("device_healthy", "Whether a device and its GPU have no fault.", healthy, *_DEVICE)
        drained = {_labels(one): bool(one.gpu.drain) for one in devices}
        yield self.gauge("device_drained", "Whether a device's GPU is drained.", drained, *_DEVICE)
        health = self._service.health
        known, xids = (health.faults, health.xid_counts) if health else ({}, Counter())
        faults = {
            (*_labels(one), fault.reason, str(fault.xid or "")): 1
            for one in devices
            if (one.mig or one.gpu).fault and (fault := known.get(one.uuid) or known.get(one.gpu.bus_id))
        }
        yield self.gauge("device_fault", "Why a device has failed.", faults, *_DEVICE, "reason", "xid")
        by_slot = {_slot(one.gpu): _labels(one) for one in devices if not one.mig}
        counts = {(*by_slot.get(slot, (f"{slot}.0", "")), str(xid)): n for (slot, xid), n in xids.items()}
        yield self.counter("xids", "XIDs in the kernel's log, harmless ones too.", counts, *_DEVICE, "xid")

    def _usage_metrics(self, devices: list[Accelerator], usage: dict[str, Usage]) -> Iterator[Metric]:
        known = {_labels(one): usage[one.uuid] for one in devices if one.uuid in usage}
        used = {key: own.memory_used for key, own in known.items() if own.memory_used is not None}
        yield self.gauge("device_memory_used_bytes", "Memory that is allocated.", used, *_DEVICE)
        busy = {key: own.utilization / 100 for key, own in known.items() if own.utilization is not None}
        yield self.gauge(
            "device_utilization_ratio", "The share of time in which a kernel ran.", busy, *_DEVICE
        )
        counts = {key: len(own.processes) for key, own in known.items() if own.processes is not None}
        yield self.gauge("device_processes", "Processes that use a device.", counts, *_DEVICE)
        licensed: Samples = {
            key: own.is_licensed for key, own in known.items() if own.is_licensed is not None
        }
        yield self.gauge("device_licensed", "Whether a vGPU has its licence.", licensed, *_DEVICE)

    def _holder_metrics(self, devices: list[Accelerator], report: Report | None) -> Iterator[Metric]:
        now = self._service.latest
        hide_names = now is None or now.state.settings.hide_names
        holders = {
            (*_labels(holding.device.accelerator), *_holder_labels(holding, hide_names)): 1
            for holding in (report.holdings if report else ())
            if holding.device.accelerator and not holding.monitor
        }
        held = Counter(labels[: len(_DEVICE)] for labels in holders)
        counts = {_labels(one): held[_labels(one)] for one in devices} if report else {}
        yield self.gauge("device_holders", "Containers that can open a device.", counts, *_DEVICE)
        yield self.gauge("holder_info", "A container that can open a device.", holders, *_DEVICE, *_HOLDER)

    def _start_metrics(self) -> Iterator[Metric]:
        grants: Samples = {(way,): count for way, count in self._starts.grants.items()}
        yield self.counter("grants", "Containers that were granted their request.", grants, "via")
        refusals: Samples = {(code,): count for code, count in self._starts.refusals.items()}
        yield self.counter("refusals", "Containers that were refused.", refusals, "code")


def _labels(device: Accelerator) -> tuple[str, ...]:
    return device.uuid or device.gpu.bus_id, device.name


def _slot(gpu: Gpu) -> str:
    return gpu.bus_id.rpartition(".")[0]


def _holder_labels(holding: Holding, hide_names: bool) -> tuple[str, ...]:
    """Gives a holder's labels. Any user can fetch the page, so names that are hidden are hidden from all."""
    container = holding.container.without_names() if hide_names else holding.container
    pod = container.pod or _NO_POD
    return container.engine, container.id, container.name, str(container.pid), pod.namespace, pod.name
