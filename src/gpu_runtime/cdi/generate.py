"""Makes our CDI specs. Each holds the Plan for every capability, since a static file cannot see the container."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from gpu_runtime.cdi.edits import to_cdi
from gpu_runtime.cdi.schema import VERSIONS
from gpu_runtime.config.settings import Settings
from gpu_runtime.node.model import Accelerator, Node, accelerators_of
from gpu_runtime.plan.devices import (
    MIG_IDENTITIES,
    accelerator_devices,
    is_alias,
    mig_identities,
    plan_groups,
)
from gpu_runtime.plan.edits import Edits, Hook, MountEdit, bind_edit, edits_of, node_edit
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.make import make_plan
from gpu_runtime.plan.model import Device, Plan, Variable
from gpu_runtime.plan.tree import with_tree
from gpu_runtime.request.model import NVIDIA, Vendor
from gpu_runtime.request.read import request_for_everything

KIND = NVIDIA.kind
# The lowest that allows a name such as "0", and the highest that Podman 4.3 reads.
DEFAULT_VERSION = "0.5.0"
_FIRST_VERSION_WITH_GROUPS = "0.7.0"

Document = dict[str, Any]


def general_devices(node: Node) -> dict[str, list[Accelerator]]:
    """Gives the devices of the general spec: each working accelerator by index and by UUID, `all` and `none`.

    If every GPU is out of service there is no `all`. An empty one would start a container that lacks its GPUs.
    """
    working = [accelerator for accelerator in accelerators_of(node.gpus) if not accelerator.outage]
    by_index = {accelerator.name: [accelerator] for accelerator in working}
    by_uuid: dict[str, list[Accelerator]] = {}
    for accelerator in working:
        # CDI allows no slash in a name, and an old driver's MIG UUIDs have two. An AMD GPU's partitions share an id.
        if accelerator.uuid and "/" not in accelerator.uuid:
            by_uuid.setdefault(accelerator.uuid, []).append(accelerator)
    return by_index | by_uuid | ({"all": working} if working else {}) | {"none": []}


def make_spec(
    node: Node,
    settings: Settings,
    devices: Mapping[str, list[Accelerator]],
    hook_command: list[str],
    *,
    vendor: Vendor = NVIDIA,
    kind: str = "",
    version: str = DEFAULT_VERSION,
    extra: Mapping[str, Edits] | None = None,
) -> Document:
    """Makes a spec in which each name of `devices` stands for those accelerators, and all share the driver.

    `extra` has further edits for some of the names, such as those of a claim's configuration.
    """
    request = request_for_everything("CDI", settings)
    with_groups = settings.device_groups and VERSIONS.index(version) >= VERSIONS.index(
        _FIRST_VERSION_WITH_GROUPS
    )

    void = Edits(env=(Variable(vendor.variable, "void", "keeps the wrapper from adding the image's `all`"),))

    # Sockets come and go, as may a whole driver. A missing source would fail every container, so the hook mounts those.
    driver = node.driver._replace(libraries=(), files=()) if node.driver.moves else node.driver
    plan = make_plan(request, (), node._replace(driver=driver, services=()), Image(), settings)
    common = void.append(node_edits(plan.devices, with_groups=with_groups))
    if not vendor.only_nodes:
        migs = sorted(
            mig_identities(node, (one for accelerators in devices.values() for one in accelerators))
        )
        env = ("LC_ALL=C.UTF-8", *([f"{MIG_IDENTITIES}={' '.join(migs)}"] if migs else []))
        hook = Hook("createRuntime", hook_command[0], tuple(hook_command), env)
        common = common.append(Edits(mounts=_driver_mounts(with_tree(plan, node, settings)), hooks=(hook,)))

    own = {}
    for name, accelerators in devices.items():
        found = (device for one in accelerators for device in accelerator_devices(request, node, one))
        edits = node_edits(found, with_groups=with_groups).append((extra or {}).get(name, Edits()))
        own[name] = edits if any(edits) else void  # CDI allows no device without edits
    return spec_of(kind or vendor.kind, own, common, version)


def _driver_mounts(plan: Plan) -> tuple[MountEdit, ...]:
    """Mounts a kept driver's tree, or else each file on a tmpfs, to which the hook adds the links."""
    directory = plan.driver_dir
    if not directory.tree:
        tmpfs = MountEdit("tmpfs", directory.path, "tmpfs", ("nosuid", "nodev", "mode=755", "size=1m"))
        return edits_of(plan, tmpfs, ()).mounts
    # The tree has libcuda too. But a reader tells which driver a spec is for by the name of that mount's file.
    libcuda = [
        mount for mount in directory.mounts if mount in directory.in_tree and "/libcuda.so." in mount.source
    ]
    return (*edits_of(plan, bind_edit(directory.tree), ()).mounts, *map(bind_edit, libcuda))


def node_edits(devices: Iterable[Device], *, with_groups: bool = False) -> Edits:
    """Gives the edits for some of the driver's nodes, as a CDI spec should have them.

    They have no owner, so the engine gives each to the container's user, who then needs no group. The
    /dev/dri/by-path aliases are left to the hook, which can see whether a volume is in their way.
    """
    unique = tuple({device.node.path: device for device in devices if not is_alias(device)}.values())
    nodes = (
        node_edit(device)._replace(uid=None, gid=(device.node.gid or None) if with_groups else None)
        for device in unique
    )
    return Edits(nodes=tuple(nodes), groups=plan_groups(unique) if with_groups else ())


def spec_of(
    kind: str, devices: Mapping[str, Edits], common: Edits | None = None, version: str = DEFAULT_VERSION
) -> Document:
    """Spells a whole spec. `common` comes with any of its devices."""
    entries = [{"name": name, "containerEdits": to_cdi(edits)} for name, edits in devices.items()]
    spec: Document = {"cdiVersion": version, "kind": kind, "devices": entries}
    return spec | ({"containerEdits": to_cdi(common)} if common else {})


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Readers disagree on which plain scalars are numbers: to some, 0:1 is one.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if data[:1].isdigit() else None)

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def encode_spec(spec: Document, encoding: str) -> bytes:
    """Gives the bytes of a spec's file. `encoding` is json or yaml."""
    if encoding == "json":
        return json.dumps(spec, indent=2).encode() + b"\n"
    return yaml.dump(spec, Dumper=_Dumper, sort_keys=False, width=1000).encode()
