# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.platforms.nvidia_linux import find_services

__all__ = ["find_services"]
