"""How much of each GPU and MIG device is in use now, and by which processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_runtime.node.model import Driver, Gpu
from gpu_runtime.node.nvml import client


class Usage(NamedTuple):
    """What NVML says of one device. A field is None where this GPU, this driver or this user cannot have it."""

    memory_used: int | None
    """In bytes, without what the driver has set aside for itself. Drivers before 510 count that too."""
    utilization: int | None
    """The percentage of the last moment in which a kernel ran. NVML has none in MIG mode."""
    processes: dict[int, int | None] | None
    """The bytes that each process has allocated, by its pid. A GPU has those of its MIG devices too."""
    is_licensed: bool | None = None
    """Whether a vGPU has its licence. None for a GPU that needs none."""


def ask_usage(driver: Driver, gpus: Sequence[Gpu], timeout: float) -> dict[str, Usage]:
    """Gives the usage of these GPUs and of their MIG devices, by UUID. A GPU that gives no answer is left out.

    So are failed and drained GPUs, which are not asked: the first may hang, and the others may be being reset.
    """
    asked = [gpu for gpu in gpus if gpu.uuid and not gpu.outage]
    answers = client.ask_about_each("usage", client.nvml_if_any(driver), asked, timeout)
    return {uuid: _parse(fields) for answer in answers.values() for uuid, fields in answer.items()}


def _parse(fields: dict[str, Any]) -> Usage:
    processes = None if fields["processes"] is None else dict(fields["processes"])
    return Usage(fields["memory_used"], fields["utilization"], processes, fields.get("is_licensed"))
