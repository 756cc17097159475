"""From the device numbers that a container can use, to GPUs and MIG devices."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

from gpu_runtime.diagnostics.ps.model import Slot
from gpu_runtime.node import procfs

_USUAL_GPU_MAJOR = 195
_GPU_MINORS = range(254)  # the last two are nvidia-modeset and nvidiactl
_COMPUTE_INSTANCE = re.compile(r"(gpu(\d{1,3})/gi(\d{1,9}))/ci(\d{1,9})/access", re.ASCII)


class Numbering:
    """The driver's device numbers. They cover every MIG instance that could exist, and need no NVML."""

    def __init__(self, host_root: str) -> None:
        majors, minors = procfs.majors(host_root), procfs.mig_minors(host_root)
        self.gpu_major = majors.get("nvidia") or majors.get("nvidia-frontend") or _USUAL_GPU_MAJOR
        self.caps_major = majors.get("nvidia-caps")
        self._managing = [minors[name] for name in ("config", "monitor") if name in minors]
        self._instances: dict[int, list[tuple[Slot, int, int]]] = defaultdict(list)
        for name, minor in minors.items():
            if (match := _COMPUTE_INSTANCE.fullmatch(name)) and f"{match[1]}/access" in minors:
                slot = Slot(int(match[2]), (int(match[3]), int(match[4])))
                self._instances[slot.minor].append((slot, minors[f"{match[1]}/access"], minor))

    def slots(self, has: Callable[[int, int], object]) -> list[Slot]:
        """What a container holds, given whether it has each major and minor."""
        gpus = [minor for minor in _GPU_MINORS if has(self.gpu_major, minor)]
        return [slot for minor in gpus for slot in self._parts(minor, has) or [Slot(minor)]]

    def _parts(self, minor: int, has: Callable[[int, int], object]) -> list[Slot]:
        major = self.caps_major
        # A manager of MIG reaches every instance, those yet to be made too.
        if major is None or any(has(major, each) for each in self._managing):
            return []
        return [
            slot for slot, outer, inner in self._instances[minor] if has(major, outer) and has(major, inner)
        ]
