"""The check of a vGPU guest's licence. Without one a GPU works at first, and then slows down."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import listed
from gpu_runtime.diagnostics.doctor.finding import Finding, counted, failure, ok
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.node.nvml.usage import ask_usage


def check_licence(host: Host) -> Iterator[Finding]:
    """Checks that each GPU that needs a licence has one. Of other GPUs it says nothing."""
    assert host.driver
    usage = ask_usage(host.driver, host.gpus, host.settings.nvml_timeout)
    states = {gpu: usage[gpu.uuid].is_licensed for gpu in host.gpus if gpu.uuid in usage}
    if unlicensed := [f"GPU {gpu.index}" for gpu, is_licensed in states.items() if is_licensed is False]:
        yield failure(
            "licence.missing",
            f"there is no vGPU licence for {listed(unlicensed)}, so work runs at first and then slows down",
            "Give nvidia-gridd a client configuration token and a way to the licence server. Its log says which.",
            "sudo journalctl -u nvidia-gridd",
        )
    elif licensed := sum(map(bool, states.values())):
        yield ok("licence.ok", f"the vGPU licence covers {counted(licensed, 'GPU')}")
