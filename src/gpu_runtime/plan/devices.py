"""The device nodes, and the view of /proc/driver/nvidia, that go with some accelerators."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.node import procfs
from gpu_runtime.node.devices import MODESET, UVM
from gpu_runtime.node.model import Accelerator, Node, imex_path, mig_capabilities
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.model import Device, ProcView
from gpu_runtime.request.model import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# A CDI spec's hook has its `mig_identities` in this variable. A flag would break the hook of an older release.
MIG_IDENTITIES = "GPU_RUNTIME_MIG_DEVICES"


def node_paths(node: Node, accelerator: Accelerator) -> list[str]:
    """Lists the nodes that make an accelerator what it is: its GPU's, then those of its MIG instances.

    An instance that has gone from procfs has an empty path.
    """
    gpu, mig = accelerator
    instances = mig_capabilities(gpu, mig) if mig else ()
    return [*node.devices.paths_of(gpu), *(node.devices.capabilities.get(name, "") for name in instances)]


def telling_paths(node: Node, accelerator: Accelerator) -> list[str]:
    """Lists the nodes by which to tell that a container was given an accelerator. A GPU's others may come and go."""
    paths = node_paths(node, accelerator)
    return paths if accelerator.mig else paths[:1]


def mig_identities(node: Node, accelerators: Iterable[Accelerator]) -> set[str]:
    """Spells each MIG device as GPU-NODE,COMPUTE-INSTANCE-NODE,UUID. A new instance can get an old one's nodes."""
    paths = {one.uuid: node_paths(node, one) for one in accelerators if one.mig}
    return {f"{nodes[0]},{nodes[-1]},{uuid}" for uuid, nodes in paths.items()}


def accelerator_devices(request: Request, node: Node, accelerator: Accelerator) -> list[Device]:
    """Gives the nodes that belong to one accelerator, with its DRM nodes if the request is for graphics."""
    gpu, mig = accelerator
    label, nodes, paths = accelerator.label, node.devices.nodes, node_paths(node, accelerator)
    if not all(paths):
        raise Refusal(
            f"{label} has gone from {node.proc_dir}: MIG is being reconfigured",
            cure="Try again.",
            code="plan.mig-changed",
        )
    parts = (
        ("the parent of ", "the GPU instance of ", "the compute instance of ") if mig else ("",) * len(paths)
    )
    found = [Device(nodes[path], part + label) for path, part in zip(paths, parts, strict=True)]
    if request.wants_graphics and (mig is None or "gfx" in mig.profile):
        for path in node.devices.drm.get(gpu.bus_id, ()):
            kind = "render" if "render" in path else "card"
            # The host has a link here. A spec cannot put links in /dev, so the container gets a second node.
            alias = nodes[path]._replace(path=f"/dev/dri/by-path/pci-{gpu.bus_id}-{kind}")
            found += [Device(nodes[path], f"graphics on {label}"), Device(alias, f"another name of {path}")]
    return found


def shared_devices(request: Request, node: Node) -> list[Device]:
    """Gives the driver's nodes that belong to no one GPU, as far as the request's capabilities need them."""
    wanted = dict.fromkeys(node.devices.control, "every GPU container")
    if request.wants_compute:
        wanted |= dict.fromkeys(UVM, "CUDA's unified memory")
    if request.wants_graphics:
        wanted[MODESET] = "Vulkan and EGL present through it"
    return [
        Device(node.devices.nodes[path], why) for path, why in wanted.items() if path in node.devices.nodes
    ]


def feature_devices(node: Node, feature: str) -> list[Device]:
    """Gives the nodes of a feature such as gds, which may be none."""
    paths = node.devices.features.get(feature, ())
    return [Device(node.devices.nodes[path], f"the feature {feature}") for path in paths]


def imex_device(node: Node, channel: int, settings: Settings) -> Device:
    """Gives the node of an IMEX channel, and refuses a channel that the host neither has nor may be given."""
    path, asked = imex_path(channel), f"the container asks for IMEX channel {channel}"
    if path not in node.devices.nodes:
        raise Refusal(
            f"{asked}, but driver {node.driver.version} offers no channels",
            cure="Unset NVIDIA_IMEX_CHANNELS, or upgrade the driver.",
            code="plan.no-imex",
        )
    if not settings.create_imex_channels and not node.devices.nodes[path].exists:
        raise Refusal(
            f"{asked}, but the host has no {path} and create-imex-channels is false",
            cure="Ask for a channel that exists, or create it on the host.",
            code="plan.no-imex-channel",
        )
    return Device(node.devices.nodes[path], f"IMEX channel {channel}")


def is_alias(device: Device) -> bool:
    """Whether it is the second node of a DRM device, which stands where the host has a link."""
    return device.node.path.startswith("/dev/dri/by-path/")


def plan_devices(
    request: Request,
    accelerators: tuple[Accelerator, ...],
    node: Node,
    image: Image,
    settings: Settings,
    warnings: list[str],
) -> tuple[Device, ...]:
    """Gives every node of a container, each once, with the first reason that was found for it."""
    found = [
        device for accelerator in accelerators for device in accelerator_devices(request, node, accelerator)
    ]
    found += shared_devices(request, node)
    found += [imex_device(node, channel, settings) for channel in request.imex_channels]
    for feature in sorted(request.features.intersection(node.devices.features)):
        found += feature_devices(node, feature)
        if not node.devices.features[feature]:
            warnings.append(f"the container asks for {feature}, but this node has no such devices.")
    if request.manages_mig:
        found += _mig_management(request, node, accelerators)
    unique: dict[str, Device] = {}
    for device in found:
        volume = image.volume_over(device.node.path) if is_alias(device) else None
        # Making an alias inside a volume would write to the host's /dev/dri, which users often mount.
        if not (volume and volume.source):
            unique.setdefault(device.node.path, device)
    return tuple(unique.values())


def _mig_management(request: Request, node: Node, accelerators: tuple[Accelerator, ...]) -> list[Device]:
    """Gives the nodes that configure or monitor MIG, and those of every instance that the GPUs could have."""
    nodes, capabilities = node.devices.nodes, node.devices.capabilities
    found = []
    for name in ("config", "monitor"):
        if f"mig-{name}" in request.features:
            if name not in capabilities:
                raise Refusal(
                    f"the container asks for mig-{name}, but driver {node.driver.version} offers no MIG capabilities",
                    cure=f"Unset NVIDIA_MIG_{name.upper()}_DEVICES.",
                    code="plan.no-mig",
                )
            found.append(Device(nodes[capabilities[name]], f"the feature mig-{name}"))
    prefixes = tuple(f"gpu{gpu.minor}/" for gpu, _ in accelerators)
    return found + [
        Device(nodes[path], f"managing MIG: {name}", anticipated=not nodes[path].exists)
        for name, path in capabilities.items()
        if name.startswith(prefixes)
    ]


def plan_groups(devices: tuple[Device, ...]) -> tuple[int, ...]:
    """Gives the host's groups that a user other than root needs, to open the nodes that are not open to all."""
    nodes = (device.node for device in devices)
    return tuple(sorted({node.gid for node in nodes if node.gid and node.mode & 0o006 != 0o006}))


def plan_proc(request: Request, node: Node, accelerators: tuple[Accelerator, ...]) -> ProcView:
    """Chooses what the container sees of /proc/driver/nvidia: its own GPUs, and its own MIG instances."""
    # nvidia-imex learns the minor of its node from fabric-imex-mgmt (nv-caps.c). The file grants nothing, and the
    # node comes from the engine, in ways that a plan cannot see.
    copies = ["params", "version", "registry", "capabilities/fabric-imex-mgmt"]
    binds = [f"gpus/{gpu.bus_id}" for gpu, _ in accelerators]
    if request.manages_mig:
        binds += [
            "capabilities/mig",
            *(f"capabilities/gpu{gpu.minor}" for gpu, _ in accelerators if gpu.mig_capable),
        ]
    else:
        names = (name for gpu, mig in accelerators if mig for name in mig_capabilities(gpu, mig))
        copies += map(procfs.capability_file, names)
    return ProcView(node.proc_dir, tuple(dict.fromkeys(copies)), tuple(dict.fromkeys(binds)))
