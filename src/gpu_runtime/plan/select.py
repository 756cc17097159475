"""Finds the accelerators that a request names, and checks that they meet its requirements."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, listed
from gpu_runtime.node.model import BRANDS, Accelerator, Gpu, Node, accelerators_of, nvml_bus_id
from gpu_runtime.plan.devices import node_paths
from gpu_runtime.request.model import DeviceId, Request
from gpu_runtime.request.requirements import Facts, check_requirement

_MOST_LISTED = 16


def select_accelerators(request: Request, node: Node, warnings: list[str]) -> tuple[Accelerator, ...]:
    """Gives what the request names, by ids or by the nodes that it was given, and refuses a failed GPU."""
    ids = _ids_behind(request.given_paths, node) if request.given_paths else request.ids
    accelerators = resolve_ids(ids, request.source, node.gpus, warnings)
    if not request.manages_mig:
        warnings += _idle_parents(accelerators)
    return accelerators


def _idle_parents(accelerators: tuple[Accelerator, ...]) -> list[str]:
    """Warns of each GPU in MIG mode that comes with none of its MIG devices, since no work can run on it."""
    in_use = {accelerator.gpu.index for accelerator in accelerators if accelerator.is_usable}
    warnings = []
    for gpu in (accelerator.gpu for accelerator in accelerators if accelerator.gpu.index not in in_use):
        names = [f"{gpu.index}:{mig.index} ({mig.profile})" for mig in gpu.mig_devices]
        cure = f"Ask for one of {listed(names, _MOST_LISTED)}" if names else "It has no MIG devices yet"
        warnings.append(f"GPU {gpu.index} is in MIG mode, so CUDA cannot use it as a whole. {cure}.")
    return warnings


def resolve_ids(
    ids: tuple[DeviceId, ...], source: str, gpus: tuple[Gpu, ...], warnings: list[str]
) -> tuple[Accelerator, ...]:
    """Gives the accelerators that `source` names with these ids, in that order and each once.

    `all` leaves a failed GPU out, with a warning, unless no other is left.
    """
    if any(device_id.key == "all" for device_id in ids):
        failed = [gpu for gpu in gpus if gpu.fault]
        if failed and len(failed) == len(gpus):
            raise _failed(source, "all", failed[0])
        warnings += [f"`all` leaves out GPU {gpu.index} at {gpu.bus_id}: {gpu.fault}." for gpu in failed]
        return tuple(accelerators_of([gpu for gpu in gpus if not gpu.fault]))

    by_name = index_by_name(gpus)
    chosen: dict[str, Accelerator] = {}
    for device_id in ids:
        accelerator = by_name.get(device_id.key)
        if accelerator is None:
            raise _unknown(source, device_id, gpus)
        if accelerator.gpu.fault:
            raise _failed(source, device_id.text, accelerator.gpu)
        chosen.setdefault(accelerator.name, accelerator)
    return tuple(chosen.values())


def names_of(accelerator: Accelerator) -> list[str]:
    """Lists every name by which a request can ask for it."""
    gpu, mig = accelerator
    if mig is None:
        return [name for name in (accelerator.name, gpu.uuid, gpu.bus_id) if name]
    return [accelerator.name, mig.uuid, f"MIG-{gpu.uuid}/{mig.gpu_instance}/{mig.compute_instance}"]


def index_by_name(gpus: tuple[Gpu, ...]) -> dict[str, Accelerator]:
    """Maps each `DeviceId.key` that this node answers to onto its accelerator."""
    # nvidia-smi prints function 0 for any GPU. That names it too, unless it shares its slot.
    slots = [nvml_bus_id(gpu.bus_id) for gpu in gpus]
    by_slot = {
        slot: Accelerator(gpu) for slot, gpu in zip(slots, gpus, strict=True) if slots.count(slot) == 1
    }
    return by_slot | {
        name.lower(): accelerator for accelerator in accelerators_of(gpus) for name in names_of(accelerator)
    }


def _ids_behind(paths: frozenset[str], node: Node) -> tuple[DeviceId, ...]:
    """Names the accelerators whose nodes are all among `paths`. A GPU's MIG devices stand in for it."""
    present = [found for found in accelerators_of(node.gpus) if paths.issuperset(node_paths(node, found))]
    split = {found.gpu for found in present if found.mig}
    # A GPU's DRM nodes come with the whole GPU, or else only with a graphics instance.
    with_drm = {gpu for gpu in split if paths.intersection(node.devices.drm.get(gpu.bus_id, ()))}
    split -= with_drm - {gpu for gpu, mig in present if mig and "gfx" in mig.profile}
    meant = [found for found in present if found.mig or found.gpu not in split]
    if len({found.gpu.index for found in meant}) == len(node.gpus):
        # Every GPU is there, as for `all`, so one that has failed must not stop the others.
        meant = [found for found in meant if not found.gpu.fault] or meant
    return tuple(DeviceId(found.name, found.name) for found in meant)


def _failed(source: str, asked: str, gpu: Gpu) -> Refusal:
    return Refusal(
        f"{source} asks for {asked}, but GPU {gpu.index} at {gpu.bus_id} has failed: {gpu.fault}",
        cure="Ask for another GPU, and look for Xid lines in `dmesg`.",
        code="devices.failed",
    )


def _unknown(source: str, asked: DeviceId, gpus: tuple[Gpu, ...]) -> Refusal:
    """Words the refusal of an id that names nothing. It lists what there is, in the kind of name that was used."""
    by_uuid = asked.key.startswith(("gpu-", "mig-"))
    if asked.is_mig:
        parent = next((gpu for gpu in gpus if gpu.fault and asked.key.startswith(f"{gpu.index}:")), None)
        if parent:
            return _failed(source, asked.text, parent)
        names = [
            f"{one.name} ({one.uuid})" if by_uuid else one.name for one in accelerators_of(gpus) if one.mig
        ]
        wanted = f"MIG device {asked.text}"
        has = f"MIG devices {listed(names, _MOST_LISTED)}" if names else "no MIG devices"
    elif asked.key.isdigit():
        wanted = f"GPU {asked.text}"
        has = "only GPU 0" if len(gpus) == 1 else f"GPUs 0-{len(gpus) - 1}"
    else:
        wanted = asked.text if by_uuid else f"the GPU at {asked.text}"
        has = listed(
            (f"GPU {gpu.index} ({gpu.uuid if by_uuid else gpu.bus_id})" for gpu in gpus), _MOST_LISTED
        )
    cause = f"{source} asks for {wanted}, but this node has {has}"
    return Refusal(cause, cure="See `gpu-runtime-ctl list`.", code="devices.unknown")


def check_requirements(request: Request, node: Node, accelerators: tuple[Accelerator, ...]) -> None:
    """Refuses a request whose NVIDIA_REQUIRE_* variables do not hold for every one of its GPUs."""
    for subject, facts in requirement_subjects(node, accelerators).items():
        for requirement in request.requirements:
            check_requirement(requirement, facts, subject)


def requirement_subjects(node: Node, accelerators: tuple[Accelerator, ...]) -> dict[str, Facts]:
    """Gives the facts that requirements are checked against, by name: one GPU of each kind, or else the node."""
    of_node = Facts(node.cuda_version, node.driver.version)
    kinds: dict[Facts, Gpu] = {}
    for gpu, _ in accelerators:
        brand = BRANDS[gpu.brand].container_cli.lower()
        kinds.setdefault(of_node._replace(arch=gpu.compute_capability, brand=brand), gpu)
    return {f"GPU {gpu.index} ({gpu.name})": facts for facts, gpu in kinds.items()} or {"this node": of_node}
