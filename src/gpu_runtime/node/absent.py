# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.modules import no_driver
from gpu_runtime.node.platforms import unsupported_platform
from gpu_runtime.node.procfs import pci_drivers

__all__ = ["no_driver", "pci_drivers", "unsupported_platform"]
