"""Faults take out the devices that they concern, and no others."""

import json
import signal

import pytest

from tests.harness.waiting import wait_for, wait_for_value
from tests.services.kubelet import GPU

pytestmark = pytest.mark.private

QUICK = "--health-quiet-period=0.3"


def test_a_transient_fault_ends_and_a_fatal_one_lasts_until_a_reboot(node, kubelet, start, workdir):
    plugin = start(QUICK)
    harmless, transient, fatal = (gpu.uuid for gpu in node.gpus[:3])
    for index, xid in ((0, 31), (2, 79), (1, 94)):
        node.inject_xid(index, xid)
    wait_for_value(lambda: [each["device"] for each in plugin.events("recovered")], [transient])
    wait_for_value(kubelet.unhealthy, {fatal})
    assert [each["device"] for each in plugin.events("unhealthy")] == [fatal, transient]
    assert plugin.metric("xids_total", uuid=harmless, xid="31") == 1

    plugin.process.kill()
    plugin = start(QUICK)
    assert [each.ID for each in kubelet.lists[GPU][0] if each.health != "Healthy"] == [fatal]
    assert plugin.metric("device_fault", uuid=fatal, reason="XID 79 (fallen off the bus)", fatal="true") == 1

    plugin.stop()
    record = workdir / "state/gpu-faults.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"boot_id": "an earlier boot"}))
    start(QUICK)
    assert kubelet.unhealthy() == set()


@pytest.mark.node("h100-mig")
def test_a_fault_covers_every_replica_and_only_its_instance(node, kubelet, start):
    slicing = [{"name": name, "replicas": 2} for name in ("gpu", "mig-1g.10gb")]
    # No directory can be made there, so the faults are kept beside the sockets.
    start(
        "--mig-strategy=mixed",
        sharing={"timeSlicing": {"resources": slicing}},
        settings={"state-dir": "/proc/x"},
    )
    wait_for_value(lambda: len(kubelet.capacity()), 5)
    instance = node.gpus[1].mig_devices[2]
    node.inject_xid(0, 79)
    node.inject_xid(1, 94, instance.gpu_instance, instance.compute_instance)
    node.inject_xid(3, 48)
    replicas = {f"{each.uuid}::{number}" for each in (node.gpus[0], instance) for number in (0, 1)}
    wait_for_value(kubelet.unhealthy, replicas | {mig.uuid for mig in node.gpus[3].mig_devices})
    record = json.loads((kubelet.directory / "gpu-faults.json").read_text())
    assert record["xids"] == {node.gpus[0].uuid: 79, node.gpus[3].uuid: 48}


@pytest.mark.exhaustive
def test_gpus_that_are_lost_hang_or_crash_nvml_affect_no_other(node, kubelet, start):
    start(QUICK, settings={"nvml-timeout": 2})
    uuids = kubelet.ids()
    faults = {0: "lost", 1: "hang", 5: "crash"}
    for index, fault in faults.items():
        node.set_fault(index, fault)
    wait_for_value(kubelet.unhealthy, {uuids[index] for index in faults})
    assert kubelet.prefer(2, uuids[2:5]) == uuids[2:4]
    assert kubelet.allocate(uuids[2:3]).envs == {"NVIDIA_VISIBLE_DEVICES": uuids[2]}

    for index in faults:
        node.set_fault(index, None)
    wait_for_value(kubelet.unhealthy, set())
    ever = {each.ID for devices in kubelet.lists[GPU] for each in devices if each.health != "Healthy"}
    assert ever == {uuids[index] for index in faults}
    node.inject_xid(1, 79)
    wait_for_value(kubelet.unhealthy, {uuids[1]})


def test_a_gpu_that_is_lost_from_the_start_is_listed_and_comes_back(node, kubelet, start):
    node.set_fault(2, "lost")
    start(QUICK)
    uuids = [gpu.uuid for gpu in node.gpus]
    assert (kubelet.ids(), kubelet.unhealthy()) == (uuids, {uuids[2]})
    assert kubelet.prefer(2, uuids[3:]) == uuids[6:]
    node.set_fault(2, None)
    wait_for_value(kubelet.unhealthy, set())
    assert kubelet.prefer(2, uuids[:4]) == uuids[2:4]


def test_a_failure_of_nvml_leaves_the_gpus_on_offer(node, kubelet, start):
    plugin = start()
    node.set_fault(None, "crash")
    plugin.process.send_signal(signal.SIGHUP)
    wait_for(lambda: plugin.said("did not start"))
    assert (kubelet.capacity(), kubelet.unhealthy()) == ({GPU: 8}, set())
    assert kubelet.prefer(2, kubelet.ids()[:4]) == kubelet.ids()[2:4]
    assert plugin.get("/readyz")[0] == 200
