"""What the kubelet is told to give a container for its devices."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.kubernetes.device_plugin.config import Config
from gpu_runtime.kubernetes.device_plugin.resources import Devices
from gpu_runtime.kubernetes.device_plugin.specs import VENDOR, write_specs
from gpu_runtime.linux.files import under
from gpu_runtime.node import procfs
from gpu_runtime.node.devices import CONTROL, MODESET, UVM, existing_node
from gpu_runtime.node.model import Accelerator, gpu_path, imex_path, mig_capabilities
from gpu_runtime.request.features import FEATURES, IMEX_VARIABLE
from gpu_runtime.request.sources import MOUNT_DIR, VISIBLE_DEVICES
from gpu_runtime.service.watcher import Inventory


class Terms(NamedTuple):
    """All that an answer depends on, found beforehand: Allocate touches neither NVML nor a file."""

    config: Config
    channels: tuple[int, ...]
    cdi_extras: list[str]
    dev_root: str
    common_nodes: list[str]
    own_nodes: dict[str, list[str]]
    """By UUID."""


def prepare_terms(inventory: Inventory, config: Config, warnings: list[str]) -> Terms:
    node, settings = inventory.node, inventory.settings

    def present(path: str) -> bool:
        # A container's /proc/devices need not list the module of a node that it was given.
        return path in node.devices.nodes or existing_node(settings.dev_root, path) is not None

    def nodes_of(grant: Accelerator) -> list[str]:
        names = mig_capabilities(grant.gpu, grant.mig) if grant.mig else ()
        found = (procfs.read_fields(settings.host_root, procfs.capability_file(name)) for name in names)
        minors = filter(None, (fields.get("DeviceFileMinor") for fields in found))
        return [gpu_path(grant.gpu), *(f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in minors)]

    channels = tuple(each for each in config.imex_channels if present(imex_path(each)))
    if channels != config.imex_channels:
        missing = f"IMEX channel 0 is configured, but driver {node.driver.version} offers no channels."
        if config.imex_required:
            raise Refusal(f"{missing} Upgrade the driver, or unset imex.required.")
        warnings.append(f"{missing} Containers go without.")
    # With another strategy the runtime looks for them, and it sees the host's /dev.
    warnings += [
        f"{feature} is enabled, but the plugin sees no such devices, so it is left out. Load its module."
        for feature in config.features
        if config.uses_cdi and not node.devices.features.get(feature)
    ]
    grants = [Accelerator(gpu, mig) for gpu in node.gpus for mig in (None, *gpu.mig_devices)]
    return Terms(
        config,
        channels,
        write_specs(inventory, config, channels) if config.uses_cdi else [],
        inventory.host_settings.dev_root,
        list(filter(present, (CONTROL, *UVM, MODESET, *map(imex_path, channels)))),
        {each.uuid: nodes_of(each) for each in grants} if config.passes_nodes else {},
    )


def allocate(response: Any, resource: str, devices: Devices, ids: Sequence[str], terms: Terms) -> None:
    """Fills in a ContainerAllocateResponse."""
    config, strategies = terms.config, terms.config.list_strategies
    grants = _granted(resource, devices, ids, config)
    names = [each.name if config.id_strategy == "index" else each.uuid for each in grants]

    if "envvar" in strategies:
        response.envs[VISIBLE_DEVICES] = ",".join(names)
        if terms.channels:
            response.envs[IMEX_VARIABLE] = ",".join(map(str, terms.channels))
    if "volume-mounts" in strategies:
        response.envs[VISIBLE_DEVICES] = MOUNT_DIR
        for name in (*names, *(f"imex/{channel}" for channel in terms.channels)):
            response.mounts.add(container_path=f"{MOUNT_DIR}/{name}", host_path="/dev/null")
    if config.uses_cdi:
        # CDI allows no slash in a name, and an old driver's MIG UUIDs have two.
        names = [each.name if "/" in name else name for each, name in zip(grants, names, strict=True)]
        qualified = [*(f"{VENDOR}/gpu={name}" for name in names), *terms.cdi_extras]
        if "cdi-annotations" in strategies:
            key = f"{config.cdi_annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"
            response.annotations[key] = ",".join(qualified)
        for name in qualified if "cdi-cri" in strategies else ():
            response.cdi_devices.add(name=name)
    if config.passes_nodes:
        own = (path for each in grants for path in terms.own_nodes[each.uuid])
        for path in dict.fromkeys([*terms.common_nodes, *own]):
            response.devices.add(container_path=path, host_path=under(terms.dev_root, path), permissions="rw")
    for feature in config.features:
        response.envs[FEATURES[feature].variable] = "enabled"


def _granted(resource: str, devices: Devices, ids: Sequence[str], config: Config) -> list[Accelerator]:
    try:
        grants = {devices[id_].uuid: devices[id_] for id_ in ids}
    except KeyError as error:
        raise Refusal(
            f"the kubelet asks for {quoted(error.args[0])}, which is not a device of {resource} on this node. "
            "The GPUs or the configuration have just changed: create the pod again."
        ) from None
    if config.one_replica_each and len(ids) > 1 and any("::" in id_ for id_ in ids):
        raise Refusal(
            f"the container asks for {len(ids)} of {resource}, which is shared, and "
            "failRequestsGreaterThanOne is set. Ask for 1."
        )
    return sorted(grants.values(), key=lambda each: (each.gpu.index, each.mig.index if each.mig else 0))
