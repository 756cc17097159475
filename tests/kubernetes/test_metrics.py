"""The plugin's metrics agree with what the cluster sees."""

import pytest

from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import held_gpus


@pytest.mark.private
@pytest.mark.node("dgx-a100", gpu_count=3)
def test_they_follow_an_allocation_and_a_fault(cluster, node):
    cluster.start_plugin({GPU: 3})
    metric = cluster.plugin.metric
    assert metric("devices", resource=GPU, health="healthy") == 3

    (pod,) = running(cluster.create_pod({GPU: 2}))
    (spare,) = {0, 1, 2} - held_gpus(pod, node)
    node.inject_xid(spare, 79)
    cluster.wait_for_allocatable({GPU: 2})

    assert cluster.plugin.get("/readyz") == "ok\n"
    assert metric("allocations_total", resource=GPU) == 1
    assert [metric("devices", health=health) for health in ("healthy", "unhealthy")] == [2, 1]
    assert [gpu.index for gpu in node.gpus if not metric("device_healthy", uuid=gpu.uuid)] == [spare]
    assert metric("xids_total", uuid=node.gpus[spare].uuid, xid="79") == 1
