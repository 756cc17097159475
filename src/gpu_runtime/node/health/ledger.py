"""The faults in force, for each physical GPU and MIG device. A replica has no health of its own."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import structlog

from gpu_runtime.node.health.memory import Memory
from gpu_runtime.node.health.policy import FATAL_XIDS, Policy
from gpu_runtime.node.model import Gpu, MigDevice


class Fault(NamedTuple):
    reason: str
    xid: int | None = None
    last_seen: float = 0

    @property
    def is_fatal(self) -> bool:
        return self.xid in FATAL_XIDS


def _of_xid(xid: int) -> Fault:
    meaning = f" ({FATAL_XIDS[xid]})" if xid in FATAL_XIDS else ""
    return Fault(f"XID {xid}{meaning}", xid, time.monotonic())


class FaultStore:
    """Any thread may use it. Its tables are replaced and never changed, so readers need no lock."""

    def __init__(self, policy: Policy, memory: Memory, on_change: Callable[[], None]) -> None:
        self._policy, self._memory, self._on_change = policy, memory, on_change
        self._lock = threading.Lock()
        self.faults: dict[str, Fault] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self._replace({uuid: _of_xid(xid) for uuid, xid in memory.recall().items() if policy.counts(xid)})

    def fault_of(self, gpu: Gpu, mig: MigDevice | None = None) -> Fault | None:
        """A GPU's fault is each of its MIG devices' too. The whole GPU is unfit if any part is."""
        faults = self.faults
        for uuid in (gpu.uuid, *(each.uuid for each in ([mig] if mig else gpu.mig_devices))):
            if uuid in faults:
                return faults[uuid]
        return Fault(gpu.fault) if gpu.fault else None

    def saw_xid(self, gpu: Gpu, xid: int, gpu_instance: int | None, compute_instance: int | None) -> None:
        with self._lock:
            self.xid_counts = self.xid_counts + Counter([(gpu.uuid, xid)])
        if self._policy.counts(xid):
            struck = [
                mig.uuid
                for mig in gpu.mig_devices
                if mig.gpu_instance == gpu_instance and compute_instance in (None, mig.compute_instance)
            ]
            self._add(struck or [gpu.uuid], _of_xid(xid))

    def failed(self, gpu: Gpu, why: str) -> None:
        self._add([gpu.uuid], Fault(why, None, time.monotonic()))

    def answered(self, gpu: Gpu) -> None:
        """A probe has succeeded, which ends the transient faults that have been quiet for long enough."""
        own = {gpu.uuid, *(mig.uuid for mig in gpu.mig_devices)}
        since = time.monotonic() - self._policy.quiet_period
        self._drop(lambda uuid, fault: uuid in own and not fault.is_fatal and fault.last_seen <= since)

    def forget_failed_probes(self) -> None:
        self._drop(lambda _, fault: fault.xid is None)

    def _add(self, uuids: list[str], fault: Fault) -> None:
        with self._lock:
            new = {uuid: fault for uuid in uuids if not self.faults.get(uuid, Fault("")).is_fatal}
            faults = self.faults | new
            if new and fault.is_fatal:
                self._memory.keep({uuid: each.xid or 0 for uuid, each in faults.items() if each.is_fatal})
            self._replace(faults)

    def _drop(self, is_over: Callable[[str, Fault], bool]) -> None:
        with self._lock:
            self._replace({uuid: fault for uuid, fault in self.faults.items() if not is_over(uuid, fault)})

    def _replace(self, faults: dict[str, Fault]) -> None:
        before, self.faults = self.faults, faults
        ended = before.keys() - faults.keys()
        begun = [uuid for uuid in faults if uuid not in before or before[uuid].reason != faults[uuid].reason]
        log = structlog.get_logger()
        for uuid in ended:
            log.info("recovered", device=uuid)
        for uuid in begun:
            log.error("unhealthy", device=uuid, reason=faults[uuid].reason, fatal=faults[uuid].is_fatal)
        if ended or begun:
            self._on_change()
