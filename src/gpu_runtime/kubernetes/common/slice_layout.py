"""Arranges a pool's devices, and the counters that they share, in ResourceSlices. Pure.

The limits are those of resource/v1/types.go in kubernetes/api 0.34 and 0.35.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu_runtime.kubernetes.common.cluster import Object

MOST_DEVICES = 128  # in one slice
_MOST_WITH_TAINTS_OR_COUNTERS = 64
_MOST_COUNTER_SETS = 8


class Offer(NamedTuple):
    """What a pool should hold."""

    devices: list[Object]
    counter_sets: Sequence[Object] = ()
    static_devices: Sequence[Object] = ()
    """What it should hold instead, if there are counters and the API server drops them."""


def arrange(devices: list[Object], counter_sets: Sequence[Object], *, together: bool) -> list[Object]:
    """Gives the content of each slice. With no device there is still one, which tells an empty pool from no pool.

    Kubernetes 1.34 needs a counter set `together` with its devices in one slice, and 1.35 forbids that.
    """
    by_set = defaultdict(list)
    for device in devices:
        by_set[device["consumesCounters"][0]["counterSet"] if "consumesCounters" in device else ""].append(
            device
        )
    plain = by_set.pop("", [])
    most = _MOST_WITH_TAINTS_OR_COUNTERS if any("taints" in device for device in plain) else MOST_DEVICES
    slices: list[Object] = [{"devices": part} for part in _split(plain, most)]
    used = [counters for counters in counter_sets if counters["name"] in by_set]
    if together:
        slices += [{"sharedCounters": [counters], "devices": by_set[counters["name"]]} for counters in used]
    else:
        slices += [{"sharedCounters": part} for part in _split(used, _MOST_COUNTER_SETS)]
        for consumers in by_set.values():
            slices += [{"devices": part} for part in _split(consumers, _MOST_WITH_TAINTS_OR_COUNTERS)]
    return slices or [{}]


def without_counters(device: Object) -> Object:
    return {key: value for key, value in device.items() if key != "consumesCounters"}


def _split(items: list[Object], most: int) -> list[list[Object]]:
    return [items[at : at + most] for at in range(0, len(items), most)]
