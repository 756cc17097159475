"""What a service has to offer, in the terms that its reports and its metrics share."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.node.model import Accelerator


class Listed(NamedTuple):
    """An accelerator that a service offers while it is healthy."""

    accelerator: Accelerator
    resource: str
    """The extended resource, or the device class."""
    device: str = ""
    """Its name in a ResourceSlice."""
    replicas: int = 1


class Outage(NamedTuple):
    """Why a service offers nothing at all."""

    code: str
    """A Refusal's."""
    message: str

    @property
    def reason(self) -> str:
        """The word for it in an Event or a condition."""
        return _REASONS.get(self.code.partition(".")[0], "NothingToOffer")


NOTHING_TO_OFFER = "kubernetes.nothing-to-offer"
# By the step that refused.
_REASONS = {"node": "DriverUnusable", "configuration": "InvalidConfiguration", "runtime": "RuntimeMissing"}
