from gpu_runtime.container.live import mount_view  # TRANSITIONAL: the whole file

__all__ = ["mount_view"]
