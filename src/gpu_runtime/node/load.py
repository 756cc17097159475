"""Puts a Node together."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import under
from gpu_runtime.node import host, procfs
from gpu_runtime.node.devices import read_devices
from gpu_runtime.node.driver.services import find_services
from gpu_runtime.node.inventory import load_driver, load_gpus
from gpu_runtime.node.model import Node
from gpu_runtime.request.model import DeviceId, Request


class Scope(NamedTuple):
    """The parts of a Node that cost time to find, and that the caller needs."""

    names: frozenset[str] = frozenset(["all"])
    """Ids' keys, or nodes' paths. Only the GPUs that they name are checked against procfs."""
    mig: bool = False
    drm: bool = False
    modules: tuple[str, ...] = ()
    """Of nvidia-uvm and nvidia-modeset."""
    features: frozenset[str] = frozenset()
    imex_channels: tuple[int, ...] = ()


def scope_of_ids(ids: tuple[DeviceId, ...]) -> Scope:
    """Gives just enough scope to tell which accelerators the ids name."""
    keys = frozenset(device_id.key for device_id in ids)
    return Scope(keys, mig="all" in keys or any(device_id.is_mig for device_id in ids))


def scope_of(request: Request) -> Scope:
    """Gives the scope that the planner needs for a request."""
    scope, paths = scope_of_ids(request.ids), request.given_paths
    if paths:
        gpu_paths = frozenset(path for path in paths if path.removeprefix("/dev/nvidia").isdigit())
        scope = Scope(gpu_paths, mig=any(path.startswith("/dev/nvidia-caps/") for path in paths))
    # Once an engine has chosen the nodes, nvidia-modeset is among them or is not wanted.
    modules = {
        "nvidia-uvm": request.wants_compute,
        "nvidia-modeset": "display" in request.capabilities and not paths,
    }
    return scope._replace(
        drm=request.wants_graphics,
        modules=tuple(name for name, wanted in modules.items() if wanted),
        features=request.features,
        imex_channels=request.imex_channels,
    )


def load_node(
    settings: Settings, scope: Scope, warnings: list[str], *, change_host: bool = False, fresh: bool = False
) -> Node:
    """With `change_host`, loads the modules that are missing. With `fresh`, asks NVML whatever the cache says."""
    version = _loaded_version(settings, change_host)
    try:
        driver = load_driver(settings, version)
        cuda, gpus = load_gpus(settings, driver, scope.names, mig=scope.mig, fresh=fresh)
        if not gpus:
            raise Refusal(
                f"the NVIDIA driver {version} is loaded, but NVML finds no GPU. Look for NVRM lines in `dmesg`."
            )
    except Refusal as refusal:
        from gpu_runtime.node.absent import unsupported_platform

        raise unsupported_platform(settings) or refusal from None
    majors = procfs.majors(settings.host_root)
    for module in scope.modules:
        if module not in majors and module.replace("-", "_") not in procfs.loaded_modules(settings.host_root):
            problem = (
                host.load_module(settings, module) if change_host else "a real start would try to load it"
            )
            if problem and change_host and module == "nvidia-uvm":
                raise Refusal(
                    f"CUDA needs the kernel module {module}, which is not loaded: {problem}. "
                    f"Load it with `sudo modprobe {module}`."
                )
            if problem:
                warnings.append(
                    f"the kernel module {module} is not loaded, so its nodes are left out: {problem}."
                )
    devices = read_devices(
        settings, gpus, drm=scope.drm, features=scope.features, imex_channels=scope.imex_channels
    )
    services = find_services(settings, scope.features)
    return Node(driver, cuda, gpus, devices, services, under(settings.host_root, procfs.PROC_DIR))


def _loaded_version(settings: Settings, change_host: bool) -> str:
    version = procfs.driver_version(settings.host_root)
    if version is not None:
        return version
    from gpu_runtime.node.absent import no_driver, unsupported_platform

    if refusal := unsupported_platform(settings):
        raise refusal
    problem = ""
    if change_host and procfs.pci_gpus(settings.host_root):
        problem = host.load_module(settings, "nvidia")
    version = procfs.driver_version(settings.host_root)
    if version is None:
        raise no_driver(settings, problem)
    return version
