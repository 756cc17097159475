"""Partitioning GPUs with MIG. A start never imports this.

    layouts ──► Wanted ─┐
                        ├─► planner ─► Steps ─► control ─► the NVML child
    control ─► Partitioning ─┘

`apply` is that route for a whole node, and `restore` takes it at boot. The DRA driver makes its own Steps.
"""
