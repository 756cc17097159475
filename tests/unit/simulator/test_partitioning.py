"""The simulated NVML changes MIG by the rules of nvml.h."""

import os

import pynvml
import pytest

INVALID, UNSUPPORTED = pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_SUPPORTED
IN_USE, NO_ROOM = pynvml.NVML_ERROR_IN_USE, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES

HELPERS = """
        from ctypes import byref, c_uint
        nvmlInit()
        def create(profile_id, start, size):
            placement = c_nvmlGpuInstancePlacement_t(start, size)
            return nvmlDeviceCreateGpuInstanceWithPlacement(gpu(0), profile_id, byref(placement))
"""


@pytest.mark.parametrize(
    ("machine", "smallest", "largest"),
    [
        ("a100-40gb", ["MIG 1g.5gb", 4864, 14, 0], ["MIG 7g.40gb", 40192, 98, 5]),
        ("dgx-a100", ["MIG 1g.10gb", 9856, 14, 0], ["MIG 7g.80gb", 80384, 98, 5]),
        ("h100-mig", ["MIG 1g.10gb", 9984, 16, 1], ["MIG 7g.80gb", 81152, 132, 7]),
    ],
)
def test_each_gpu_has_its_own_profiles_and_25_placements(build, ask_nvml, machine, smallest, largest):
    code = """
        for constant in range(NVML_GPU_INSTANCE_PROFILE_COUNT):
            if not error_of(nvmlDeviceGetGpuInstanceProfileInfo, gpu(0), constant):
                info, count = nvmlDeviceGetGpuInstanceProfileInfo(gpu(0), constant), c_uint()
                nvmlDeviceGetGpuInstancePossiblePlacements(gpu(0), info.id, None, byref(count))
                figures = [info.memorySizeMB, info.multiprocessorCount, info.decoderCount]
                report([info.id, count.value, info.name, *figures])
    """
    rows = {row[0]: row[1:] for row in ask_nvml(build(machine, gpu_count=1), HELPERS + code)}
    assert {key: row[0] for key, row in rows.items()} == {19: 7, 20: 7, 15: 4, 14: 3, 9: 2, 5: 1, 0: 1}
    assert (rows[19][1:], rows[0][1:]) == (smallest, largest)


def test_instances_are_made_and_destroyed_in_order_and_never_overlap(build, ask_nvml):
    node = build("a100-40gb")
    code = """
        large = create(9, 4, 4)
        report([error_of(create, *wrong) for wrong in ((9, 4, 4), (19, 6, 1), (9, 2, 4), (9, 0, 3), (1, 0, 1))])
        create(20, 0, 1)
        report([error_of(create, 20, 1, 1), error_of(nvmlDeviceGetMigDeviceHandleByIndex, gpu(0), 0)])

        first, second = (nvmlGpuInstanceCreateComputeInstance(large, profile) for profile in (1, 0))
        report([error_of(nvmlGpuInstanceCreateComputeInstance, large, profile) for profile in (0, 3)])
        node.set_busy(0, 4711, 1)
        report([[found.pid, found.computeInstanceId] for found in nvmlDeviceGetComputeRunningProcesses(gpu(0))])
        report([error_of(nvmlGpuInstanceDestroy, large), error_of(nvmlComputeInstanceDestroy, second)])

        report(nvmlDeviceGetUUID(nvmlDeviceGetMigDeviceHandleByIndex(gpu(0), 0)))
        report([error_of(nvmlComputeInstanceDestroy, first) for _ in range(2)])
        nvmlGpuInstanceCreateComputeInstance(large, 1)
    """
    *errors, old_uuid, destroyed_twice = ask_nvml(node, HELPERS + code)
    assert errors == [
        [NO_ROOM, NO_ROOM, INVALID, INVALID, INVALID],
        [NO_ROOM, pynvml.NVML_ERROR_NOT_FOUND],
        [NO_ROOM, UNSUPPORTED],
        [[4711, 1]],
        [IN_USE, IN_USE],
    ]
    assert destroyed_twice == [None, INVALID]
    (gpu,) = node.gpus
    assert [instance.profile for instance in gpu.gpu_instances] == ["3g.20gb", "1g.5gb+me"]
    assert [device.profile for device in gpu.mig_devices] == ["1c.3g.20gb", "2c.3g.20gb"]
    assert old_uuid not in {device.uuid for device in gpu.mig_devices}

    shown = node.root / "proc/driver/nvidia/capabilities/gpu0/mig"
    by_nvml = {path: path.read_text() for path in shown.rglob("access")}
    node.load_driver(node.driver_version)
    assert len(by_nvml) == 4
    assert by_nvml == {path: path.read_text() for path in shown.rglob("access")}
    node.reboot()
    assert (node.gpus[0].mig_enabled, os.listdir(shown)) == (True, [])


def test_a_mode_stays_pending_while_the_gpu_is_in_use_or_cannot_be_reset(build, ask_nvml):
    code = """
        import os
        def switch(mode):
            report([nvmlDeviceSetMigMode(gpu(0), mode), *nvmlDeviceGetMigMode(gpu(0))])
        report(error_of(create, 19, 0, 1))
        reader, writer = os.pipe()
        if not (watcher := os.fork()):
            nvmlDeviceRegisterEvents(gpu(0), nvmlEventTypeXidCriticalError, nvmlEventSetCreate())
            os.write(writer, b".")
            time.sleep(60)
            os._exit(0)
        os.read(reader, 1)
        switch(1)
        os.kill(watcher, 9)
        os.wait()
        switch(0)

        node.set_unsupported(0, ["reset"])
        switch(1)
        node.reset_gpu(0)
        node.set_mig_delay(0.05)
        start = time.monotonic()
        create(19, 0, 1)
        report([time.monotonic() - start >= 0.05, error_of(switch, 0)])
    """
    assert ask_nvml(build("dgx-a100", gpu_count=1), HELPERS + code) == [
        UNSUPPORTED,
        [IN_USE, 0, 1],
        [0, 0, 0],
        [pynvml.NVML_ERROR_RESET_REQUIRED, 0, 1],
        [True, IN_USE],
    ]
