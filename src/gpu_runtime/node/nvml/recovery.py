"""The driver's verdict on a GPU: what it needs before it can work again. Only the NVML child imports this module."""

from __future__ import annotations

from typing import Any

import pynvml

# From nvml.h: NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, new in CUDA 12.8's, and the two fields of 12.6 that it
# replaces, NVML_FI_DEV_RESET_STATUS and NVML_FI_DEV_DRAIN_AND_RESET_STATUS. Older bindings lack the names.
_FIELDS = [230, 226, 227]
_RESET, _DRAIN_AND_RESET = 1, 4
# By nvmlDeviceGpuRecoveryAction_t. Recovering an IMEX domain concerns only memory that is shared between nodes.
_NEEDS = {
    0: "",
    _RESET: "a reset",
    2: "a reboot",
    3: "an end to its peer-to-peer traffic",
    _DRAIN_AND_RESET: "a reset once its work has ended",
    5: "",
    6: "a reset of its bus",
    7: "a reboot of the whole system",
}


def read_verdict(handle: Any) -> str | None:
    """Says what the driver asks for, or gives "" for nothing, or None if this driver or GPU has no verdicts."""
    values = pynvml.nvmlDeviceGetFieldValues(handle, _FIELDS)
    # On the little-endian machines that we run on, this member suits whichever type of integer was given.
    action, reset, drain = (None if value.nvmlReturn else value.value.uiVal for value in values)
    if action is None:
        if reset is None:
            return None
        action = _RESET if reset else _DRAIN_AND_RESET if drain else 0
    need = _NEEDS.get(action, f"recovery action {action}")
    return need and f"the driver asks for {need}"
