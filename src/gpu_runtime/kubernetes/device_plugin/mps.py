"""MPS in the plugin: a daemon for each shared GPU, which gives each replica an equal part of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.mps.orders import PIPE_VARIABLE, MpsRoot, Order
from gpu_runtime.kubernetes.common.names import DEVICE_PLUGIN
from gpu_runtime.kubernetes.device_plugin.resources import DevicesById, is_replica
from gpu_runtime.node.model import Accelerator, Gpu
from gpu_runtime.rpc import deviceplugin_pb2 as api


def orders_for(resources: Mapping[str, DevicesById]) -> dict[str, Order]:
    """Gives the order of each working GPU with replicas, by its UUID. The shares are rounded down, as NVIDIA's are."""
    replicas = [
        device
        for devices in resources.values()
        for key, device in devices.items()
        if is_replica(key) and not device.gpu.fault
    ]
    memory = {device.uuid: device.gpu.memory >> 20 for device in replicas}
    return {
        uuid: Order(
            DEVICE_PLUGIN, (uuid,), thread_percentage=100 // count, memory_mib=(memory[uuid] // count,)
        )
        for uuid, count in Counter(device.uuid for device in replicas).items()
    }


def keep_orders(root: MpsRoot, orders: Mapping[str, Order], gpus: Sequence[Gpu] = ()) -> None:
    """Makes these the plugin's only orders, but for those of `gpus` that have failed.

    Such a GPU may only have been slow to answer, and may not have told its UUID. Its pods keep their daemon.
    """
    working = {gpu.uuid for gpu in gpus if not gpu.fault}
    for name in root.orders_of(DEVICE_PLUGIN).keys() - orders.keys():
        if name in working or not any(gpu.fault for gpu in gpus):
            root.withdraw(name)
    for name, order in orders.items():
        root.place(name, order)


def connect(
    response: api.ContainerAllocateResponse, root: MpsRoot, resource: str, accelerators: Sequence[Accelerator]
) -> None:
    """Gives a container its GPU's daemon, at the paths that NVIDIA's plugin uses."""
    if len(accelerators) > 1:
        raise Refusal(
            f"the container was allocated {resource} on {len(accelerators)} GPUs, but with MPS it can use only one",
            cure="Ask for 1.",
            code="kubernetes.too-many-replicas",
        )
    name, pipe = accelerators[0].uuid, f"/mps/{resource}/pipe"
    response.envs[PIPE_VARIABLE] = pipe
    response.mounts.append(api.Mount(container_path=pipe, host_path=root.pipe_on_host(name)))
    response.mounts.append(api.Mount(container_path="/dev/shm", host_path=root.shm_on_host(name)))
