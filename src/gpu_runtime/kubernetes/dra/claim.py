"""Reads what a ResourceClaim was allocated. Pure."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.kubernetes.dra.names import DRIVER


class Reference(NamedTuple):
    """All that the kubelet says of a claim."""

    namespace: str
    name: str
    uid: str


class Result(NamedTuple):
    request: str
    """With its subrequest, if it has one: request/subrequest."""
    device: str
    admin: bool


class Setting(NamedTuple):
    """One entry of opaque configuration."""

    requests: tuple[str, ...]
    parameters: object


class Allocation(NamedTuple):
    results: tuple[Result, ...]
    settings: tuple[Setting, ...] = ()
    """The weakest first."""


def read_allocation(claim: dict[str, Any], reference: Reference, pool: str) -> Allocation:
    """Only this driver's part of it."""
    if claim["metadata"]["uid"] != reference.uid:
        raise Refusal(
            f"the claim {reference.uid} has been replaced by another of its name. Create the pod again."
        )
    allocation = (claim.get("status") or {}).get("allocation")
    if not allocation:
        raise Refusal("the claim is not allocated. Let the scheduler place the pod: do not set its nodeName.")
    devices = allocation.get("devices") or {}
    ours = [each for each in devices.get("results") or () if each["driver"] == DRIVER]
    if foreign := [each["pool"] for each in ours if each["pool"] != pool]:
        raise Refusal(
            f"the claim has a device of the node {quoted(foreign[0])}, but this driver serves {pool}. "
            "Check its --node-name."
        )
    entries = [
        each for each in devices.get("config") or () if (each.get("opaque") or {}).get("driver") == DRIVER
    ]
    entries.sort(key=lambda each: each.get("source") == "FromClaim")
    return Allocation(
        tuple(Result(each["request"], each["device"], bool(each.get("adminAccess"))) for each in ours),
        tuple(
            Setting(tuple(each.get("requests") or ()), each["opaque"].get("parameters")) for each in entries
        ),
    )
