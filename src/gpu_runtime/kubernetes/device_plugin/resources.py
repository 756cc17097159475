"""Decides which devices are offered under which resource names: MIG strategies, then sharing. Pure."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, listed
from gpu_runtime.kubernetes.common.names import GPU_RESOURCE as GPU
from gpu_runtime.kubernetes.common.names import mig_resource
from gpu_runtime.kubernetes.common.selection import absent_names, is_named, select_gpus
from gpu_runtime.kubernetes.device_plugin.config import Config, Share
from gpu_runtime.node.model import Accelerator, Gpu, accelerators_of

# The kubelet reads no message above 4 MiB, and an entry of the list takes up to 80 bytes.
MOST_IDS = 50_000

DevicesById = dict[str, Accelerator]
"""By the id that the kubelet knows: a UUID, or UUID::n for a replica."""


def is_replica(device_id: str) -> bool:
    return "::" in device_id


def make_resources(gpus: tuple[Gpu, ...], config: Config, warnings: list[str]) -> dict[str, DevicesById]:
    """Gives the devices of each resource that has any."""
    selected = select_gpus(gpus, config.selection, warnings)
    if config.mig_strategy == "none":
        # Whoever has the GPU has all of its instances, the withheld ones too.
        whole = [gpu for gpu in selected if gpu in gpus]
        warnings += [
            f"GPU {gpu.index} is not offered, since some of its MIG devices are withheld. Use migStrategy mixed."
            for gpu in selected
            if gpu not in whole
        ]
        if split := [gpu.index for gpu in whole if gpu.mig_enabled]:
            warnings.append(
                f"GPU {listed(split, 8)} has MIG on, but migStrategy none offers it whole, and a pod that gets it "
                "cannot run CUDA on it. Use migStrategy single or mixed, or turn MIG off."
            )
        unshared = {GPU: [Accelerator(gpu) for gpu in whole]}
    else:
        unshared = _single(selected) if config.mig_strategy == "single" else _mixed(selected, warnings)

    resources: dict[str, DevicesById] = {}
    shared: set[str] = set()
    for share in config.shares:
        chosen = _shared_by(share, unshared.get(share.resource, []), shared, gpus, warnings)
        for accelerator in chosen if config.mps else ():
            _check_mps(accelerator, share.replicas, warnings)
        devices = resources.setdefault(share.offered_as, {})
        if len(devices) + len(chosen) * share.replicas > MOST_IDS:
            raise Refusal(
                f"{share.offered_as} would have more than {MOST_IDS} devices, which is more than the kubelet "
                "can be sent",
                cure="Lower replicas.",
                code="configuration.too-many-replicas",
            )
        devices |= {
            f"{accelerator.uuid}::{number}": accelerator
            for accelerator in chosen
            for number in range(share.replicas)
        }
        shared.update(accelerator.uuid for accelerator in chosen)
    for name, accelerators in unshared.items():
        resources.setdefault(name, {}).update(
            {accelerator.uuid: accelerator for accelerator in accelerators if accelerator.uuid not in shared}
        )
    resources = {name: devices for name, devices in resources.items() if devices}
    if len(resources) > 1 and list(config.list_strategies) == ["envvar"]:
        warnings.append(
            f"a container that asks for two of {listed(sorted(resources))} gets only one, since each sets "
            "NVIDIA_VISIBLE_DEVICES. For such pods, use deviceListStrategy volume-mounts or cdi-cri."
        )
    return resources


def _check_mps(accelerator: Accelerator, replicas: int, warnings: list[str]) -> None:
    """Refuses what NVIDIA's plugin does: MIG, and more replicas than an MPS server takes clients."""
    gpu = accelerator.gpu
    if gpu.mig_enabled:
        raise Refusal(
            f"sharing.mps covers GPU {gpu.index}, which is in MIG mode",
            cure="Leave it out with `devices`, or use sharing.timeSlicing.",
            code="configuration.mps-on-mig",
        )
    is_old = (0, 0) < tuple(map(int, gpu.compute_capability.split("."))) < (7, 5)
    if replicas > (most := 16 if is_old else 48):
        raise Refusal(
            f"sharing.mps asks for {replicas} replicas of GPU {gpu.index}, which can have {most}",
            cure="Lower replicas.",
            code="configuration.too-many-replicas",
        )
    if not (gpu.memory or gpu.fault):
        warnings.append(f"GPU {gpu.index} does not tell its memory, so its MPS clients have no memory limit.")


def _single(gpus: tuple[Gpu, ...]) -> dict[str, list[Accelerator]]:
    """Offers whole GPUs, or MIG devices that are all alike, as nvidia.com/gpu."""
    split = [gpu for gpu in gpus if gpu.mig_enabled]
    if not split:
        return {GPU: [Accelerator(gpu) for gpu in gpus]}
    # Nothing is known of the mode of a GPU that has failed, and it must not take the others with it.
    if whole := [gpu for gpu in gpus if not gpu.mig_enabled and not gpu.fault]:
        raise _not_alike(
            f"MIG on all GPUs or none, but GPU {split[0].index} has it and GPU {whole[0].index} does not"
        )
    if empty := [gpu for gpu in split if not gpu.mig_devices and not gpu.fault]:
        raise _not_alike(f"MIG devices on every GPU, but GPU {empty[0].index} has none")
    if len(profiles := sorted({mig.profile for gpu in split for mig in gpu.mig_devices})) > 1:
        raise _not_alike(f"one MIG profile, but there are {', '.join(profiles)}")
    return {GPU: [accelerator for accelerator in accelerators_of(split) if accelerator.mig]}


def _not_alike(need: str) -> Refusal:
    cure = "Make them alike, withhold some with devices.exclude, or use migStrategy mixed."
    return Refusal(f"migStrategy single needs {need}", cure=cure, code="configuration.mig-not-alike")


def _mixed(gpus: tuple[Gpu, ...], warnings: list[str]) -> dict[str, list[Accelerator]]:
    """Offers whole GPUs as nvidia.com/gpu, and MIG devices under a name for each profile."""
    unshared = {GPU: [Accelerator(gpu) for gpu in gpus if not gpu.mig_enabled]}
    for gpu in gpus:
        if gpu.mig_enabled and not gpu.mig_devices:
            warnings.append(
                f"GPU {gpu.index} has MIG on, but no MIG devices that the plugin can see. Create some, or "
                "turn MIG off. In a container, set NVIDIA_MIG_MONITOR_DEVICES=all or restart it."
            )
        for mig in gpu.mig_devices:
            if not mig.profile:
                warnings.append(
                    f"{mig.uuid} is not offered: NVML names no profile for it. Upgrade the driver."
                )
                continue
            unshared.setdefault(mig_resource(mig.profile), []).append(Accelerator(gpu, mig))
    return unshared


def _shared_by(
    share: Share, accelerators: list[Accelerator], taken: set[str], gpus: tuple[Gpu, ...], warnings: list[str]
) -> list[Accelerator]:
    """Picks the accelerators that one entry shares, apart from the UUIDs that earlier entries have `taken`.

    One file often serves unlike nodes, so what this one lacks draws only a warning.
    """
    if isinstance(share.devices, tuple):
        warnings += [
            f"sharing of {share.resource} names {name}, which this node does not have."
            for name in absent_names(share.devices, gpus)
        ]
        chosen = [accelerator for accelerator in accelerators if is_named(share.devices, accelerator)]
        if twice := [accelerator for accelerator in chosen if accelerator.uuid in taken]:
            raise Refusal(
                f"two entries of the sharing resources cover device {twice[0].name}",
                cure="Give them different devices, and put those with a list first.",
                code="configuration.shared-twice",
            )
    else:
        chosen = [accelerator for accelerator in accelerators if accelerator.uuid not in taken][
            : share.devices
        ]
        if share.devices and 0 < len(chosen) < share.devices:
            warnings.append(
                f"sharing of {share.resource} asks for {share.devices} devices, and finds {len(chosen)}."
            )
    if not chosen:
        warnings.append(f"sharing of {share.resource} is skipped: this node has no such devices.")
    return chosen
