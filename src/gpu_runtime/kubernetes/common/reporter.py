"""Puts a service's faults where people look: Events on the Node and on the pods, and a condition of the Node."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.events import EventRecorder, PodRef
from gpu_runtime.kubernetes.common.offered import Outage
from gpu_runtime.node.health.faults import Fault, FaultStore
from gpu_runtime.node.model import Accelerator
from gpu_runtime.service.process import Notices

if TYPE_CHECKING:
    from gpu_runtime.kubernetes.common.node_condition import NodeCondition

_PERIOD_SECONDS = 1
_HOLDERS_SECONDS = 5


class Trouble(NamedTuple):
    """One fault of a GPU, or of one MIG device, with the offered accelerators that it takes out of service."""

    subject: Accelerator
    fault: Fault
    uuids: frozenset[str]
    """In lower case."""

    @property
    def key(self) -> str:
        """Its UUID, or the bus id of a GPU that has failed without telling one."""
        return self.subject.uuid or self.subject.gpu.bus_id

    @property
    def name(self) -> str:
        return f"{self.subject.label} ({self.key})"

    @property
    def text(self) -> str:
        if self.fault.is_drain:
            return f"{self.name} is drained."
        return f"{self.name} is unhealthy: {self.fault.reason.rstrip('.')}."


class Status(NamedTuple):
    """All that there is to report of a service at one moment."""

    outage: Outage | None = None
    troubles: tuple[Trouble, ...] = ()
    bus_ids: frozenset[str] = frozenset()
    """Those of the service's GPUs. With none, and no outage, the node has not been looked at yet."""


def status_of(accelerators: Iterable[Accelerator], faults: FaultStore, outage: Outage | None) -> Status:
    """Sums up the accelerators' faults. The MIG devices of a failed GPU make one trouble."""
    troubles: dict[str, Trouble] = {}
    bus_ids = set()
    for accelerator in accelerators:
        bus_ids.add(accelerator.gpu.bus_id)
        if fault := faults.fault_of(*accelerator):
            is_the_gpus = faults.fault_of(accelerator.gpu._replace(mig_devices=()))
            subject = Accelerator(accelerator.gpu) if is_the_gpus else accelerator
            new = Trouble(subject, fault, frozenset([accelerator.uuid.lower()]))
            troubles[new.key] = new._replace(uuids=new.uuids | troubles.get(new.key, new).uuids)
    return Status(outage, tuple(troubles.values()), frozenset(bus_ids))


def condition_of(status: Status) -> tuple[bool, str, str]:
    """Says whether the node has a problem, with the reason and the message. A drain is somebody's wish, so none."""
    if status.outage:
        return True, status.outage.reason, status.outage.message
    if faults := [trouble.text for trouble in status.troubles if not trouble.fault.is_drain]:
        return True, "GPUUnhealthy", " ".join(faults)
    return False, "GPUsHealthy", "No GPU has a fault, and GPU pods can start."


class Reporter:
    """Reports each change of the status once, from a thread of its own, since the kubelet and the API can be slow."""

    def __init__(
        self,
        events: EventRecorder,
        condition: NodeCondition | None,
        find_holders: Callable[[], dict[PodRef, set[str]]],
    ) -> None:
        self.affected: dict[tuple[PodRef, str], Trouble] = {}
        """By each pod that holds an unhealthy device, and that device's UUID."""
        self.thread = threading.Thread(target=self._run, name="reports", daemon=True)
        self._events, self._condition, self._find_holders = events, condition, find_holders
        self._status = Status()
        self._outage: Outage | None = None
        self._troubles: dict[str, Trouble] = {}
        self._holders_due_at = 0.0
        self._wake, self._closing = threading.Event(), False
        self._notices = Notices()

    def update(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            self._wake.set()

    def close(self) -> None:
        """Has the thread remove the condition, and end."""
        self._closing = True
        self._wake.set()

    def _run(self) -> None:
        while not self._closing:
            self._wake.clear()
            status = self._status
            if status.outage or status.bus_ids:
                self._report_outage(status.outage)
                self._report_troubles(status)
                self._tell_pods()
                if self._condition:
                    self._condition.keep(*condition_of(status))
            self._wake.wait(_PERIOD_SECONDS)
        if self._condition:
            self._condition.remove()

    def _report_outage(self, outage: Outage | None) -> None:
        before, self._outage = self._outage, outage
        if outage and outage != before:
            self._events.record(outage.reason, f"No GPU is offered: {outage.message}")
        elif before and not outage:
            self._events.record("GPUsRestored", "The node's healthy GPUs are offered again.", warning=False)

    def _report_troubles(self, status: Status) -> None:
        """Records what has begun or ended. A GPU that is not listed for now has not recovered."""
        before = self._troubles
        self._troubles = {
            uuid: trouble
            for uuid, trouble in before.items()
            if trouble.subject.gpu.bus_id not in status.bus_ids
        }
        self._troubles |= {trouble.key: trouble for trouble in status.troubles}
        troubled = {uuid for trouble in status.troubles for uuid in trouble.uuids}
        for uuid, trouble in self._troubles.items():
            if uuid not in before or before[uuid].text != trouble.text:
                self._holders_due_at = 0
                if trouble.fault.is_drain:
                    self._events.record("GPUDrained", trouble.text, warning=False)
                else:
                    self._events.record("GPUUnhealthy", f"{trouble.text} {_outlook(trouble.fault)}")
        for uuid in before.keys() - self._troubles.keys():
            self._holders_due_at = 0
            if troubled.isdisjoint(before[uuid].uuids):
                self._events.record("GPURecovered", f"{before[uuid].name} is back in service.", warning=False)

    def _tell_pods(self) -> None:
        """Tells each pod once of a fault in its devices, and of its end. While a fault lasts, it asks again."""
        faults = [trouble for trouble in self._troubles.values() if not trouble.fault.is_drain]
        if not (faults or self.affected) or time.monotonic() < self._holders_due_at:
            return
        self._holders_due_at = time.monotonic() + _HOLDERS_SECONDS
        try:
            holders = self._find_holders()
        except (Refusal, OSError) as error:
            self._notices.say([f"pods are not told of their GPUs' faults, since {reason(error)}"])
            return
        before, self.affected = (
            self.affected,
            {
                (pod, trouble.key): trouble
                for pod, uuids in holders.items()
                for trouble in faults
                if uuids & trouble.uuids
            },
        )
        for (pod, uuid), trouble in self.affected.items():
            if (pod, uuid) not in before or before[pod, uuid].text != trouble.text:
                advice = "Delete the pod, to be given another."
                self._events.record("GPUUnhealthy", f"This pod's {trouble.text} {advice}", pod)
        for (pod, uuid), trouble in before.items():
            if pod in holders and uuid not in self._troubles:
                self._events.record(
                    "GPURecovered", f"This pod's {trouble.name} has recovered.", pod, warning=False
                )


def _outlook(fault: Fault) -> str:
    if fault.is_fatal:
        return "Reboot the node, or reset the GPU and run `gpu-runtime-ctl undrain`."
    return "It is offered again once it answers, and has been quiet for a while."
