"""The plugin, the kubelet or a GPU fails under running pods."""

import time

import pytest

from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import held_gpus


def assert_undisturbed(cluster, node, pod, held):
    """The pod has kept its GPUs, and the next one gets all of the others."""
    (rest,) = running(cluster.create_pod({GPU: len(node.gpus) - len(held)}))
    assert held_gpus(rest, node) == {gpu.index for gpu in node.gpus} - held
    assert held_gpus(pod, node) == held
    assert pod.status()["phase"] == "Running"


def test_a_killed_plugin_leaves_pods_their_gpus_and_a_new_one_carries_on(cluster, node, report_seconds):
    cluster.configure({"kubernetes": {"allocation-policy": "enforce"}})
    cluster.start_plugin({GPU: 8})
    (pod,) = running(cluster.create_pod({GPU: 2}))
    held = held_gpus(pod, node)
    assert len(held) == 2

    cluster.plugin.kill()
    cluster.wait_for_allocatable({})
    assert held_gpus(pod, node) == held

    report_seconds("from the plugin's restart to allocatable", cluster.start_plugin({GPU: 8}))
    assert_undisturbed(cluster, node, pod, held)


def test_the_plugin_registers_again_with_a_restarted_kubelet(cluster, node, report_seconds):
    cluster.configure({"kubernetes": {"allocation-policy": "enforce"}})
    cluster.start_plugin({GPU: 8})
    (pod,) = running(cluster.create_pod({GPU: 2}))
    held = held_gpus(pod, node)
    assert len(held) == 2

    cluster.kubelet.stop()
    cluster.clear_node_status()
    started = time.monotonic()
    cluster.start_kubelet()
    cluster.wait_for_allocatable({GPU: 8})

    report_seconds("from the kubelet's restart to allocatable", time.monotonic() - started)
    assert cluster.plugin.metric("registrations_total", resource=GPU) == 2
    assert_undisturbed(cluster, node, pod, held)


@pytest.mark.private
@pytest.mark.node("dgx-a100", gpu_count=3)
def test_xid_79_removes_that_gpu_alone_with_all_its_replicas(cluster, node, report_seconds):
    cluster.start_plugin(
        {GPU: 9}, config={"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": 3}]}}}
    )

    started = time.monotonic()
    node.inject_xid(1, 79)
    cluster.wait_for_allocatable({GPU: 6})

    report_seconds("from an XID to less allocatable", time.monotonic() - started)
    assert cluster.capacity()[GPU] == 9
    (pod,) = running(cluster.create_pod({GPU: 6}))
    assert held_gpus(pod, node) == {0, 2}
