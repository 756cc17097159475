"""Which settings a node's plugin has, and when they change."""

import json
import shutil

import pytest

from tests.harness.waiting import wait_for, wait_for_value
from tests.services.dra import NODE
from tests.services.kubelet import GPU

LABEL = "nvidia.com/device-plugin.config"


def sliced(replicas, **entry):
    return {"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": replicas, **entry}]}}}


def events(site):
    return [event["reason"] for event in list(site.api.recorded.values()) if "GPUConfig" in event["reason"]]


@pytest.fixture
def with_api(site):
    return ["--node-name", NODE, "--kubeconfig", site.root / "kubeconfig"]


def test_a_change_waits_for_the_gpus_in_use_even_across_a_restart(
    node, kubelet, start, configure, workdir, site, with_api
):
    pod = workdir / "kubelet/pods/pod-b"
    pod.mkdir(parents=True)
    entry = {"PodUID": "pod-b", "ContainerName": "main", "DeviceIDs": {"0": [node.gpus[0].uuid]}}
    checkpoint = {"Data": {"PodDeviceEntries": [entry]}}
    (kubelet.directory / "kubelet_internal_checkpoint").write_text(json.dumps(checkpoint))
    how = {"settings": {"kubernetes": {"root-dir": str(workdir / "kubelet")}}, "env": {"no_proxy": "*"}}

    plugin = start(**how)
    configure(**sliced(2, devices=[1]))
    wait_for_value(kubelet.capacity, {GPU: 9})
    configure(devices={"exclude": [0]})
    wait_for(lambda: plugin.said("what is in use: GPU 0") and plugin.said("pod-b"))
    assert (kubelet.capacity(), plugin.metric("config_waiting")) == ({GPU: 9}, 1)

    plugin.stop()
    plugin = start(*with_api, **how, **sliced(4))
    wait_for_value(lambda: events(site), ["GPUConfigWaiting"])
    assert {len(devices) for devices in kubelet.lists[GPU]} == {9}
    shutil.rmtree(pod)
    wait_for_value(kubelet.capacity, {GPU: 32})
    wait_for_value(lambda: events(site), ["GPUConfigWaiting", "GPUConfigApplied"])
    assert plugin.metric("config_waiting") == 0


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"flags": {"plugin": {"deviceListStrategy": "cdi-cri"}}}, "cannot be used on this node"),
        (sliced(1), "is not valid"),
        ({"flags": {"nvidiaDriverRoot": "/nowhere"}}, "cannot be used on this node"),
    ],
    ids=["no place for CDI specs", "invalid", "no driver there"],
)
@pytest.mark.exhaustive
def test_a_bad_file_leaves_the_earlier_settings_even_across_a_restart(
    kubelet, start, configure, document, words
):
    settings = {"cdi-spec-dirs": []}
    plugin = start(settings=settings, **sliced(2))
    configure(**document)
    wait_for(lambda: plugin.said(words))
    assert (kubelet.capacity(), kubelet.unhealthy()) == ({GPU: 16}, set())

    plugin.stop()
    plugin = start(settings=settings, **document)
    wait_for(lambda: plugin.said(words))
    assert (kubelet.capacity(), plugin.metric("config_valid")) == ({GPU: 16}, 0)


@pytest.mark.exhaustive
def test_the_nodes_label_chooses_the_file(kubelet, start, workdir, site, with_api):
    configs = workdir / "configs"
    configs.mkdir()
    for name, replicas in (("two", 2), ("three", 3)):
        (configs / name).write_text(json.dumps(sliced(replicas)))
    site.api.patch_node(labels={LABEL: "three"})
    flags = ["--config-file", "", "--config-dir", configs, "--default-config", "two"]
    plugin = start(*with_api, *flags, env={"no_proxy": "*"})
    assert [len(devices) for devices in kubelet.lists[GPU]] == [24]

    site.api.patch_node(labels={LABEL: "for"})
    wait_for(lambda: plugin.said("has three, two") and events(site) == ["GPUConfigRefused"])
    assert kubelet.capacity() == {GPU: 24}
    site.api.patch_node(labels={LABEL: None})
    wait_for_value(kubelet.capacity, {GPU: 16})
    (configs / "two").write_text("")
    wait_for_value(kubelet.capacity, {GPU: 8})

    # A node that cannot be read keeps what it had, and does not fall to the default.
    site.api.patch_node(labels={LABEL: "three"})
    wait_for_value(lambda: site.api.labels().get(f"{GPU}.replicas"), "3")
    plugin.stop()
    plugin = start(*with_api, *flags, "--node-name", "misspelt", env={"no_proxy": "*"})
    assert kubelet.capacity() == {GPU: 24}
    wait_for(lambda: plugin.said("the Node cannot be read"))
