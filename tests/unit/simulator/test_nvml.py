import signal
from collections import Counter

import pynvml
import pytest


def test_nvml_describes_the_geforce(build, ask_nvml):
    node = build()
    code = """
        nvmlInit()
        report([nvmlSystemGetDriverVersion(), nvmlSystemGetNVMLVersion(), nvmlSystemGetCudaDriverVersion()])
        report([nvmlDeviceGetName(gpu(0)), nvmlDeviceGetPciInfo(gpu(0)).busId, nvmlDeviceGetBrand(gpu(0))])
        report([nvmlDeviceGetArchitecture(gpu(0)), *nvmlDeviceGetCudaComputeCapability(gpu(0))])
        report([nvmlDeviceGetMemoryInfo(gpu(0), version).total for version in (None, nvmlMemory_v2)])
        report([error_of(nvmlDeviceGetMigMode, gpu(0)), error_of(gpu, 1)])
        nvmlShutdown()
        report(error_of(nvmlDeviceGetCount))
    """
    assert ask_nvml(node, code) == [
        ["550.163.01", "12.550.163.01", 12040],
        ["NVIDIA GeForce RTX 3050", "00000000:01:00.0", pynvml.NVML_BRAND_GEFORCE],
        [pynvml.NVML_DEVICE_ARCH_AMPERE, 8, 6],
        [8 << 30, 8 << 30],
        [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT],
        pynvml.NVML_ERROR_UNINITIALIZED,
    ]
    assert (node.cuda_version, node.nvml_init_count()) == ("12.4", 1)


@pytest.mark.parametrize("count", [8, 64])
def test_every_way_of_naming_a_gpu_finds_it(build, ask_nvml, count):
    node = build("dgx-a100", gpu_count=count)
    code = """
        nvmlInit()
        for simulated in node.gpus:
            by_bus_id = nvmlDeviceGetHandleByPciBusId(simulated.bus_id)
            for found in (gpu(simulated.index), nvmlDeviceGetHandleByUUID(simulated.uuid), by_bus_id):
                report([nvmlDeviceGetIndex(found), nvmlDeviceGetUUID(found), nvmlDeviceGetMinorNumber(found)])
    """
    assert ask_nvml(node, code) == [[gpu.index, gpu.uuid, gpu.minor] for gpu in node.gpus for _ in range(3)]


def test_nvlinks_join_pairs_both_ways_in_differing_numbers(build, ask_nvml):
    code = """
        nvmlInit()
        report([nvmlDeviceGetTopologyCommonAncestor(gpu(0), gpu(other)) for other in (1, 2, 4)])
        for index in range(8):
            for link in range(NVML_NVLINK_MAX_LINKS):
                if not error_of(nvmlDeviceGetNvLinkState, gpu(index), link):
                    bus_id = nvmlDeviceGetNvLinkRemotePciInfo(gpu(index), link).busId
                    report([index, nvmlDeviceGetIndex(nvmlDeviceGetHandleByPciBusId(bus_id))])
    """
    ancestors, *ends = ask_nvml(build("dgx-a100"), code)
    links = Counter(map(tuple, ends))
    assert ancestors == [pynvml.NVML_TOPOLOGY_SINGLE, pynvml.NVML_TOPOLOGY_NODE, pynvml.NVML_TOPOLOGY_SYSTEM]
    assert all(links[b, a] == count for (a, b), count in links.items())
    assert {links[0, other] for other in range(1, 8)} == {0, 2, 4}


def test_a_mig_device_leads_to_its_instances_and_profiles(build, ask_nvml):
    node = build("h100-mig")
    code = """
        nvmlInit()
        report([nvmlDeviceGetMigMode(gpu(index))[0] for index in range(4)])
        device = nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), 0)
        parent = nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
        report([nvmlDeviceGetName(device), nvmlDeviceGetUUID(device), nvmlDeviceGetIndex(parent)])
        attributes = nvmlDeviceGetAttributes(device)
        report([attributes.gpuInstanceSliceCount, attributes.memorySizeMB])

        instance = nvmlDeviceGetGpuInstanceById(parent, nvmlDeviceGetGpuInstanceId(device))
        info = nvmlGpuInstanceGetInfo(instance)
        report([info.id, info.profileId, info.placement.start, info.placement.size])
        profile = nvmlDeviceGetGpuInstanceProfileInfo(parent, NVML_GPU_INSTANCE_PROFILE_3_SLICE)
        report([profile.id, profile.name, profile.memorySizeMB])

        compute = nvmlGpuInstanceGetComputeInstanceById(instance, nvmlDeviceGetComputeInstanceId(device))
        profile_id = nvmlComputeInstanceGetInfo(compute).profileId
        report(nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, profile_id, 0).name)
        report(error_of(nvmlDeviceGetMigDeviceHandleByIndex, parent, 4))
    """
    assert ask_nvml(node, code) == [
        [0, 1, 0, 1],
        ["NVIDIA H100 80GB HBM3 MIG 3g.40gb", node.gpus[1].mig_devices[0].uuid, 1],
        [3, 40448],
        [2, 9, 4, 4],
        [9, "MIG 3g.40gb", 40448],
        "MIG 3g.40gb",
        pynvml.NVML_ERROR_NOT_FOUND,
    ]


def test_a_loaded_nvml_sees_a_new_partition(build, ask_nvml):
    node = build("h100-mig")
    code = """
        nvmlInit()
        old = node.gpus[1].mig_devices[0].uuid
        node.set_mig(1, ["1g.10gb"] * 7)
        report(error_of(nvmlDeviceGetHandleByUUID, old))
        report([nvmlDeviceGetUUID(nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), i)) for i in range(7)])
    """
    old, new = ask_nvml(node, code)
    assert old == pynvml.NVML_ERROR_NOT_FOUND
    assert new == [device.uuid for device in node.gpus[1].mig_devices]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda node: node.load_driver(None), pynvml.NVML_ERROR_DRIVER_NOT_LOADED),
        (lambda node: node.install_driver("560.35.03"), pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        (lambda node: (node.install_driver("560.35.03"), node.load_driver("560.35.03")), None),
        (lambda node: node.set_fault(None, "lost"), pynvml.NVML_ERROR_GPU_IS_LOST),
    ],
    ids=["unloaded", "upgraded", "upgraded and reloaded", "lost"],
)
def test_nvml_starts_only_on_its_own_module(build, ask_nvml, change, error):
    node = build()
    change(node)
    assert ask_nvml(node, "report(error_of(nvmlInit))") == [error]


def test_a_lost_gpu_fails_alone_and_keeps_its_index(build, ask_nvml):
    code = """
        nvmlInit()
        held = gpu(2)
        node.set_fault(2, "lost")
        report([error_of(gpu, index) for index in range(nvmlDeviceGetCount())])
        report([error_of(nvmlDeviceGetUUID, held), nvmlDeviceGetIndex(gpu(3))])
    """
    lost = pynvml.NVML_ERROR_GPU_IS_LOST
    assert ask_nvml(build(gpu_count=4), code) == [[None, None, lost, None], [lost, 3]]


def test_a_search_by_uuid_fails_if_any_gpu_is_lost(build, ask_nvml):
    code = """
        nvmlInit()
        node.set_fault(1, "lost")
        report(error_of(nvmlDeviceGetHandleByUUID, node.gpus[0].uuid))
        report(error_of(nvmlDeviceGetHandleByPciBusId, node.gpus[0].bus_id))
    """
    assert ask_nvml(build(gpu_count=2), code) == [pynvml.NVML_ERROR_GPU_IS_LOST, None]


def test_the_corners_of_nvml_h(build, ask_nvml):
    code = """
        nvmlInit()
        report([nvmlDeviceGetMaxMigDeviceCount(gpu(index)) for index in (0, 1)])
        report([error_of(nvmlDeviceGetGpuInstanceProfileInfo, gpu(1), constant) for constant in (5, 0x12)])
        report(nvmlDeviceGetGpuInstanceProfileInfo(gpu(1), NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1).instanceCount)
        report([nvmlDeviceGetIndex(nvmlDeviceGetHandleByPciBusId(form)) for form in ("0:43:0", "43:0.0")])
        report(nvmlDeviceGetName(nvmlDeviceGetMigDeviceHandleByIndex(gpu(3), 1)))
        events = nvmlEventSetCreate()
        nvmlDeviceRegisterEvents(gpu(0), nvmlEventTypeXidCriticalError, events)
        node.inject_xid(0, 79)
        node.set_fault(0, "lost")
        report([nvmlEventSetWait(events, 0).eventData, error_of(nvmlEventSetWait, events, 0)])
    """
    assert ask_nvml(build("h100-mig"), code) == [
        [0, 7],
        [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT],
        1,
        [1, 1],
        "NVIDIA H100 80GB HBM3 MIG 1g.20gb",
        [79, pynvml.NVML_ERROR_GPU_IS_LOST],
    ]


def test_a_hang_blocks_one_gpu_until_it_is_cleared(build, ask_nvml):
    code = """
        from threading import Thread
        nvmlInit()
        node.set_fault(0, "hang")
        caller = Thread(target=gpu, args=[0], daemon=True)
        caller.start()
        caller.join(0.2)
        report([caller.is_alive(), error_of(gpu, 1)])
        node.set_fault(0, None)
        caller.join(30)
        report(caller.is_alive())
    """
    assert ask_nvml(build(gpu_count=2), code) == [[True, None], False]


@pytest.mark.parametrize("gpu_index", [None, 0])
def test_a_crash_kills_the_caller(build, run_pynvml, gpu_index):
    node = build()
    node.set_fault(gpu_index, "crash")
    assert run_pynvml(node, "nvmlInit(); gpu(0)").returncode == -signal.SIGSEGV


def test_the_delay_is_paid_for_each_gpu(build, ask_nvml):
    node = build(gpu_count=4)
    node.set_delay(0.05)
    assert ask_nvml(node, "start = time.monotonic(); nvmlInit(); report(time.monotonic() - start)")[0] >= 0.2


def test_an_event_set_gets_later_xids_of_its_own_gpus(build, ask_nvml):
    code = """
        nvmlInit()
        events = nvmlEventSetCreate()
        node.inject_xid(1, 13)
        nvmlDeviceRegisterEvents(gpu(1), nvmlEventTypeXidCriticalError, events)
        node.inject_xid(0, 31)
        node.inject_xid(1, 79)
        node.inject_xid(1, 94, gpu_instance=2, compute_instance=0)
        for _ in range(2):
            event = nvmlEventSetWait(events, 1000)
            index = nvmlDeviceGetIndex(event.device)
            report([index, event.eventData, event.gpuInstanceId, event.computeInstanceId])
        report(error_of(nvmlEventSetWait, events, 20))
        nvmlEventSetFree(events)
    """
    assert ask_nvml(build("h100-mig"), code) == [
        [1, 79, 0xFFFFFFFF, 0xFFFFFFFF],
        [1, 94, 2, 0],
        pynvml.NVML_ERROR_TIMEOUT,
    ]
