"""The modes and the MIG instances in NVML's state file. NVML writes them too, so they are also read back.

The records mirror c/state.h.
"""

import struct
from dataclasses import replace

from gpu_runtime.simulator.mig import MigProfiles
from gpu_runtime.simulator.state import Gpu, GpuInstance, MigDevice

_MOST_PROFILES, _MOST_INSTANCES = 16, 7
_PROFILE = struct.Struct("<24s7I6I8B")
_SETTINGS = struct.Struct("<5I")
_COUNTS = struct.Struct("<7I")
_INSTANCE = struct.Struct("<3I")
_DEVICE = struct.Struct("<48s7I")
_INSTANCES_SIZE, _DEVICES_SIZE = _MOST_INSTANCES * _INSTANCE.size, _MOST_INSTANCES * _DEVICE.size

PROFILES_SIZE = _MOST_PROFILES * _PROFILE.size
RECORD_SIZE = _SETTINGS.size + _COUNTS.size + _INSTANCES_SIZE + _DEVICES_SIZE


def encode_profiles(profiles: MigProfiles) -> bytes:
    records = b""
    for name, profile in profiles.items():
        copy_engines, decoders, jpeg, optical_flow = profile.engines
        records += _PROFILE.pack(
            name.encode(),
            *(profile.nvml_constant, profile.id, profile.compute_slices, profile.memory_slices),
            *(profile.memory_mib, sum(1 << start for start in profile.instance_ids), profile.is_unlisted),
            *(profile.multiprocessors, copy_engines, decoders, 0, jpeg, optical_flow),
            *(profile.instance_ids.get(start, 0) for start in range(8)),
        )
    return records.ljust(PROFILES_SIZE, b"\0")


def encode(gpu: Gpu, profiles: MigProfiles) -> bytes:
    lacks = (name in gpu.unsupported for name in ("reset", "profiles-while-off", "compute-instances"))
    instances = b"".join(
        _INSTANCE.pack(list(profiles).index(instance.profile), instance.id, instance.first_memory_slice)
        for instance in gpu.gpu_instances
    )
    devices = b"".join(
        _DEVICE.pack(
            *(device.uuid.encode(), device.gpu_instance, device.compute_instance, *device.cap_minors),
            # Both 3g.40gb and 1c.3g.40gb begin with the compute instance's slices.
            *(device.first_compute_slice, int(device.profile[0]), device.pid),
        )
        for device in gpu.mig_devices
    )
    counts = (gpu.mig_serial, len(gpu.gpu_instances), len(gpu.mig_devices))
    return (
        _SETTINGS.pack(gpu.pid, round(gpu.seconds_per_change * 1000), *lacks)
        + _COUNTS.pack(gpu.mig_enabled, gpu.mig_pending, *counts, gpu.compute_mode, gpu.time_slice)
        + instances.ljust(_INSTANCES_SIZE, b"\0")
        + devices.ljust(_DEVICES_SIZE, b"\0")
    )


def decode(gpu: Gpu, profiles: MigProfiles, content: bytes, offset: int) -> Gpu:
    """Gives `gpu` with the modes and the instances of the record at `offset`."""
    offset += _SETTINGS.size
    enabled, pending, serial, instance_count, device_count, *modes = _COUNTS.unpack_from(content, offset)
    offset += _COUNTS.size
    instances = {}
    for index in range(instance_count):
        number, instance_id, start = _INSTANCE.unpack_from(content, offset + index * _INSTANCE.size)
        instances[instance_id] = GpuInstance(instance_id, list(profiles)[number], start)
    offset += _INSTANCES_SIZE
    devices = []
    for index in range(device_count):
        fields = _DEVICE.unpack_from(content, offset + index * _DEVICE.size)
        uuid, instance_id, compute_id, *minors, start, slices, pid = fields
        instance = instances[instance_id]
        is_part = slices < profiles[instance.profile].compute_slices
        devices.append(
            MigDevice(
                index=index,
                uuid=uuid.rstrip(b"\0").decode(),
                profile=f"{slices}c." * is_part + instance.profile,
                gpu_instance=instance_id,
                compute_instance=compute_id,
                cap_minors=(minors[0], minors[1]),
                first_memory_slice=instance.first_memory_slice,
                first_compute_slice=start,
                pid=pid,
            )
        )
    return replace(
        gpu,
        mig_enabled=bool(enabled),
        mig_pending=bool(pending),
        mig_serial=serial,
        compute_mode=modes[0],
        time_slice=modes[1],
        gpu_instances=tuple(instances.values()),
        mig_devices=tuple(devices),
    )
