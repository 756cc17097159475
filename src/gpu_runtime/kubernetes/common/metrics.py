"""The metrics of devices, which the device plugin and the DRA driver have alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric

if TYPE_CHECKING:
    from gpu_runtime.kubernetes.common.service import Service
    from gpu_runtime.service.metrics import Samples


def device_metrics(service: Service) -> Iterator[Metric]:
    """Describes what the service lists, its faults, and the pods that they affect."""
    devices = Counter[tuple[str, ...]]()
    healthy, faults = dict[tuple[str, ...], int](), dict[tuple[str, ...], int]()
    for accelerator, resource, device, replicas in service.listed():
        fault = service.fault_of(accelerator)
        devices[resource, "healthy"] += 0 if fault else replicas
        devices[resource, "unhealthy"] += replicas if fault else 0
        healthy[resource, device, accelerator.uuid, accelerator.name] = not fault
        if fault:
            faults[accelerator.uuid, fault.reason, str(fault.is_fatal).lower()] = 1
    xids: Samples = {(uuid, str(xid)): count for (uuid, xid), count in service.faults.xid_counts.items()}
    pods: Samples = {(pod.namespace, pod.name, uuid): 1 for pod, uuid in service.reporter.affected}
    outage: Samples = {(outage.code,): 1 for outage in [service.outage] if outage}

    gauge, counter = service.gauge, service.counter
    yield gauge("devices", "Devices on offer, counting each replica.", devices, "resource", "health")
    yield gauge(
        "device_healthy",
        "Whether a GPU or MIG device is fit.",
        healthy,
        "resource",
        "device",
        "uuid",
        "index",
    )
    yield gauge("device_fault", "Why a device is unhealthy.", faults, "uuid", "reason", "fatal")
    yield gauge("pod_device_fault", "A pod that holds an unhealthy device.", pods, "namespace", "pod", "uuid")
    yield gauge("node_problem", "Why no GPU at all is offered.", outage, "code")
    yield counter("xids", "XIDs heard of, harmless ones too.", xids, "uuid", "xid")
    yield counter(
        "requests_cut",
        "Containers that asked for more than their allocation. Under the policy warn they got it.",
        service.audit.counts,
        "namespace",
        "policy",
    )


def kubelet_metrics(service: Service, allocations: Samples, registrations: Samples) -> Iterator[Metric]:
    """Describes a service's dealings with the kubelet: by resource and result, and by resource."""
    meaning = "Containers or claims that the kubelet asked devices for."
    yield service.counter("allocations", meaning, allocations, "resource", "result")
    yield service.counter("registrations", "Registrations with the kubelet.", registrations, "resource")
