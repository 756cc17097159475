"""What the kubelet's device checkpoint says that a container was allocated."""

from __future__ import annotations

import binascii

from gpu_runtime.base import fastjson
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.request import protobuf as wire
from gpu_runtime.request.features import IMEX_VARIABLE
from gpu_runtime.request.ids import id_key
from gpu_runtime.request.sources import MOUNT_DIR, VISIBLE_DEVICES

# The fields of a ContainerAllocateResponse.
_ENVS, _MOUNTS, _ANNOTATIONS, _CDI_DEVICES = 1, 2, 4, 5
_UUID_LENGTH = 40
_MALFORMED = "it does not have the form of a device checkpoint"


class Allocation(NamedTuple):
    ids: tuple[str, ...] = ()
    """Each GPU and MIG device, by its UUID where the checkpoint has that."""
    other_names: frozenset[str] = frozenset()
    """The ids and CDI names by which the device plugin itself asked for them."""
    imex_channels: frozenset[str] = frozenset()


def uuid_of(device_id: str) -> str | None:
    """A plugin's id is a UUID, and for a replica then ::N."""
    uuid = device_id.partition("::")[0]
    return uuid if len(uuid) >= _UUID_LENGTH and (id_key(uuid) or "").startswith(("gpu-", "mig-")) else None


def parse_allocation(checkpoint: bytes, pod_uid: str, container: str) -> Allocation:
    """With no container's name, that of the whole pod. Raises ValueError if it is no checkpoint."""
    ids: list[str] = []
    names: list[str] = []
    try:
        for entry in fastjson.loads(checkpoint)["Data"]["PodDeviceEntries"] or ():
            if entry["PodUID"] != pod_uid or container not in ("", entry["ContainerName"]):
                continue
            asked = _names_in(binascii.a2b_base64(entry.get("AllocResp") or ""))
            # Some plugins have ids of their own, and name the GPUs only in their answer.
            ids += _uuids_in(entry["DeviceIDs"]) or [each for each in asked if each == "all" or id_key(each)]
            names += asked
    except (LookupError, TypeError, AttributeError):
        raise ValueError(_MALFORMED) from None
    channels = (name.removeprefix("imex/") for name in names if name.startswith("imex/"))
    return Allocation(tuple(dict.fromkeys(ids)), frozenset(names), frozenset(channels))


def uuids_by_pod(checkpoint: bytes) -> dict[str, set[str]]:
    """In lower case, by the pod's UID. Raises ValueError if it is no checkpoint."""
    found: dict[str, set[str]] = {}
    try:
        for entry in fastjson.loads(checkpoint)["Data"]["PodDeviceEntries"] or ():
            asked = _names_in(binascii.a2b_base64(entry.get("AllocResp") or ""))
            uuids = _uuids_in(entry["DeviceIDs"]) or _uuids_in(asked)
            found.setdefault(str(entry["PodUID"]), set()).update(map(str.lower, uuids))
    except (LookupError, TypeError, AttributeError):
        raise ValueError(_MALFORMED) from None
    return found


def _uuids_in(ids: dict[str, list[str]] | list[str] | None) -> list[str]:
    """Kubelets since 1.20 group the ids by NUMA node."""
    devices = [each for group in ids.values() for each in group] if isinstance(ids, dict) else ids or []
    return sorted(filter(None, map(uuid_of, devices)))


def _names_in(response: bytes) -> list[str]:
    env = wire.mapping(response, _ENVS)
    paths = (wire.text(each, 1) for each in wire.parts(response, _MOUNTS))
    return [
        *filter(None, env.get(VISIBLE_DEVICES, "").split(",")),
        *(f"imex/{each}" for each in env.get(IMEX_VARIABLE, "").split(",") if each),
        *(path[len(MOUNT_DIR) + 1 :] for path in paths if path.startswith(MOUNT_DIR + "/")),
        *(
            name
            for value in wire.mapping(response, _ANNOTATIONS).values()
            for name in value.split(",")
            if "=" in name
        ),
        *(wire.text(each, 1) for each in wire.parts(response, _CDI_DEVICES)),
    ]
