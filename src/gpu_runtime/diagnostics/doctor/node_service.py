"""The check of the node service. Containers start without it, so nothing here is a failure."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gpu_runtime.diagnostics.doctor.finding import Finding, ok, warning
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.diagnostics.ps.ask import try_service
from gpu_runtime.linux import files
from gpu_runtime.node import record

_UNIT = "gpu-runtime.service"
_UNIT_DIRS = ("/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
_UNWATCHED = "only `sudo gpu-runtime-ctl list` or a Kubernetes service finds a GPU that fails"


def check_service(host: Host) -> Iterator[Finding]:
    """Checks that the service runs, if its unit is installed, and that one which runs also answers.

    A service that is stopped or stuck still holds its record, so the record alone shows too little.
    """
    host_root = host.settings.host_root
    report, problem = try_service(host.settings)
    if problem:
        cause = f"the node service {problem}"
        yield warning("service.no-answer", cause, "Read its log, and restart it.", f"journalctl -u {_UNIT}")
    elif report or record.is_kept(host_root):  # `cdi watch` has no socket
        yield ok("service.ok", "the node service runs")
    elif (vendor := host.vendors[0]).only_nodes:
        yield ok(
            "service.none", f"the node service is not needed, since it does not watch {vendor.name}'s GPUs"
        )
    elif _has_unit(host_root):
        yield warning(
            "service.not-running",
            f"{_UNIT} is installed but not running, so {_UNWATCHED}",
            "Start it. If you mean to do without it, mask the unit.",
            f"sudo systemctl enable --now {_UNIT}",
        )
    else:
        yield ok("service.none", f"the node service is not in use, so {_UNWATCHED}")


def _has_unit(host_root: str) -> bool:
    """Whether the unit is installed. One that is masked, by a link to /dev/null in the first directory, is not."""
    paths = (files.under(host_root, f"{directory}/{_UNIT}") for directory in _UNIT_DIRS)
    return os.path.isfile(next(filter(os.path.lexists, paths), ""))
