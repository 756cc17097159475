# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.driver.snapshot import free_snapshots as free_kept
from gpu_runtime.node.driver.snapshot import keep_driver

__all__ = ["free_kept", "keep_driver"]
