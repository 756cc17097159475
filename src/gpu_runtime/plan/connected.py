"""Chooses the best connected set of accelerators, for `any` and for the device plugin. Pure, and bounded in time."""

from __future__ import annotations

import itertools
import math
from operator import add

from gpu_runtime.node.links import score
from gpu_runtime.node.model import Accelerator, Links

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# Enough for any request among 8 GPUs. Beyond it, sets are grown from the most promising devices.
_MOST_SETS_TRIED = 70
_SEEDS = 4


class Connections:
    """How well each pair of some accelerators is connected. An accelerator is its number in their list."""

    def __init__(self, accelerators: Sequence[Accelerator], links: Links) -> None:
        self.scores = [
            [0 if first is second else score(links, first.gpu, second.gpu) for second in accelerators]
            for first in accelerators
        ]

    def best_set(self, free: list[int], held: list[int], count: int) -> Sequence[int]:
        """Chooses the best connected set. Among equals, it takes the fewest links from those left free."""
        scores = self.scores
        links_to_free = {number: sum(map(scores[number].__getitem__, free)) for number in free}
        affinity = self.affinity(held)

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

    def affinity(self, held: list[int]) -> list[int]:
        """Gives each accelerator's total score with those that the container has already."""
        affinity = [0] * len(self.scores)
        for number in set(held):
            affinity = list(map(add, affinity, self.scores[number]))
        return affinity

    def _grow_set(self, seed: int, free: list[int], affinity: list[int], count: int) -> list[int]:
        """Grows a set from one accelerator, by adding whichever is best connected to it so far."""
        numbers, rest = [seed], list(free)
        while len(numbers) < count:
            rest.remove(numbers[-1])
            affinity = list(map(add, affinity, self.scores[numbers[-1]]))
            numbers.append(max(rest, key=affinity.__getitem__))
        return numbers
