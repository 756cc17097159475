"""The queries that read and change a GPU's MIG mode and instances. Only the child imports this module."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from gpu_runtime.node.nvml.calls import Question, Send, handle_of, mig_handles, optional

_MOST_PROFILES = 64
_MOST_ITEMS = 64  # placements of a profile, or instances of it
# In the order of `mig.model.Engines`.
_ENGINES = ("multiprocessor", "copyEngine", "decoder", "encoder", "jpeg", "ofa")


def _profiles(ask: Callable[[int], Any]) -> Iterator[Any]:
    """Enumerates profiles as nvml.h says to: upwards from 0, until the argument is invalid."""
    for index in range(_MOST_PROFILES):
        try:
            yield ask(index)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                return
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise


def _listed(call: Callable[..., object], item: Any, *arguments: object) -> list[Any]:
    """Makes one of the calls that fill an array and a count."""
    array, count = (item * _MOST_ITEMS)(), ctypes.c_uint(_MOST_ITEMS)
    call(*arguments, array, ctypes.byref(count))
    return list(array[: count.value])


def _instances(handle: Any, profile_id: int) -> list[tuple[Any, Any]]:
    """Lists the handle and the description of each GPU instance of a profile, bare ones too."""
    found = _listed(pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t, handle, profile_id)
    return [(instance, pynvml.nvmlGpuInstanceGetInfo(instance)) for instance in found]


def read_partitioning(handle: Any, _: Question) -> dict[str, Any]:
    """Gives the fields of a `Partitioning`."""
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    modes = optional(lambda: pynvml.nvmlDeviceGetMigMode(handle), None)
    answer: dict[str, Any] = {"pci_ids": [pci.pciDeviceId, pci.pciSubSystemId], "modes": modes}
    if modes is None:
        return answer
    processes: list[Any] = optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle), [])
    devices = [_describe_device(mig, processes) for mig in mig_handles(handle).values()] if modes[0] else []
    profiles = list(_profiles(lambda index: pynvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, index)))
    return answer | {
        "architecture": optional(lambda: pynvml.nvmlDeviceGetArchitecture(handle), 0),
        "pids": [process.pid for process in processes],
        "profiles": [_describe_profile(handle, profile) for profile in profiles],
        "instances": [
            {"profile": profile.id, "start": info.placement.start, "id": info.id}
            for profile in (profiles if modes[0] else ())
            for _, info in _instances(handle, profile.id)
        ],
        "devices": list({device["uuid"]: device for device in devices}.values()),
    }


def _describe_profile(handle: Any, profile: Any) -> dict[str, Any]:
    call, item = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements, pynvml.c_nvmlGpuInstancePlacement_t
    placements = _listed(call, item, handle, profile.id)
    return {
        "name": profile.name.removeprefix("MIG "),
        "id": profile.id,
        "slices": profile.sliceCount,
        "most": profile.instanceCount,
        "size": max((placement.size for placement in placements), default=0),
        "starts": [placement.start for placement in placements],
        "memory": profile.memorySizeMB << 20,
        "engines": [getattr(profile, f"{name}Count") for name in _ENGINES],
    }


def _ids_of(mig: Any) -> tuple[int, int]:
    return pynvml.nvmlDeviceGetGpuInstanceId(mig), pynvml.nvmlDeviceGetComputeInstanceId(mig)


def _describe_device(mig: Any, processes: list[Any]) -> dict[str, Any]:
    ids = _ids_of(mig)
    return {
        "instance": ids[0],
        "uuid": pynvml.nvmlDeviceGetUUID(mig),
        "slices": pynvml.nvmlDeviceGetAttributes(mig).computeInstanceSliceCount,
        "pids": [one.pid for one in processes if (one.gpuInstanceId, one.computeInstanceId) == ids],
    }


def change(question: Question, send: Send) -> None:
    """Takes steps on one GPU, and answers after each. The first that fails ends the child's run."""
    handle = handle_of(question["gpus"][0], question)
    for step in question["steps"]:
        send(answer=_ACTIONS[step["action"]](handle, step))


def _set_mode(handle: Any, step: Question) -> dict[str, Any]:
    """The call can succeed and leave the mode pending. `activation` then says why."""
    activation = pynvml.nvmlDeviceSetMigMode(handle, int(step["enabled"]))
    return {"activation": activation, "text": str(pynvml.NVMLError(activation)) if activation else ""}


def _find_instance(handle: Any, step: Question) -> tuple[Any, Any] | None:
    """Finds a GPU instance by its profile and its placement. Its id could be that of a successor of another size."""
    found = (pair for pair in _instances(handle, step["profile"]) if pair[1].placement.start == step["start"])
    return next(found, None)


def _create(handle: Any, step: Question) -> None:
    placement = pynvml.c_nvmlGpuInstancePlacement_t(step["start"], step["size"])
    pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, step["profile"], ctypes.byref(placement))


def _create_compute(handle: Any, step: Question) -> None:
    if not (found := _find_instance(handle, step)):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    instance = found[0]
    profiles = _profiles(
        lambda index: pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, 0)
    )
    fitting = [profile for profile in profiles if profile.sliceCount == step["slices"]]
    if not fitting:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    # There are two profiles of one slice, and only one of them uses all of a 1g instance with double memory.
    best = max(fitting, key=lambda profile: (profile.instanceCount, profile.multiprocessorCount))
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, best.id)


def _destroy_compute(handle: Any, step: Question) -> None:
    """Destroys the compute instance with this UUID, if it is still there. Ids are used again, and UUIDs are not."""
    for mig in mig_handles(handle).values():
        if pynvml.nvmlDeviceGetUUID(mig) == step["uuid"]:
            instance_id, compute_id = _ids_of(mig)
            instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, instance_id)
            pynvml.nvmlComputeInstanceDestroy(
                pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute_id)
            )
            return


def _destroy(handle: Any, step: Question) -> None:
    if found := _find_instance(handle, step):
        pynvml.nvmlGpuInstanceDestroy(found[0])


_ACTIONS: dict[str, Callable[[Any, Question], object]] = {
    "mode": _set_mode,
    "create": _create,
    "create-compute": _create_compute,
    "destroy-compute": _destroy_compute,
    "destroy": _destroy,
}
