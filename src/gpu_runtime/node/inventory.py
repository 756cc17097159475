# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.cache import load_driver

__all__ = ["load_driver"]
