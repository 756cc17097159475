"""Chooses which of the free devices a container had best be given. Pure, and bounded in time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import add

from gpu_runtime.kubernetes.device_plugin.resources import DevicesById
from gpu_runtime.node.model import Links
from gpu_runtime.plan.connected import Connections


class Chooser:
    """Answers GetPreferredAllocation for one resource.

    Inside, an accelerator is its number in `accelerators`.
    """

    def __init__(self, devices: DevicesById, links: Links, policy: str, *, one_gpu: bool = False) -> None:
        """With `one_gpu`, as for MPS, a container's replicas are on one GPU if any has enough."""
        self._one_gpu = one_gpu
        self.accelerators = list({accelerator.uuid: accelerator for accelerator in devices.values()}.values())
        """Each once, however many replicas it has."""
        numbers = {accelerator.uuid: number for number, accelerator in enumerate(self.accelerators)}
        self._numbers = {device_id: numbers[accelerator.uuid] for device_id, accelerator in devices.items()}
        self._ranks = {device_id: rank for rank, device_id in enumerate(devices)}
        self._replicas = Counter(self._numbers.values())
        self._packed = policy == "packed"
        self._connections = Connections(self.accelerators, links)

    def choose(self, available: Iterable[str], required: Iterable[str], size: int) -> list[str]:
        """Gives `size` ids, or as many as can be had. It never refuses, which would get the pod rejected for good."""
        chosen = list(dict.fromkeys(required))
        offered = set(available).difference(chosen)
        free = sorted(offered & self._numbers.keys(), key=self._ranks.__getitem__)
        held = [self._numbers[device_id] for device_id in chosen if device_id in self._numbers]
        count = max(0, size - len(chosen))
        if count >= len(free):
            return chosen + free + sorted(offered.difference(free))[: count - len(free)]
        if count == 0:
            return chosen
        if len(self._replicas) < len(self._numbers):
            return chosen + self._choose_replicas(free, held, count)
        ids = {self._numbers[device_id]: device_id for device_id in free}
        return chosen + [ids[number] for number in sorted(self._connections.best_set(list(ids), held, count))]

    def _choose_replicas(self, free: list[str], held: list[int], count: int) -> list[str]:
        """Chooses replicas one at a time, by the policy: from the least used accelerator, or from the most."""
        left: dict[int, list[str]] = {}
        for device_id in free:
            left.setdefault(self._numbers[device_id], []).append(device_id)
        if self._one_gpu:
            left = {number: ids for number, ids in left.items() if len(ids) >= count} or left
        mine, affinity = Counter(held), self._connections.affinity(held)

        def rank(number: int) -> tuple[int, ...]:
            in_use = self._replicas[number] - len(left[number])
            if self._one_gpu and mine[number]:
                return (-len(self._ranks) - 1,)
            # Two replicas of one GPU are no more than one, so a request is spread before the load is.
            return (-in_use, -affinity[number]) if self._packed else (mine[number], in_use, -affinity[number])

        chosen = []
        for _ in range(count):
            number = min(left, key=rank)
            chosen.append(left[number].pop(0))
            if not left[number]:
                del left[number]
            if not mine[number]:
                affinity = list(map(add, affinity, self._connections.scores[number]))
            mine[number] += 1
        return chosen
