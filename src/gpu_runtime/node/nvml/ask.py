# TRANSITIONAL: this file. Use node.nvml.client.ask_about_each("details", ...).
from typing import Any

from gpu_runtime.node.nvml import client


def ask_about_each(_: str, libraries: list[str], uuids: list[str], timeout: float) -> dict[str, Any]:
    return client.ask_about_each("details", libraries, uuids, timeout)
