# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.health.faults import FaultFile as Memory
from gpu_runtime.node.health.faults import boot_id

__all__ = ["Memory", "boot_id"]
