"""Has the supervisor share a claim's devices as its configuration says."""

from __future__ import annotations

import time
from collections.abc import Mapping

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.claims import PreparedClaim
from gpu_runtime.kubernetes.common.mps.orders import ABSENT, PIPE_VARIABLE, STARTING, MpsRoot, Order
from gpu_runtime.kubernetes.common.names import DEVICE_PLUGIN, DRA_DRIVER
from gpu_runtime.kubernetes.dra.claim_config import orders_of
from gpu_runtime.plan.edits import Edits, MountEdit
from gpu_runtime.plan.model import Variable

_PIPE = "/tmp/nvidia-mps"
_BIND = ("bind", "rw", "nosuid", "nodev")
_POLL_SECONDS, _UNDO_SECONDS = 0.05, 15


class ClaimSharing:
    """Every step may be repeated, and may follow a crash. Only the two that say so wait."""

    def __init__(self, root: MpsRoot) -> None:
        self.root = root

    def apply(self, record: PreparedClaim) -> dict[str, Edits]:
        """Places a claim's orders, and gives the edits for each device. The record must be stored already."""
        orders, edits = orders_of(record), dict[str, Edits]()
        # The claim's GPUs have no pod of the plugin's, so an order of the plugin's is a leftover.
        for name in self.root.orders_of(DEVICE_PLUGIN).keys() & _in_own_use(record):
            self.root.withdraw(name)
        for name, order in orders.items():
            self.root.place(name, order)
            if not order.time_slice:
                edits |= {
                    device: self._edits(name) for device, uuid in record.uuids.items() if uuid in order.uuids
                }
        return edits

    def wait_until_applied(self, record: PreparedClaim, deadline: float) -> None:
        """Waits for the claim's orders, and for the end of any earlier one on its devices."""
        orders = orders_of(record)
        while True:
            problems = list(self.root.problems(orders).values())
            if not problems and not self._is_ending(_in_own_use(record)):
                return
            problem = next((problem for problem in problems if problem != STARTING), STARTING)
            if problem != STARTING or time.monotonic() > deadline:
                raise _not_applied(problem)
            time.sleep(_POLL_SECONDS)

    def undo(self, claim_uid: str) -> None:
        """Withdraws a claim's orders, which it finds without the record."""
        for name in self.root.read_orders():
            if name.rpartition(".")[0] == claim_uid:
                self.root.withdraw(name)

    def wait_until_undone(self, claim_uid: str) -> None:
        """Waits a while for a claim's daemons to end, since a MIG instance cannot be destroyed before that."""
        deadline = time.monotonic() + _UNDO_SECONDS
        while time.monotonic() < deadline and any(
            name.rpartition(".")[0] == claim_uid for name in self.root.read_states() or ()
        ):
            time.sleep(_POLL_SECONDS)

    def current_orders(self) -> Mapping[str, Order]:
        return self.root.orders_of(DRA_DRIVER)

    def _is_ending(self, uuids: set[str]) -> bool:
        """Whether any of these devices is still set up for an order that has been withdrawn."""
        states = self.root.read_states() or {}
        ending = states.keys() - self.root.read_orders().keys()
        return any(uuids.intersection(states[name].order.uuids) for name in ending)

    def _edits(self, name: str) -> Edits:
        """Gives the paths that NVIDIA's driver does."""
        return Edits(
            mounts=(
                MountEdit(self.root.pipe_on_host(name), _PIPE, "bind", _BIND),
                MountEdit(self.root.shm_on_host(name), "/dev/shm", "bind", _BIND),
            ),
            env=(Variable(PIPE_VARIABLE, _PIPE, "the claim asks for MPS"),),
        )


def _in_own_use(record: PreparedClaim) -> set[str]:
    return {record.uuids[result.device] for result in record.results if not result.admin}


def _not_applied(problem: str) -> Refusal:
    cure = "Run it there: in the chart, set `mps: true` for the node's pool." if problem == ABSENT else ""
    return Refusal(
        f"the claim's sharing cannot be set up: {problem.rstrip('.')}",
        cure=cure or "The kubelet tries again.",
        code="kubernetes.sharing-not-applied",
    )
