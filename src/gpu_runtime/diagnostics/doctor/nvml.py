"""Whether NVML starts, and can describe each GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor.finding import (
    Finding,
    failure,
    listed,
    ok,
    refused,
)
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.linux import identity
from gpu_runtime.node import procfs
from gpu_runtime.node.nvml import client as nvml

_KERNEL_LOG = "sudo dmesg | grep -e NVRM -e Xid"


def check(host: Host) -> Iterator[Finding]:
    assert host.driver
    try:
        cuda, gpus = nvml.query_gpus(host.settings, host.driver, procfs.list_gpus(host.settings.host_root))
    except nvml.NoAnswer as refusal:
        yield refused("nvml.hung", refusal, _KERNEL_LOG)
        return
    except Refusal as refusal:
        if "Insufficient Permissions" in str(refusal) and not identity.is_real_root():
            cure = "Run doctor as root, or join the group of the device nodes."
            yield failure(
                "nvml.no-permission", "this user may not open the GPUs", cure, "ls -l /dev/nvidiactl"
            )
        else:
            yield refused("nvml.failed", refusal, _KERNEL_LOG)
        return
    host.gpus = tuple(gpus)
    if gpus:
        yield ok("nvml.ok", f"NVML answers; the driver supports CUDA {cuda}")
    else:
        yield failure(
            "nvml.no-gpu", "NVML starts, but finds no GPU", "The driver's log says why.", _KERNEL_LOG
        )


def check_gpus(host: Host) -> Iterator[Finding]:
    if healthy := Counter(gpu.name for gpu in host.gpus if not gpu.fault):
        yield ok("gpus.ok", listed(f"{count} x {name}" for name, count in healthy.items()))
    for gpu in host.gpus:
        if gpu.fault:
            yield failure(
                "gpus.failed",
                f"GPU {gpu.index} at {gpu.bus_id} has failed: {gpu.fault}",
                "Look up its Xid, then reset the GPU or reboot. Containers on other GPUs still start.",
                _KERNEL_LOG,
            )
