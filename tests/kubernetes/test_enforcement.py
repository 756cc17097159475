"""Pods that ask the runtime for more than the kubelet allocated them."""

import json

from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import held_gpus

LOG = "/var/log/gpu-runtime.log"


def warnings_about(cluster, pod):
    container = pod.container_status()["containerID"].removeprefix("containerd://")
    records = map(json.loads, cluster.machine.path(LOG).read_text().splitlines())
    return [
        each["message"]
        for each in records
        if (each.get("container"), each["level"]) == (container, "warning")
    ]


def start_owner(cluster, node, policy):
    """A pod that plays by the rules, and its GPU."""
    cluster.configure({"kubernetes": {"allocation-policy": policy}})
    cluster.start_plugin({GPU: 8})
    (owner,) = running(cluster.create_pod({GPU: 1}))
    (index,) = held_gpus(owner, node)
    return owner, node.gpus[index]


def test_enforce_holds_each_pod_to_its_allocation(cluster, node):
    owner, gpu = start_owner(cluster, node, "enforce")
    neighbours = {"NVIDIA_VISIBLE_DEVICES": gpu.uuid}
    owners_identity = {
        "io.kubernetes.cri.sandbox-uid": cluster.api("GET", owner.path)["metadata"]["uid"],
        "io.kubernetes.cri.container-name": "main",
    }

    *unallocated, swapping, widening = running(
        cluster.create_pod(),
        cluster.create_pod(env=neighbours),
        cluster.create_pod(env=neighbours, annotations=owners_identity),
        cluster.create_pod({GPU: 1}, env=neighbours),
        cluster.create_pod({GPU: 1}, env={"NVIDIA_VISIBLE_DEVICES": "all"}),
    )

    for pod in unallocated:
        assert held_gpus(pod, node) == set()
        assert pod.nvidia_nodes() == set()
    (first,), (second,) = held_gpus(swapping, node), held_gpus(widening, node)
    assert len({gpu.index, first, second}) == 3
    assert held_gpus(owner, node) == {gpu.index}
    assert warnings_about(cluster, owner) == []
    (warning,) = warnings_about(cluster, swapping)
    assert gpu.uuid in warning
    assert f"allocated {node.gpus[first].uuid}" in warning


def test_warn_grants_the_excess_and_logs_it(cluster, node):
    owner, gpu = start_owner(cluster, node, "warn")

    by_image, by_uuid = running(
        cluster.create_pod(), cluster.create_pod(env={"NVIDIA_VISIBLE_DEVICES": gpu.uuid})
    )

    assert held_gpus(by_image, node) == set(range(8))
    assert held_gpus(by_uuid, node) == {gpu.index}
    assert warnings_about(cluster, owner) == []
    for pod, excess in ((by_image, "all"), (by_uuid, gpu.uuid)):
        (warning,) = warnings_about(cluster, pod)
        assert excess in warning.partition("allocated")[0]
        assert "allocated nothing" in warning
