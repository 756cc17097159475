"""What the kubelet's device checkpoint says that a container was allocated."""

from __future__ import annotations

import binascii

from gpu_runtime.base import fastjson
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.request import protobuf
from gpu_runtime.request.features import IMEX_VARIABLE
from gpu_runtime.request.ids import id_key
from gpu_runtime.request.sources import MOUNT_DIR, VISIBLE_DEVICES

# The numbers of the fields of the device plugin API's ContainerAllocateResponse.
_ENVS, _MOUNTS, _ANNOTATIONS, _CDI_DEVICES = 1, 2, 4, 5
_UUID_LENGTH = 40


class Allocation(NamedTuple):
    """What a device plugin gave to one container."""

    ids: tuple[str, ...] = ()
    """Each GPU and MIG device, by its UUID where the checkpoint has that."""
    other_names: frozenset[str] = frozenset()
    """The ids and CDI names by which the device plugin itself asked for them."""
    imex_channels: frozenset[str] = frozenset()


def uuid_of(device_id: str) -> str | None:
    """Gives the UUID in a plugin's device id, which for a shared GPU is followed by ::N, or None if it has none."""
    uuid = device_id.partition("::")[0]
    return uuid if len(uuid) >= _UUID_LENGTH and (id_key(uuid) or "").startswith(("gpu-", "mig-")) else None


class _Entry(NamedTuple):
    """The checkpoint's record of one resource of one container."""

    pod_uid: str
    container: str
    uuids: list[str]
    response: bytes
    """The plugin's answer to Allocate, as protobuf."""


def parse_allocation(checkpoint: bytes, pod_uid: str, container: str) -> Allocation:
    """Reads a container's allocation or, with no container named, its pod's. Raises ValueError."""
    ids: list[str] = []
    names: list[str] = []
    for entry in _entries(checkpoint):
        if entry.pod_uid == pod_uid and container in ("", entry.container):
            asked = _names_in(entry.response)
            # Some plugins have ids of their own, and name the GPUs only in their answer.
            ids += entry.uuids or [name for name in asked if name == "all" or id_key(name)]
            names += asked
    channels = (name.removeprefix("imex/") for name in names if name.startswith("imex/"))
    return Allocation(tuple(dict.fromkeys(ids)), frozenset(names), frozenset(channels))


def uuids_by_pod(checkpoint: bytes) -> dict[str, set[str]]:
    """Reads the UUIDs of every pod's devices, in lower case, by the pod's UID. Raises ValueError."""
    found: dict[str, set[str]] = {}
    for entry in _entries(checkpoint):
        uuids = entry.uuids or _uuids_in(_names_in(entry.response))
        found.setdefault(entry.pod_uid, set()).update(map(str.lower, uuids))
    return found


def _entries(checkpoint: bytes) -> list[_Entry]:
    try:
        return [
            _Entry(
                str(entry["PodUID"]),
                entry["ContainerName"],
                _uuids_in(entry["DeviceIDs"]),
                binascii.a2b_base64(entry.get("AllocResp") or ""),
            )
            for entry in fastjson.loads(checkpoint)["Data"]["PodDeviceEntries"] or ()
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it does not have the form of a device checkpoint") from error


def _uuids_in(ids: dict[str, list[str]] | list[str] | None) -> list[str]:
    """Picks the UUIDs out of a list of ids, which kubelets since 1.20 group by NUMA node."""
    devices = [device for group in ids.values() for device in group] if isinstance(ids, dict) else ids or []
    return sorted(filter(None, map(uuid_of, devices)))


def _names_in(response: bytes) -> list[str]:
    """Lists the ids and CDI names that the plugin's answer asks for, by any of its strategies."""
    env, annotations = protobuf.mapping(response, _ENVS), protobuf.mapping(response, _ANNOTATIONS)
    # The first field of a Mount is its path in the container, and that of a CDIDevice is its name.
    paths = (protobuf.text(mount, 1) for mount in protobuf.parts(response, _MOUNTS))
    return [
        *filter(None, env.get(VISIBLE_DEVICES, "").split(",")),
        *(f"imex/{channel}" for channel in env.get(IMEX_VARIABLE, "").split(",") if channel),
        *(path.removeprefix(MOUNT_DIR + "/") for path in paths if path.startswith(MOUNT_DIR + "/")),
        *(name for value in annotations.values() for name in value.split(",") if "=" in name),
        *(protobuf.text(device, 1) for device in protobuf.parts(response, _CDI_DEVICES)),
    ]
