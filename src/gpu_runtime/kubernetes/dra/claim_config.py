"""A claim's opaque configuration: which entry counts for each device, and how it is applied and undone.

The form is that of NVIDIA's driver. Its one subject is how a device is shared, and `STRATEGIES` holds the
ways that we honour.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from voluptuous import Required

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config.validation import Validator, check, one_of, table
from gpu_runtime.kubernetes.common.claims import (
    AllocationResult,
    ClaimAllocation,
    ClaimRef,
    OpaqueConfig,
    Parameters,
    PreparedClaim,
)
from gpu_runtime.node.model import Accelerator
from gpu_runtime.plan.edits import Edits

_GPU_KIND, _MIG_KIND = "GpuConfig", "MigDeviceConfig"


class Strategy(NamedTuple):
    """One value of sharing.strategy. Both steps may be repeated, and may follow a crash halfway through either."""

    apply: Callable[[ClaimRef, Accelerator, Parameters], Edits]
    """Sets a device up, and gives what its containers need beyond the device. It runs for each writing of the spec."""
    undo: Callable[[ClaimRef, str, Parameters], None]
    """Puts back the device with that UUID, which may have gone."""


STRATEGIES = {
    # A GPU time-slices by itself, and only its default interval is accepted, so nothing has to change.
    "TimeSlicing": Strategy(apply=lambda *_: Edits(), undo=lambda *_: None),
}


def choose_configs(
    allocation: ClaimAllocation, accelerators: Mapping[str, Accelerator]
) -> dict[str, Parameters]:
    """Gives the configuration of each device that has one, by name, and refuses what cannot be honoured."""
    chosen = {}
    for result in allocation.results:
        if parameters := _last_that_applies(allocation.configs, result, accelerators[result.device]):
            _strategy_of(parameters)
            chosen[result.device] = parameters
    return chosen


def apply_configs(record: PreparedClaim, accelerators: Mapping[str, Accelerator]) -> dict[str, Edits]:
    """Applies a claim's configuration, and gives the edits for each device. The record must be stored already."""
    return {
        device: _strategy_of(parameters).apply(record.claim, accelerators[device], parameters)
        for device, parameters in record.configs.items()
    }


def undo_configs(record: PreparedClaim) -> None:
    """Undoes whatever `apply_configs` may have done for this record."""
    for device, parameters in reversed(record.configs.items()):
        _strategy_of(parameters).undo(record.claim, record.uuids[device], parameters)


def _last_that_applies(
    configs: tuple[OpaqueConfig, ...], result: AllocationResult, accelerator: Accelerator
) -> Parameters | None:
    """Picks one device's entry. Nothing is merged, and an entry for all requests skips the other kind of device."""
    kind, winner = _MIG_KIND if accelerator.mig else _GPU_KIND, None
    for config in configs:
        names_request = result.request in config.requests or result.main_request in config.requests
        if config.requests and not names_request:
            continue
        parameters = _read_parameters(config.parameters)
        if parameters["kind"] == kind:
            winner = parameters
        elif names_request:
            raise _unsupported(
                f"gives a {parameters['kind']} to the request {result.request}, which was allocated "
                f"{'a MIG device' if accelerator.mig else 'a whole GPU'}",
                f"Use a {kind}.",
            )
    return winner


def _section(fields: Mapping[str, Any]) -> Validator:
    """Accepts an object with no other keys than these, or null, which is as good as an empty one."""
    validator = table(fields)
    return lambda value: validator({} if value is None else value)


_TYPE: dict[Any, Any] = {
    Required("apiVersion"): one_of("resource.nvidia.com/v1beta1"),
    Required("kind"): one_of(_GPU_KIND, _MIG_KIND),
}
_MIG_SHARING: dict[str, Any] = {"strategy": object, "mpsConfig": object}
_SHARING = {
    _MIG_KIND: _section(_MIG_SHARING),
    _GPU_KIND: _section(_MIG_SHARING | {"timeSlicingConfig": _section({"interval": object})}),
}


def _read_parameters(value: object) -> Parameters:
    """Checks an entry's outermost keys. Its type comes first, since another type explains any unknown key."""
    typed = _checked(value, table(_TYPE, allow_unknown=True), "parameters")
    return _checked(typed, table(_TYPE | {"sharing": object}), "parameters")


def _strategy_of(parameters: object) -> Strategy:
    """Refuses an entry whose sharing is not honoured, and otherwise gives its strategy."""
    entry = _read_parameters(parameters)
    sharing = _checked(entry.get("sharing"), _SHARING[entry["kind"]], "sharing")
    strategy = str(sharing.get("strategy", "TimeSlicing"))
    cure = "Remove sharing: containers and pods that refer to one claim share its GPUs by time-slicing."
    if strategy == "MPS" or sharing.get("mpsConfig") is not None:
        raise _unsupported("asks for MPS, which is not supported yet", cure)
    if strategy not in STRATEGIES:
        raise _unsupported(f"has the unknown sharing.strategy {quoted(strategy)}", cure)
    if (interval := sharing.get("timeSlicingConfig", {}).get("interval")) not in (None, "Default"):
        cause = f"asks for the time-slicing interval {quoted(str(interval))}, which is not supported yet"
        raise _unsupported(cause, "Use Default.")
    return STRATEGIES[strategy]


def _checked(value: object, validator: Validator, where: str) -> dict[str, Any]:
    try:
        return dict(check(value, validator, where))
    except ValueError as error:
        raise _unsupported(f"is not valid: {error}", "Correct it, or remove it.") from error


def _unsupported(cause: str, cure: str) -> Refusal:
    cause = f"the opaque configuration of the claim or its class {cause}"
    return Refusal(cause, cure=cure, code="kubernetes.bad-claim-config")
