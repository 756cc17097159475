"""Faults take out the devices that they concern, and no others."""

import json
import signal
import subprocess

import pytest

from tests.harness import leaks
from tests.harness.launchers import CTL
from tests.harness.waiting import wait_for, wait_for_value
from tests.services.kubelet import GPU

pytestmark = pytest.mark.private

QUICK = "--health-quiet-period=0.3"


@pytest.mark.exhaustive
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
    [record] = node.root.glob("run/gpu-runtime-node/faults/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"boot_id": "an earlier boot"}))
    start(QUICK)
    assert kubelet.unhealthy() == set()


@pytest.mark.node("h100-mig")
def test_a_fault_covers_every_replica_and_only_its_instance(node, kubelet, start):
    slicing = [{"name": name, "replicas": 2} for name in ("gpu", "mig-1g.10gb")]
    start(
        "--mig-strategy=mixed",
        sharing={"timeSlicing": {"resources": slicing}},
    )
    wait_for_value(lambda: len(kubelet.capacity()), 5)
    instance = node.gpus[1].mig_devices[2]
    node.inject_xid(0, 79)
    node.inject_xid(1, 94, instance.gpu_instance, instance.compute_instance)
    node.inject_xid(3, 48)
    replicas = {f"{each.uuid}::{number}" for each in (node.gpus[0], instance) for number in (0, 1)}
    wait_for_value(kubelet.unhealthy, replicas | {mig.uuid for mig in node.gpus[3].mig_devices})
    stored = (json.loads(path.read_text()) for path in node.root.glob("run/gpu-runtime-node/faults/*.json"))
    assert {fault["device"]: fault["xid"] for fault in stored} == {
        node.gpus[0].uuid: 79,
        node.gpus[3].uuid: 48,
    }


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


def watched_gpus(node):
    """The indices of the GPUs that an NVML child has been asked to watch, and so keeps open."""
    watches = [
        command for command in leaks.processes().values() if "nvml.child" in command and "watch" in command
    ]
    return {gpu.index for gpu in node.gpus if any(gpu.uuid in command for command in watches)}


@pytest.mark.node("dgx-a100", gpu_count=3, driver_version="570.86.15")
@pytest.mark.exhaustive
def test_the_plugin_follows_drains_the_drivers_verdict_and_the_hosts_faults(node, kubelet, start):
    def ctl(*arguments):
        env = {"GPU_RUNTIME_CONFIG": str(node.config)}
        return subprocess.run([CTL, *arguments], env=env, capture_output=True, text=True).stdout

    uuids = [gpu.uuid for gpu in node.gpus]
    node.inject_xid(2, 48)
    assert "XID 48" in ctl("list")
    node.set_recovery_action(2, "reset")
    plugin = start(QUICK)
    assert kubelet.unhealthy() == {uuids[2]}

    ctl("drain", "0")
    wait_for_value(kubelet.unhealthy, {uuids[0], uuids[2]})
    wait_for_value(lambda: watched_gpus(node), {1})

    node.inject_xid(1, 94)
    node.set_recovery_action(1, "drain-and-reset")
    wait_for(lambda: plugin.said("the driver asks for a reset once its work has ended"))
    node.reset_gpu(2)
    ctl("undrain", "0")
    wait_for_value(kubelet.unhealthy, {uuids[1]})
    node.reset_gpu(1)
    wait_for_value(kubelet.unhealthy, set())
    wait_for_value(lambda: watched_gpus(node), {0, 1, 2})
