"""The way in by CDI. The engine has applied one of our specs, and its hook does what a static file cannot."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.container.linker.ldconfig import Ldconfig
from gpu_runtime.linux import files
from gpu_runtime.node.devices import UVM
from gpu_runtime.node.model import Node, accelerators_of, gpu_path
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.names import container_name
from gpu_runtime.oci.pods import pod_container
from gpu_runtime.plan.devices import MIG_IDENTITIES, is_alias, mig_identities
from gpu_runtime.plan.image import DRIVER_DIRS
from gpu_runtime.request.model import Requested
from gpu_runtime.request.read import request_for_nodes
from gpu_runtime.start.live import apply_live
from gpu_runtime.start.log import log_grant
from gpu_runtime.start.pipeline import decide
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import settings_for_pods


def finish_cdi(bundle: Bundle, pid: int, settings: Settings, progress: Progress) -> None:
    """Adds the links, the linker cache, the sockets and the /proc view, for the GPUs that the engine chose."""
    progress.log_file = settings.log_file
    progress.container_name = container_name(bundle.spec, progress.container_id)
    progress.pod = pod_container(bundle.spec)
    container = bundle.container()
    if settings.sharing_policy != "shared" and progress.pod:
        settings = settings_for_pods(settings)
    entries = {
        specs.get(entry, "path", str): entry for entry in specs.items(bundle.spec, "linux.devices", dict)
    }
    # A rootless engine mounts the nodes in place of making them.
    paths = frozenset([*entries, *(volume.destination for volume in container.volumes)])
    request = request_for_nodes(paths, settings)
    progress.requested = Requested(request)
    # The driver's mounts are our spec's own, and no obstacle to the plan.
    volumes = (
        volume for volume in container.volumes if not files.is_within(volume.destination, DRIVER_DIRS[0])
    )

    with Ldconfig(early=settings.linker_cache == "ldconfig") as ldconfig:
        decision = decide(request, container._replace(volumes=tuple(volumes)), settings, progress, pid=pid)
        _check_numbers(entries, decision.node)
        _check_mig_devices(bundle.spec, paths, decision.node)
        planned = decision.plan.devices
        given = tuple(device for device in planned if device.node.path in paths)
        numbers = {(device.node.major, device.node.minor) for device in given}
        aliases = tuple(
            device
            for device in planned
            if is_alias(device) and (device.node.major, device.node.minor) in numbers
        )
        # The spec may have been written while nvidia-uvm was not loaded.
        missing = tuple(device for device in planned if device.node.path in UVM and device not in given)
        placed, label = aliases + missing, specs.get(bundle.spec, "linux.mountLabel", str)
        apply_live(decision, pid, ldconfig, progress, placed=placed, allowed=missing, label=label)
    log_grant(progress, decision.plan._replace(devices=given + missing))


def _check_numbers(entries: dict[str, specs.Spec], node: Node) -> None:
    """Refuses nodes with outdated numbers. A module gets a new major at each load, and another may get its old."""
    for path, entry in entries.items():
        now, given = node.devices.nodes.get(path), (entry.get("major"), entry.get("minor", 0))
        if now and given != (now.major, now.minor):
            raise _out_of_date(
                f"it gives {path} the numbers {given[0]}:{given[1]}, which are now {now.major}:{now.minor}"
            )


def _check_mig_devices(spec: specs.Spec, paths: frozenset[str], node: Node) -> None:
    """Refuses the nodes of a MIG device that has gone. They would open its successor, or else the whole GPU."""
    hooks = specs.items(spec, "hooks.createRuntime", dict)
    variables = (entry.partition("=") for hook in hooks for entry in specs.items(hook, "env", str))
    written = {word for name, _, value in variables if name == MIG_IDENTITIES for word in value.split()}
    # A GPU that has failed tells of no MIG devices.
    known = {gpu_path(gpu) for gpu in node.gpus if not gpu.fault}
    for identity in sorted(written - mig_identities(node, accelerators_of(node.gpus))) if written else ():
        gpu, instance, uuid = [*identity.split(","), "", ""][:3]
        if gpu in known and instance in paths:
            raise _out_of_date(f"MIG has changed, and {instance} no longer opens {uuid}")


def _out_of_date(how: str) -> Refusal:
    return Refusal(
        f"the CDI spec is out of date: {how}",
        cure="`gpu-runtime-ctl cdi validate` names the file; `gpu-runtime-ctl serve` keeps it true.",
        code="plan.stale-cdi-spec",
    )
