"""Whether idle GPUs stay initialised."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.diagnostics.doctor.finding import (
    Finding,
    ok,
    warning,
)
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.node.driver.services import find_services


def check(host: Host) -> Iterator[Finding]:
    if any("nvidia-persistenced" in each.path for each in find_services(host.settings, frozenset())):
        yield ok("persistence.ok", "nvidia-persistenced has its socket")
    elif all(gpu.brand.lower() == "geforce" for gpu in host.gpus):
        yield ok("persistence.ok", "nvidia-persistenced is off, as is usual on a desktop")
    else:
        yield warning(
            "persistence.off",
            "nvidia-persistenced is not running, so a program can wait seconds for each idle GPU to wake",
            "Start it, unless you set persistence mode with `nvidia-smi -pm 1`.",
            "sudo systemctl enable --now nvidia-persistenced",
        )
