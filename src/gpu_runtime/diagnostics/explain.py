"""Why a container gets what it gets. It takes the wrapper's own steps as a dry run, and reports on each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gpu_runtime.base.errors import Refusal, listed, quoted
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cdi.publish import HOOK_VERB
from gpu_runtime.diagnostics.ps.containers import find_containers
from gpu_runtime.diagnostics.ps.engine_state import RefFinder
from gpu_runtime.linux.files import read_text
from gpu_runtime.linux.identity import is_real_root
from gpu_runtime.linux.processes import list_processes
from gpu_runtime.node.model import Accelerator, Node
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.editor import take_back
from gpu_runtime.plan.image import LINKER_CACHE
from gpu_runtime.plan.select import names_of, requirement_subjects
from gpu_runtime.request.model import AMD, VENDORS, Request, Requested
from gpu_runtime.request.requirements import satisfying_alternative
from gpu_runtime.request.sources import VISIBLE_DEVICES
from gpu_runtime.start.bundle_edit import SpecEdit, edit_spec
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import read_bundle_request

Row = dict[str, Any]


@dataclass
class Explanation:
    """The fields of `explain --json`."""

    config: str | None
    request: Row | None = None
    no_request: str | None = None
    """Why `request` is None, unless a refusal came first."""
    node: Row | None = None
    gpus: list[Row] = field(default_factory=list)
    requirements: list[Row] = field(default_factory=list)
    devices: list[Row] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    mounts: list[Row] = field(default_factory=list)
    links: list[Row] = field(default_factory=list)
    files: list[Row] = field(default_factory=list)
    linker_cache: Row | None = None
    env: list[Row] = field(default_factory=list)
    hooks: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: Row | None = None


def bundle_of(env: list[str], privileged: bool) -> Bundle:
    """Makes up the bundle of an ordinary container with this environment. It exists nowhere on disk."""
    process = {"env": env, "capabilities": {"bounding": ["CAP_SYS_ADMIN"] if privileged else []}}
    mounts = [{"destination": "/proc", "type": "proc"}, {"destination": "/dev", "type": "tmpfs"}]
    return Bundle(
        "/BUNDLE", "/BUNDLE/config.json", {"process": process, "root": {"path": "rootfs"}, "mounts": mounts}
    )


def explain(bundle: Bundle, config: str) -> Explanation:
    """Explains a start. After a refusal, the result has what the steps before it found."""
    progress = Progress("", "explain")
    result = Explanation(config or None, warnings=progress.warnings)
    try:
        take_back(bundle.spec)
        settings, requested = read_bundle_request(bundle, config, progress)
        result.request = _describe_request(requested)
        result.no_request = _why_no_request(bundle, progress) if requested.is_empty else None
        edit = edit_spec(bundle, requested, settings, progress, dry_run=True)
        result.linker_cache = progress.linker_cache._asdict() if progress.linker_cache else None
        if edit.changed:
            _list_edits(result, edit, as_nodes=bundle.container(dry_run=True).can_make_nodes)
    except Refusal as error:
        refusal = as_refusal(error)
        result.refusal = {"message": str(refusal), **refusal.fields()}
    request, node, accelerators = progress.requested.request, progress.node, progress.accelerators
    if node:
        result.node = {
            "driver_version": node.driver.version,
            "cuda_version": node.cuda_version,
            "gpus": len(node.gpus),
        }
    if request and node and accelerators is not None:
        result.gpus = [_describe_accelerator(accelerator, request) for accelerator in accelerators]
        result.requirements = _describe_requirements(request, node, accelerators)
    for granted in progress.node_grants:
        result.gpus += [_describe_accelerator(one, granted.request) for one in granted.accelerators]
    return result


def _why_no_request(bundle: Bundle, progress: Progress) -> str:
    hooks = specs.items(bundle.spec, "hooks.createRuntime", dict)
    if any(specs.get(hook, "args", list)[-1:] == [HOOK_VERB] for hook in hooks):
        return "its engine has given it GPUs through CDI, which `gpu-runtime-ctl ps` shows"
    # Another's CDI spec, such as NVIDIA's, leaves no hook of ours. Nodes come as mounts under a rootless engine.
    paths = [specs.get(node, "path", str) for node in specs.items(bundle.spec, "linux.devices", dict)]
    paths += [specs.get(mount, "destination", str) for mount in specs.items(bundle.spec, "mounts", dict)]
    if "/dev/nvidiactl" in paths and not progress.requested.was_withheld:
        return (
            "its engine has given it NVIDIA's devices, as through CDI. `gpu-runtime-ctl ps` shows which GPUs"
        )
    if progress.requested.was_withheld:
        return "it asks for GPUs, but may not have them"
    if name := next((vendor.variable for vendor in VENDORS if vendor.variable in progress.env), None):
        where = " on this host" if name == AMD.variable else ""
        return f"its {name} is {quoted(progress.env[name])}, which asks for nothing{where}"
    return f"it has no {VISIBLE_DEVICES}, and asks for no GPU in any other way"


def inherit_open_files(bundle: Bundle, pid: int) -> None:
    """Writes a running container's nofile limit into its spec, which lacks one that came from the engine."""
    limits = read_text(f"/proc/{pid}/limits") or ""
    soft = "".join(limits.partition("Max open files")[2].split()[:1])
    if soft.isdigit():
        nofile = {"type": "RLIMIT_NOFILE", "soft": int(soft), "hard": int(soft)}
        rlimits = [*specs.items(bundle.spec, "process.rlimits", dict), nofile]
        bundle.spec["process"] = specs.get(bundle.spec, "process", dict) | {"rlimits": rlimits}


def find_bundle(name: str) -> tuple[str, int]:
    """Gives the bundle and the pid of the running container with this name, or with an id that starts so."""
    processes = {process.pid: process for process in list_processes() if process.mount_namespace}
    running = [container for container in find_containers(processes) if not container.is_pause]
    found = [container for container in running if name in (container.name, container.id)]
    found = found or [container for container in running if container.id.startswith(name)]
    if len(found) > 1:
        raise Refusal(
            f"{quoted(name)} stands for {len(found)} running containers: {listed(quoted(one.id) for one in found)}",
            cure="Give one of those ids.",
            code="command.ambiguous-container",
        )
    process = processes[found[0].pid] if found else None
    ref = process and RefFinder().find(process, processes.get(process.parent))
    if not ref or not ref.bundle:
        raise Refusal(
            f"{quoted(name)} is neither a bundle's directory nor the name or id of a running container"
            + ("" if is_real_root() else " of yours"),
            cure="For one that is stopped or was refused, give its variables with -e, or read the log.",
            code="command.no-container",
        )
    return ref.bundle, found[0].pid


def _describe_request(requested: Requested) -> Row | None:
    if requested.is_empty:
        return None
    request = requested.request
    return {
        "source": " and ".join(one.source.rstrip(",") for one in requested.requests) or "CDI names",
        "ids": [device_id.text for one in requested.requests for device_id in one.ids],
        "capabilities": sorted(request.capabilities) if request else [],
        "features": sorted(request.features) if request else [],
        "imex_channels": list(request.imex_channels) if request else [],
        "cdi_devices": list(requested.cdi_names),
    }


def _describe_accelerator(accelerator: Accelerator, request: Request) -> Row:
    keys = [name.lower() for name in names_of(accelerator)]
    gpu, mig = accelerator
    return {
        "asked": next(
            (device_id.text for device_id in request.ids if device_id.key in (*keys, "any")), "all"
        ),
        "vendor": request.vendor.name,
        "index": accelerator.name,
        "uuid": accelerator.uuid,
        "name": f"MIG {mig.profile} of {gpu.name}" if mig else gpu.name,
    }


def _describe_requirements(request: Request, node: Node, accelerators: tuple[Accelerator, ...]) -> list[Row]:
    """Gives a row for each requirement and kind of GPU, with the alternative that meets it, if one does."""
    rows = []
    for requirement in request.requirements:
        for subject, facts in requirement_subjects(node, accelerators).items():
            try:
                met_by = satisfying_alternative(requirement, facts)
            except Refusal:
                continue  # it is malformed, which the pipeline reports when it comes to it
            rows.append(
                {**requirement._asdict(), "subject": subject, "has": facts._asdict(), "met_by": met_by}
            )
    return rows


def _list_edits(result: Explanation, edit: SpecEdit, *, as_nodes: bool) -> None:
    """Lists what the spec and the rootfs would get. Without `as_nodes`, device nodes come as mounts."""
    edits = edit.edits
    mounts = [(mount.destination, mount.source, mount.reason) for mount in edits.mounts]
    nodes = {node.path: node for node in edits.nodes}.values()
    if as_nodes:
        result.devices = [
            {"path": node.path, "major": node.major, "minor": node.minor, "reason": node.reason}
            for node in nodes
        ]
    else:
        mounts += [(node.path, node.source, node.reason) for node in nodes]
    result.mounts = [{"destination": path, "source": source, "reason": why} for path, source, why in mounts]
    result.env = list({variable.name: variable._asdict() for variable in edits.env}.values())
    result.hooks = [{"stage": hook.stage, "path": hook.path, "reason": hook.reason} for hook in edits.hooks]
    result.groups = list(dict.fromkeys(edits.groups))
    if edit.grant:
        plan = edit.grant.decision.plan
        result.links = [link._asdict() for link in (*plan.driver_dir.links, *plan.links)]
        result.files = [
            {"path": text.path, "reason": text.reason} for text in (*plan.driver_dir.texts, *plan.texts)
        ]
        in_tree = (mount for mount in plan.driver_dir.mounts if mount in plan.driver_dir.in_tree)
        result.files += [{"path": mount.destination, "reason": mount.reason} for mount in in_tree]
        if choice := result.linker_cache:
            reason = f"lists {', '.join(plan.library_dirs)} first; by {choice['method']}: {choice['reason']}"
            result.files.append({"path": LINKER_CACHE, "reason": reason})
