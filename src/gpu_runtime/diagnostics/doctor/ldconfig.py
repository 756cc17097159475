"""Whether the host has an ldconfig that can be run inside an image."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.container.linker.ldconfig import find_ldconfig
from gpu_runtime.diagnostics.doctor.finding import (
    FAILURE,
    WARNING,
    Finding,
    ok,
    refused,
    warning,
)
from gpu_runtime.diagnostics.doctor.host import Host


def check(host: Host) -> Iterator[Finding]:
    merging = host.settings.linker_cache == "merge"
    try:
        program = find_ldconfig(host.settings)
    except Refusal as refusal:
        yield refused("ldconfig.unusable", refusal, status=WARNING if merging else FAILURE)
        return
    if program:
        yield ok("ldconfig.ok", f"{program} is static")
    elif merging:
        yield ok("ldconfig.ok", "linker-cache is merge, which needs none")
    else:
        yield warning(
            "ldconfig.missing",
            "the host has no static ldconfig, so the driver is merged into each image's own linker cache",
            "Install glibc's (libc-bin or glibc), or choose this with `linker-cache: merge`.",
        )
