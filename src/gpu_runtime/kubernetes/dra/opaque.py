"""Checks a claim's opaque configuration. Only what leaves the GPU as it is can be honoured. Pure."""

from __future__ import annotations

from typing import Any

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.kubernetes.dra.claim import Result, Setting

_API_VERSION = "resource.nvidia.com/v1beta1"
_GPU, _MIG = "GpuConfig", "MigDeviceConfig"


def check_settings(settings: tuple[Setting, ...], result: Result, *, is_mig: bool) -> None:
    """The last entry that applies to a device wins, and nothing is merged."""
    fitting, winner = _MIG if is_mig else _GPU, {}
    for setting in settings:
        named = bool({result.request, result.request.partition("/")[0]} & set(setting.requests))
        if setting.requests and not named:
            continue
        parameters = _parameters(setting.parameters)
        if parameters["kind"] == fitting:
            winner = parameters
        elif named:
            raise _unsupported(
                f"gives a {parameters['kind']} to the request {result.request}, which was allocated "
                f"{'a MIG device' if is_mig else 'a whole GPU'}",
                f"Use a {fitting}",
            )
    _check_sharing(winner.get("sharing"), is_mig)


def _parameters(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or value.get("apiVersion") != _API_VERSION:
        raise _unsupported(f"does not have the apiVersion {_API_VERSION}", "Correct it, or remove it")
    if value.get("kind") not in (_GPU, _MIG):
        kind = quoted(str(value.get("kind")))
        raise _unsupported(f"has the kind {kind}, which is not supported", f"Use {_GPU} or {_MIG}")
    return _section(value, "parameters", "apiVersion", "kind", "sharing")


def _check_sharing(value: object, is_mig: bool) -> None:
    cure = "Remove sharing: containers and pods that refer to one claim share its GPUs by time-slicing"
    sharing = _section(value, "sharing", "strategy", "mpsConfig", *(() if is_mig else ("timeSlicingConfig",)))
    strategy = sharing.get("strategy", "TimeSlicing")
    if strategy == "MPS" or sharing.get("mpsConfig") is not None:
        raise _unsupported("asks for MPS, which is not supported yet", cure)
    if strategy != "TimeSlicing":
        raise _unsupported(f"has the unknown sharing.strategy {quoted(str(strategy))}", cure)
    slicing = _section(sharing.get("timeSlicingConfig"), "sharing.timeSlicingConfig", "interval")
    if slicing.get("interval") not in (None, "Default"):
        interval = quoted(str(slicing["interval"]))
        raise _unsupported(
            f"asks for the time-slicing interval {interval}, which is not supported yet", "Use Default"
        )


def _section(value: object, place: str, *keys: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise _unsupported(f"has a {place} that is not an object", "Correct it, or remove it")
    if unknown := [key for key in value if key not in keys]:
        raise _unsupported(f"has the unknown field {quoted(unknown[0])} in {place}", "Remove it")
    return value


def _unsupported(cause: str, cure: str) -> Refusal:
    return Refusal(f"the opaque configuration of the claim or its class {cause}. {cure}.")
