"""What counts as a fault, and for how long."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpu_runtime.base.versions import is_number

# A program's own errors, after which the GPU serves the next program.
HARMLESS_XIDS = frozenset([13, 31, 43, 45, 68, 109])

FALLEN_OFF_THE_BUS = 79
# No fault in itself: it announces each change of the driver's verdict, also back to none.
RECOVERY_ACTION_CHANGED = 154
QUIET_PERIOD = 60

# The GPU may go on answering NVML after these, but needs a reset.
FATAL_XIDS = {
    48: "double-bit ECC error",
    62: "internal microcontroller halt",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
    143: "initialization error",
}


def describe_xid(xid: int) -> str:
    return f"XID {xid} ({FATAL_XIDS[xid]})" if xid in FATAL_XIDS else f"XID {xid}"


class Policy(NamedTuple):
    """The operator's choices. `disabled` and `enabled` hold XIDs as text, or the words `all` and `xids`."""

    quiet_period: float
    """The seconds for which a transient fault must not recur before it ends."""
    poll_interval: float
    disabled: frozenset[str] = frozenset()
    enabled: frozenset[str] = frozenset()

    @property
    def is_off(self) -> bool:
        return "all" in self.disabled and not self.enabled

    def counts(self, xid: int) -> bool:
        """Whether an XID makes its device unhealthy. Enabling one outweighs all else."""
        names = {str(xid), "all", "xids"}
        is_harmless = xid in HARMLESS_XIDS or xid == RECOVERY_ACTION_CHANGED
        return bool(names & self.enabled) or not (names & self.disabled or is_harmless)


def read_policy(
    environment: Mapping[str, str], quiet_period: float = QUIET_PERIOD, poll_interval: float = 1
) -> Policy:
    """Reads the two variables of NVIDIA's plugin. As there, an item that means nothing is ignored."""

    def items(variable: str) -> frozenset[str]:
        words = {word.strip() for word in environment.get(variable, "").lower().split(",")}
        xids = {str(int(word)) for word in words if is_number(word)}
        return frozenset(xids | (words & {"all", "xids"}))

    return Policy(
        quiet_period, poll_interval, items("DP_DISABLE_HEALTHCHECKS"), items("DP_ENABLE_HEALTHCHECKS")
    )
