"""Chooses which of the free devices a container had best be given. Pure, and bounded in time."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import add

from gpu_runtime.kubernetes.device_plugin.resources import DevicesById
from gpu_runtime.node.nvml.topology import Links, score

# Enough for any request among 8 GPUs. Beyond it, sets are grown from the most promising devices.
_MOST_SETS_TRIED = 70
_SEEDS = 4


class Chooser:
    """Answers GetPreferredAllocation for one resource.

    Inside, an accelerator is its number in `accelerators`, and a pair's score says how well the two are connected.
    """

    def __init__(self, devices: DevicesById, links: Links, policy: str) -> None:
        self.accelerators = list({accelerator.uuid: accelerator for accelerator in devices.values()}.values())
        """Each once, however many replicas it has."""
        numbers = {accelerator.uuid: number for number, accelerator in enumerate(self.accelerators)}
        self._numbers = {device_id: numbers[accelerator.uuid] for device_id, accelerator in devices.items()}
        self._ranks = {device_id: rank for rank, device_id in enumerate(devices)}
        self._replicas = Counter(self._numbers.values())
        self._packed = policy == "packed"
        self._scores = [
            [0 if first is second else score(links, first.gpu, second.gpu) for second in self.accelerators]
            for first in self.accelerators
        ]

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
        return chosen + [ids[number] for number in sorted(self._best_set(list(ids), held, count))]

    def _best_set(self, free: list[int], held: list[int], count: int) -> Sequence[int]:
        """Chooses the best connected set. Among equals, it takes the fewest links from those left free."""
        scores = self._scores
        links_to_free = {number: sum(map(scores[number].__getitem__, free)) for number in free}
        affinity = self._affinity(held)

        def merit(numbers: Sequence[int]) -> tuple[int, int]:
            total = cost = 0
            for position, number in enumerate(numbers):
                total += affinity[number] + sum(map(scores[number].__getitem__, numbers[:position]))
                cost += links_to_free[number]
            return total, -cost

        if count == 1 or math.comb(len(free), count) <= _MOST_SETS_TRIED:
            return max(itertools.combinations(free, count), key=merit)
        free = sorted(free, key=links_to_free.__getitem__)
        seeds = sorted(free, key=lambda seed: (-affinity[seed], -max(map(scores[seed].__getitem__, free))))
        return max((self._grow_set(seed, free, affinity, count) for seed in seeds[:_SEEDS]), key=merit)

    def _affinity(self, held: list[int]) -> list[int]:
        """Gives each accelerator's total score with those that the container has already."""
        affinity = [0] * len(self._scores)
        for number in set(held):
            affinity = list(map(add, affinity, self._scores[number]))
        return affinity

    def _grow_set(self, seed: int, free: list[int], affinity: list[int], count: int) -> list[int]:
        """Grows a set from one accelerator, by adding whichever is best connected to it so far."""
        numbers, rest = [seed], list(free)
        while len(numbers) < count:
            rest.remove(numbers[-1])
            affinity = list(map(add, affinity, self._scores[numbers[-1]]))
            numbers.append(max(rest, key=affinity.__getitem__))
        return numbers

    def _choose_replicas(self, free: list[str], held: list[int], count: int) -> list[str]:
        """Chooses replicas one at a time, by the policy: from the least used accelerator, or from the most."""
        left: dict[int, list[str]] = {}
        for device_id in free:
            left.setdefault(self._numbers[device_id], []).append(device_id)
        mine, affinity = Counter(held), self._affinity(held)

        def rank(number: int) -> tuple[int, ...]:
            in_use = self._replicas[number] - len(left[number])
            # Two replicas of one GPU are no more than one, so a request is spread before the load is.
            return (-in_use, -affinity[number]) if self._packed else (mine[number], in_use, -affinity[number])

        chosen = []
        for _ in range(count):
            number = min(left, key=rank)
            chosen.append(left[number].pop(0))
            if not left[number]:
                del left[number]
            if not mine[number]:
                affinity = list(map(add, affinity, self._scores[number]))
            mine[number] += 1
        return chosen
