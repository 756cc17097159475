"""A job of the node service, and what it is told at each round."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from gpu_runtime.node.model import Node
from gpu_runtime.service.host_watcher import HostState


class Round(NamedTuple):
    """What the service knows now."""

    state: HostState
    node: Node | None
    """That of the state's sighting, with the host's faults and drains."""


class Job(Protocol):
    """Something that the service keeps true. The main thread calls each job in turn, so none may wait for long."""

    def reconcile(self, now: Round, warnings: list[str]) -> None:
        """Does whatever is due, and is cheap when nothing is. It adds each warning for as long as that holds."""

    def close(self) -> None:
        """Ends the job as the service stops. What containers depend on must stay."""
