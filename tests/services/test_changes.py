"""The plugin follows the kubelet, the driver, MIG and its configuration, without being restarted."""

import pytest

from tests.harness.waiting import wait_for, wait_for_value
from tests.services.kubelet import GPU


def test_it_registers_again_whenever_the_kubelet_has_lost_it(kubelet, start):
    plugin = start()
    kubelet.stop()
    wait_for_value(lambda: plugin.get("/readyz")[0], 503)
    kubelet.start()
    wait_for_value(kubelet.capacity, {GPU: 8})
    assert kubelet.allocate(kubelet.ids()[:1]).envs

    kubelet.lists = {}
    kubelet.streams[GPU].cancel()
    wait_for_value(kubelet.capacity, {GPU: 8})
    wait_for_value(lambda: plugin.get("/readyz"), (200, "ok\n"))
    assert plugin.metric("registrations_total", resource=GPU) == len(kubelet.registrations) == 3
    assert plugin.metric("allocations_total", result="granted") == 1
    assert plugin.metric("devices", resource=GPU, health="healthy") == 8


def test_of_two_plugins_one_stands_by_until_the_other_ends(kubelet, start):
    plugins = [start(), start(wait=False)]

    def standing_by():
        return [each for each in plugins if "has taken over" in each.get("/readyz")[1]]

    wait_for_value(lambda: len(standing_by()), 1)
    [waiting] = standing_by()
    plugins.remove(waiting)
    plugins[0].stop()
    wait_for_value(lambda: waiting.get("/readyz")[0], 200)
    assert kubelet.allocate(kubelet.ids()[:1]).envs


@pytest.mark.private
def test_a_driver_that_comes_late_and_is_reloaded(node, kubelet, start):
    version = node.driver_version
    node.load_driver(None)
    plugin = start(wait=False)
    wait_for(lambda: "driver is not loaded" in plugin.get("/readyz")[1])
    assert (plugin.get("/readyz")[0], plugin.get("/healthz")[0], kubelet.registrations) == (503, 200, [])

    node.load_driver(version)
    wait_for_value(kubelet.capacity, {GPU: 8})
    node.load_driver(None)
    wait_for_value(lambda: plugin.get("/readyz")[0], 503)
    wait_for_value(lambda: len(kubelet.unhealthy()), 8)
    node.load_driver(version, new_majors=True)
    wait_for_value(kubelet.unhealthy, set())
    wait_for_value(lambda: plugin.metric("ready"), 1)


@pytest.mark.private
@pytest.mark.node("h100-mig")
def test_a_resource_that_mig_no_longer_has_is_emptied_and_closed(node, kubelet, start):
    start("--mig-strategy=mixed")
    wait_for_value(lambda: len(kubelet.capacity()), 5)
    node.set_mig(1, ["7g.80gb"])
    node.set_mig(3, None)
    wait_for_value(kubelet.capacity, {GPU: 3, "nvidia.com/mig-7g.80gb": 1})
    sockets = {"kubelet.sock", "nvidia-gpu.sock", "nvidia-mig-7g.80gb.sock"}
    wait_for_value(lambda: {path.name for path in kubelet.directory.iterdir() if not path.is_dir()}, sockets)

    node.set_mig(0, [])
    wait_for_value(kubelet.ids, [gpu.uuid for gpu in node.gpus[2:]])


def test_a_new_configuration_applies_and_a_bad_one_does_not(kubelet, start, configure):
    plugin = start()
    slicing = {"resources": [{"name": GPU, "replicas": 2}], "renameByDefault": True}
    configure(sharing={"timeSlicing": slicing})
    wait_for_value(kubelet.capacity, {f"{GPU}.shared": 16})

    configure(sharing={"mps": {"resources": []}})
    wait_for_value(lambda: plugin.metric("config_valid"), 0)
    wait_for(lambda: plugin.said("must be a list of entries"))
    assert kubelet.capacity() == {f"{GPU}.shared": 16}

    configure(devices={"include": []})
    wait_for_value(kubelet.capacity, {})
    wait_for(lambda: "can be offered" in plugin.get("/readyz")[1])
    assert plugin.metric("config_valid") == 1
