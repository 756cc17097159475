"""Which of the node's devices Kubernetes may have."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.node.model import Accelerator, Gpu, MigDevice
from gpu_runtime.plan.select import index_by_name, names_of

# A workstation's display adapter, which is not meant for computing.
_NEVER = ("DGX Display", "NVIDIA DGX Display")


class Selection(NamedTuple):
    """Names as `id_key` spells them."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()


def is_named(names: tuple[str, ...], gpu: Gpu, mig: MigDevice | None = None) -> bool:
    """A GPU's name covers its MIG devices."""
    own = names_of(Accelerator(gpu)) + (names_of(Accelerator(gpu, mig)) if mig else [])
    return any(name.lower() in names for name in own)


def absent_names(names: tuple[str, ...], gpus: tuple[Gpu, ...]) -> list[str]:
    known = index_by_name(gpus)
    return [name for name in names if name not in known]


def select_gpus(
    gpus: tuple[Gpu, ...], selection: Selection, warnings: list[str], prefix: str = "devices."
) -> tuple[Gpu, ...]:
    """Without the GPUs and MIG devices that are withheld. The user writes `prefix` before include and exclude."""
    for key, names in selection._asdict().items():
        warnings += [
            f"{prefix}{key} names {name}, which this node does not have. See `gpu-runtime-ctl list`."
            for name in absent_names(names or (), gpus)
        ]

    def allowed(gpu: Gpu, mig: MigDevice | None = None) -> bool:
        included = selection.include is None or is_named(selection.include, gpu, mig)
        return included and not is_named(selection.exclude, gpu, mig)

    kept = []
    for gpu in gpus:
        instances = tuple(mig for mig in gpu.mig_devices if allowed(gpu, mig))
        if gpu.uuid and gpu.name not in _NEVER and (instances if gpu.mig_devices else allowed(gpu)):
            kept.append(gpu._replace(mig_devices=instances))
    return tuple(kept)
