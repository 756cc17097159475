"""The node's /dev/kmsg: a regular file of the kernel's records, with the driver's lines in them.

The prefix is that of Documentation/ABI/testing/dev-kmsg in Linux. The texts are from NVIDIA's
open-gpu-kernel-modules 595.45.04: gpu/rc/kernel_rc.c, gpu/gpu.c and osinit.c.
"""

import time
from pathlib import Path

from gpu_runtime.simulator import files
from gpu_runtime.simulator.state import Gpu

FALLEN_OFF_THE_BUS, RECOVERY_ACTION_CHANGED = 79, 154
# By nvmlDeviceGpuRecoveryAction_t.
ACTION_NAMES = ("None", "GPU Reset Required", "Node Reboot Required", "Drain P2P", "Drain and Reset")

_PATH = "dev/kmsg"
_KERN_WARNING = 4


def create(root: Path) -> None:
    files.write_file(root / _PATH, "6,0,0,-;pci_bus 0000:00: root bus resource\n SUBSYSTEM=pci_bus\n")


def log_xid(
    root: Path, gpu: Gpu, xid: int, gpu_instance: int | None = None, compute_instance: int | None = None
) -> None:
    if xid == FALLEN_OFF_THE_BUS:
        _log_xid(root, gpu, xid, "GPU has fallen off the bus.")
        _log(root, f"NVRM: GPU {gpu.bus_id}: GPU has fallen off the bus.")
        return
    instance = "" if gpu_instance is None else f" GPU-I:{gpu_instance:02}"
    instance += "" if not instance or compute_instance is None else f" GPU-CI:{compute_instance:02}"
    _log_xid(root, gpu, xid, "pid=4711, name=python3, Ch 00000008", instance)


def log_recovery_action(root: Path, gpu: Gpu, old: int, new: int) -> None:
    text = (
        f"GPU recovery action changed from {old:#x} ({ACTION_NAMES[old]}) to {new:#x} ({ACTION_NAMES[new]})"
    )
    _log_xid(root, gpu, RECOVERY_ACTION_CHANGED, text)


def _log_xid(root: Path, gpu: Gpu, xid: int, text: str, instance: str = "") -> None:
    slot = gpu.bus_id.rpartition(".")[0]
    _log(root, f"NVRM: GPU at PCI:{slot}: {gpu.uuid}")
    _log(root, f"NVRM: Xid (PCI:{slot}{instance}): {xid}, {text}")


def _log(root: Path, text: str) -> None:
    """Appends a record. Its offset serves as its sequence number, which only has to grow."""
    if not (root / _PATH).exists():  # on a node that an earlier release built
        create(root)
    with open(root / _PATH, "a") as log:
        log.write(f"{_KERN_WARNING},{log.tell()},{time.monotonic_ns() // 1000},-;{text}\n")
