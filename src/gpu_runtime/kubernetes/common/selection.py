"""Chooses which of the node's accelerators Kubernetes may have."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.node.model import Accelerator, Gpu
from gpu_runtime.plan.select import index_by_name, names_of

# A workstation's display adapter, which is not meant for computing.
_DISPLAY_ADAPTERS = ("DGX Display", "NVIDIA DGX Display")


class Selection(NamedTuple):
    """The operator's choice of accelerators, by names as `id_key` spells them."""

    include: tuple[str, ...] | None = None
    """None means all."""
    exclude: tuple[str, ...] = ()


def is_named(names: tuple[str, ...], accelerator: Accelerator) -> bool:
    """Whether one of `names` means this accelerator. A GPU's name covers its MIG devices."""
    own = names_of(Accelerator(accelerator.gpu)) + names_of(accelerator)
    return any(name.lower() in names for name in own)


def absent_names(names: tuple[str, ...], gpus: tuple[Gpu, ...]) -> list[str]:
    """Lists the names that mean nothing on this node."""
    known = index_by_name(gpus)
    return [name for name in names if name not in known]


def select_gpus(
    gpus: tuple[Gpu, ...], selection: Selection, warnings: list[str], prefix: str = "devices."
) -> tuple[Gpu, ...]:
    """Gives the selected GPUs, each with only its selected MIG devices.

    `prefix` is what the user writes before `include` and `exclude`, for the warnings.
    """
    for key, names in selection._asdict().items():
        warnings += [
            f"{prefix}{key} names {name}, which this node does not have. See `gpu-runtime-ctl list`."
            for name in absent_names(names or (), gpus)
        ]

    def allowed(accelerator: Accelerator) -> bool:
        included = selection.include is None or is_named(selection.include, accelerator)
        return included and not is_named(selection.exclude, accelerator)

    selected = []
    for gpu in gpus:
        instances = tuple(mig for mig in gpu.mig_devices if allowed(Accelerator(gpu, mig)))
        is_chosen = bool(instances) if gpu.mig_devices else allowed(Accelerator(gpu))
        if is_chosen and gpu.uuid and gpu.name not in _DISPLAY_ADAPTERS:
            selected.append(gpu._replace(mig_devices=instances))
    return tuple(selected)
