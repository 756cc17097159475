"""A service's view of its orders: which devices cannot be shared now, and the Events that say so."""

from __future__ import annotations

from collections.abc import Mapping

from gpu_runtime.kubernetes.common.events import EventRecorder
from gpu_runtime.kubernetes.common.mps.orders import STARTING, MpsRoot, Order
from gpu_runtime.node.health.faults import Fault


class OrderWatch:
    """The main thread calls `follow`, and any thread may read `faults`."""

    def __init__(self, events: EventRecorder) -> None:
        self.faults: dict[str, Fault] = {}
        """By UUID, for the devices whose MPS daemon is not ready."""
        self._events = events
        self._reported: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        return list(self._reported.values())

    def follow(self, root: MpsRoot, orders: Mapping[str, Order]) -> None:
        for_mps = {name: order for name, order in orders.items() if not order.time_slice}
        problems = root.problems(for_mps)
        self.faults = {
            uuid: Fault(f"MPS is down: {problem}")
            for name, problem in problems.items()
            for uuid in orders[name].uuids
        }
        before, self._reported = self._reported, {}
        for name, order in for_mps.items():
            devices, problem = ", ".join(order.uuids), problems.get(name)
            if problem and problem != STARTING:
                self._reported[name] = f"MPS is down on {devices}: {problem.rstrip('.')}."
                if self._reported[name] != before.get(name):
                    self._events.record("MPSDown", self._reported[name])
            elif problem and name in before:
                self._reported[name] = before[name]
            elif name in before:
                self._events.record("MPSRecovered", f"MPS works again on {devices}.", warning=False)
