from gpu_runtime.container.live import mount_driver, place_nodes  # TRANSITIONAL: the whole file

__all__ = ["mount_driver", "place_nodes"]
