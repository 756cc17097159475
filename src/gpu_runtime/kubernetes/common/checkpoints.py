"""Reads which devices each container was allocated from the kubelet's files, for where gRPC is not installed."""

from __future__ import annotations

import json
import os
from collections import defaultdict

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.claims import ClaimStore
from gpu_runtime.kubernetes.common.names import GPU_DRA
from gpu_runtime.kubernetes.common.podresources import Resources
from gpu_runtime.linux import files
from gpu_runtime.request.allocation import parse_allocation, uuid_of


def read_resources(
    kubelet_root_dir: str, device_checkpoint: str, containers: set[tuple[str, str]]
) -> dict[tuple[str, str], Resources]:
    """Gives what each of the containers has, by its pod's UID and its name.

    The kubelet records a claim's pods but not their containers, so a claim counts for its whole pod.
    """
    path = kubelet_root_dir
    try:
        os.listdir(path)  # or a wrong directory would look like one with no claims
        path = os.path.join(kubelet_root_dir, "dra_manager_state")
        claimed = _claimed_by_pod(_read_if_there(path), kubelet_root_dir)
        path = device_checkpoint
        checkpoint = _read_if_there(path)
        found = {}
        for uid, name in containers:
            ids = () if checkpoint is None else parse_allocation(checkpoint, uid, name).ids
            uuids = [*map(uuid_of, ids), *claimed.get(uid, ())]
            found[uid, name] = Resources(frozenset(uuid.lower() for uuid in uuids if uuid), None in uuids)
    except (OSError, ValueError) as error:
        raise Refusal(
            f"cannot read the kubelet's allocations in {path}: {reason(error).removeprefix(f'{path}: ')}",
            cure="Run as root, and check kubernetes.root-dir and kubernetes.checkpoint.",
            code="kubernetes.unreadable-allocations",
        ) from error
    return found


def _read_if_there(path: str) -> bytes | None:
    try:
        return files.read_bytes(path, limits.SPEC_BYTES)
    except FileNotFoundError:
        return None


def _claimed_by_pod(checkpoint: bytes | None, kubelet_root_dir: str) -> dict[str, list[str | None]]:
    """Lists the UUIDs of each pod's claims, with None for a claim of which our driver has no record.

    The format is that of the kubelet's pkg/kubelet/cm/dra/state: JSON, in a string within JSON.
    """
    if checkpoint is None:
        return {}
    records = {record.claim.uid: record for record in ClaimStore(GPU_DRA, kubelet_root_dir).read_all()}
    claimed: dict[str, list[str | None]] = defaultdict(list)
    try:
        for claim in json.loads(json.loads(checkpoint)["Data"]).get("ClaimInfoStateList") or ():
            if GPU_DRA.driver in (claim["DriverState"] or ()):
                record = records.get(claim["ClaimUID"])
                for pod_uid in claim["PodUIDs"] or ():
                    claimed[pod_uid] += record.uuids.values() if record else [None]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("it does not have the form of a DRA checkpoint") from error
    return claimed
