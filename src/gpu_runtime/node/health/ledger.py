# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.health.faults import Fault, FaultStore

__all__ = ["Fault", "FaultStore"]
