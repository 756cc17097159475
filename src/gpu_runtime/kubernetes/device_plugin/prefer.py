"""Which of the free devices a container had best be given. Pure, and bounded in time."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import add

from gpu_runtime.kubernetes.device_plugin.resources import Devices
from gpu_runtime.node.nvml.topology import Links, score

# Enough for any request among 8 GPUs. Beyond it, sets are grown from the most promising devices.
_MOST_SETS_TRIED = 70
_SEEDS = 4


class Chooser:
    """Works on physical devices, by number."""

    def __init__(self, devices: Devices, links: Links, policy: str) -> None:
        physical = self.physical = list({each.uuid: each for each in devices.values()}.values())
        """Each once, however many replicas it has."""
        numbers = {each.uuid: number for number, each in enumerate(physical)}
        self._numbers = {id_: numbers[each.uuid] for id_, each in devices.items()}
        self._ranks = {id_: rank for rank, id_ in enumerate(devices)}
        self._replicas = Counter(self._numbers.values())
        self._packed = policy == "packed"
        self._scores = [
            [0 if one is other else score(links, one.gpu, other.gpu) for other in physical]
            for one in physical
        ]

    def choose(self, available: Iterable[str], required: Iterable[str], size: int) -> list[str]:
        """As many as can be had, whatever is asked: an error would get the pod rejected for good."""
        chosen = list(dict.fromkeys(required))
        offered = set(available).difference(chosen)
        free = sorted(offered & self._numbers.keys(), key=self._ranks.__getitem__)
        held = [self._numbers[id_] for id_ in chosen if id_ in self._numbers]
        count = max(0, size - len(chosen))
        if count >= len(free):
            return chosen + free + sorted(offered.difference(free))[: count - len(free)]
        if count == 0:
            return chosen
        if len(self._replicas) < len(self._numbers):
            return chosen + self._replicas_of(free, held, count)
        ids = {self._numbers[id_]: id_ for id_ in free}
        return chosen + [ids[number] for number in sorted(self._best_set(list(ids), held, count))]

    def _best_set(self, free: list[int], held: list[int], count: int) -> Sequence[int]:
        """The best connected. Among equals, the one that takes the fewest links from those left free."""
        scores = self._scores
        ties = {number: sum(map(scores[number].__getitem__, free)) for number in free}
        pull = self._pull(held)

        def merit(numbers: Sequence[int]) -> tuple[int, int]:
            total = cost = 0
            for position, number in enumerate(numbers):
                total += pull[number] + sum(map(scores[number].__getitem__, numbers[:position]))
                cost += ties[number]
            return total, -cost

        if count == 1 or math.comb(len(free), count) <= _MOST_SETS_TRIED:
            return max(itertools.combinations(free, count), key=merit)
        free = sorted(free, key=ties.__getitem__)
        seeds = sorted(free, key=lambda each: (-pull[each], -max(map(scores[each].__getitem__, free))))
        return max((self._grown(seed, free, pull, count) for seed in seeds[:_SEEDS]), key=merit)

    def _pull(self, held: list[int]) -> list[int]:
        """Each device's score with all of these."""
        pull = [0] * len(self._scores)
        for number in set(held):
            pull = list(map(add, pull, self._scores[number]))
        return pull

    def _grown(self, seed: int, free: list[int], pull: list[int], count: int) -> list[int]:
        numbers, rest = [seed], list(free)
        while len(numbers) < count:
            rest.remove(numbers[-1])
            pull = list(map(add, pull, self._scores[numbers[-1]]))
            numbers.append(max(rest, key=pull.__getitem__))
        return numbers

    def _replicas_of(self, free: list[str], held: list[int], count: int) -> list[str]:
        left: dict[int, list[str]] = {}
        for id_ in free:
            left.setdefault(self._numbers[id_], []).append(id_)
        mine, pull = Counter(held), self._pull(held)

        def rank(number: int) -> tuple[int, ...]:
            in_use = self._replicas[number] - len(left[number])
            # Two replicas of one GPU are no more than one, so a request is spread before the load is.
            return (-in_use, -pull[number]) if self._packed else (mine[number], in_use, -pull[number])

        chosen = []
        for _ in range(count):
            number = min(left, key=rank)
            chosen.append(left[number].pop(0))
            if not left[number]:
                del left[number]
            if not mine[number]:
                pull = list(map(add, pull, self._scores[number]))
            mine[number] += 1
        return chosen
