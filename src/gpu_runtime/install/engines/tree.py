from gpu_runtime.install.engines.keypath import Table, get  # TRANSITIONAL: doctor

__all__ = ["Table", "get"]
