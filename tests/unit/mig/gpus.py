"""An A100 of 40 GB as the planner sees it, from the simulator's table, and a model of what NVML lets it do."""

import itertools

from gpu_runtime.node.mig.model import ComputeInstance, Engines, Instance, Partitioning, Profile
from gpu_runtime.simulator.mig import A100_40GB

PROFILES = {
    name: Profile(
        name,
        row.id,
        row.compute_slices,
        1 if name.endswith("+me") else len(row.instance_ids),
        row.memory_slices,
        tuple(row.instance_ids),
        row.memory_mib << 20,
        Engines(row.multiprocessors, *row.engines[:2], 0, *row.engines[2:]),
    )
    for name, row in A100_40GB.items()
}
EMPTY = Partitioning(True, True, True, tuple(PROFILES.values()), pci_ids=(0x20B010DE, 0x134F10DE))

_serial = itertools.count()


def after(gpu, steps):
    """Takes the steps, and fails at one that NVML would refuse."""
    inside = {instance.placement: list(instance.compute) for instance in gpu.instances}
    for action, placement, compute in steps:
        if action == "create":
            assert placement.start in placement.profile.starts
            assert not any(placement.overlaps(other) for other in inside)
            assert sum(other.profile == placement.profile for other in inside) < placement.profile.most
            inside[placement] = []
        elif action == "create-compute":
            inside[placement].append(ComputeInstance(f"MIG-{next(_serial)}", compute.slices))
            assert sum(one.slices for one in inside[placement]) <= placement.profile.slices
        elif action == "destroy-compute":
            inside[placement].remove(compute)
        else:
            assert inside.pop(placement) == []
    return gpu._replace(instances=tuple(Instance(key, tuple(value)) for key, value in inside.items()))
