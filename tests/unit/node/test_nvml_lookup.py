"""How the NVML child finds a GPU, names its MIG devices and subscribes to its events."""

import itertools

import pytest
from structlog.testing import capture_logs

from gpu_runtime.node.health.faults import FaultStore
from gpu_runtime.node.health.monitor import Monitor, Targets
from gpu_runtime.node.health.policy import Policy
from gpu_runtime.node.model import Gpu
from gpu_runtime.node.nvml import client
from gpu_runtime.simulator import build_node

EVENTS = """
nvmlEventSetCreate, nvmlEventTypeXidCriticalError = object, 8
waiting = []

def nvmlDeviceRegisterEvents(handle, *_):
    time.sleep(0.05)
    behave("bug" if waiting else handle.removeprefix("no-events-"))

def nvmlEventSetWait_v2(*_):
    waiting.append(True)
    behave("hang")
"""
ONE_MIG_DEVICE = """
nvmlDeviceGetMigMode = lambda handle: (1, 1)
nvmlDeviceGetMaxMigDeviceCount = nvmlDeviceGetGpuInstanceId = nvmlDeviceGetComputeInstanceId = lambda handle: 1
nvmlDeviceGetMigDeviceHandleByIndex = lambda parent, index: f"NVIDIA H100 MIG {DEVICE}"
nvmlDeviceGetGpuInstanceById = lambda parent, number: behave(INSTANCE)
nvmlGpuInstanceGetInfo = lambda instance: SimpleNamespace(profileId=21)
nvmlDeviceGetGpuInstanceProfileInfo = lambda parent, constant: (
    SimpleNamespace(id=21, name=INSTANCE) if constant == 7 else unsupported()
)
"""


@pytest.fixture
def node(tmp_path):
    return build_node(tmp_path / "node", "h100-mig")


def libraries_of(node):
    return [str(next(node.root.glob("usr/lib/*-linux-gnu/libnvidia-ml.so.1")))]


def gpus_of(node):
    return [Gpu(gpu.index, gpu.minor, gpu.uuid, gpu.bus_id, gpu.name) for gpu in node.gpus]


def first_round(libraries, gpus):
    child = client.Child("watch", client.question_about(gpus) | {"interval": 60}, libraries)
    try:
        return list(itertools.takewhile(lambda message: "round" not in message, child.messages(60, 60)))
    finally:
        child.close()


@pytest.mark.parametrize("query", ["describe", "details", "topology"])
@pytest.mark.parametrize("fault", ["lost", "crash"])
def test_a_failed_gpu_does_not_fail_the_search_for_the_others(node, query, fault):
    node.set_fault(0, fault)
    answers = client.ask_about_each(query, libraries_of(node), gpus_of(node), 60)
    assert list(answers) == [gpu.uuid for gpu in node.gpus[1:]]


def test_a_new_watch_blames_only_the_lost_gpu(node):
    node.set_fault(1, "lost")
    messages = first_round(libraries_of(node), gpus_of(node))
    assert [message["gpu"] for message in messages if "failure" in message] == [node.gpus[1].uuid]


def test_another_gpu_at_the_bus_id_is_not_taken_for_the_one_sought(node):
    first, second, *_ = gpus_of(node)
    sought = [second._replace(bus_id=first.bus_id), first._replace(uuid="GPU-gone")]
    answers = client.ask_about_each("describe", libraries_of(node), sought, 60)
    assert {uuid: answer["minor"] for uuid, answer in answers.items()} == {second.uuid: second.minor}


def test_a_mig_profile_has_the_suffix_of_its_gpu_instance(node):
    profiles = ["1g.10gb+me", "1g.10gb", "1g.20gb+gfx", "1g.20gb"]
    node.set_mig(0, profiles)
    [answer] = client.ask_about_each("describe", libraries_of(node), gpus_of(node)[:1], 60).values()
    assert [mig["profile"] for mig in answer["mig_devices"]] == profiles


@pytest.mark.parametrize(
    ("device", "instance", "expected"),
    [
        ("1c.2g.20gb", "MIG 2g.20gb+me", "1c.2g.20gb+me"),
        ("1g.24gb+me", "MIG 1g.24gb+me.all", "1g.24gb+me.all"),
        ("1g.24gb", "MIG 1g.24gb-me", "1g.24gb-me"),
        ("1g.10gb+me", "error4", "1g.10gb+me"),  # the caller may not ask about the instance
        ("1g.10gb", "error13", "1g.10gb"),  # the driver is too old to name it
    ],
)
def test_the_size_is_the_devices_and_the_suffix_the_instances(nvml, device, instance, expected):
    nvml("a", also=f"DEVICE, INSTANCE = {device!r}, {instance!r}\n{ONE_MIG_DEVICE}")
    [mig] = client.ask("describe", ["libc.so.6"], None, 60, 1).by_gpu[0]["mig_devices"]
    assert mig["profile"] == expected


def test_no_gpu_is_added_to_an_event_set_that_is_being_waited_on(nvml):
    nvml(also=EVENTS)
    messages = first_round(["libc.so.6"], [Gpu(0, 0, uuid, "", "") for uuid in "ab"])
    assert [message["gpu"] for message in messages if "mig" in message] == ["a", "b"]


def test_a_gpu_whose_xids_cannot_be_watched_costs_one_warning_and_stays_in_service(nvml, settings):
    nvml(also=EVENTS)
    policy = Policy(quiet_period=600, poll_interval=0.05)
    faults = FaultStore(policy, settings, lambda: None)
    monitor = Monitor(policy, faults, lambda: None)
    uuids = ["no-events-error3", "no-events-error4", "a"]
    gpus = tuple(Gpu(index, index, uuid, "", "") for index, uuid in enumerate(uuids))
    with capture_logs() as log:
        monitor.thread.start()
        for watched in (gpus[:2], gpus, ()):
            monitor.watch(Targets(("libc.so.6",), watched, 60), 60)
    assert [line["message"] for line in log] == [
        "NVML will not report the XIDs of GPU 0 (no-events-error3): error 3.",
        "NVML will not report the XIDs of GPU 1 (no-events-error4): error 4.",
    ]
    assert not faults.faults
