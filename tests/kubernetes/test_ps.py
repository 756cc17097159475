"""`gpu-runtime-ctl ps` on a node, with the kubelet's PodResources API to ask."""

import json

import pytest

from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import listed_uuids
from tests.kubernetes.packaged_ps import assert_same_without_grpc

MIG = "nvidia.com/mig-2g.20gb"


@pytest.mark.node("h100-mig")
def test_it_resolves_replicas_and_instances_and_marks_use_without_an_allocation(cluster, node):
    shared, spare, parent = node.gpus[0], node.gpus[2], node.gpus[1]
    instance = parent.mig_devices[1]
    config = {
        "flags": {"migStrategy": "mixed"},
        "devices": {"exclude": [spare.uuid, node.gpus[3].uuid]},
        "sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": 2}]}},
    }
    offered = {GPU: 2, MIG: 1, "nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-1g.10gb": 2}
    cluster.start_plugin(offered, config=config)
    pods = first, second, split, stowaway = running(
        cluster.create_pod({GPU: 1}),
        cluster.create_pod({GPU: 1}),
        cluster.create_pod({MIG: 1}),
        cluster.create_pod(env={"NVIDIA_VISIBLE_DEVICES": spare.uuid}),
    )
    assert listed_uuids(stowaway) == {spare.uuid}

    # Containers of an earlier test may still be ending.
    names = {pod.name for pod in pods}
    rows = json.loads(cluster.machine.ctl("ps", "--json"))["holders"]
    rows = [row for row in rows if row["kubernetes"]["pod"] in names]

    assert {(row["kubernetes"]["namespace"], row["kubernetes"]["container"]) for row in rows} == {
        ("default", "main")
    }
    assert sorted(
        (row["kubernetes"]["pod"], row["device"]["uuid"], row["device"]["gpu_uuid"], row["allocated"])
        for row in rows
    ) == sorted(
        [
            (first.name, shared.uuid, shared.uuid, True),
            (second.name, shared.uuid, shared.uuid, True),
            (split.name, instance.uuid, parent.uuid, True),
            (stowaway.name, spare.uuid, spare.uuid, False),
        ]
    )
    table = cluster.machine.ctl("ps").splitlines()
    marked = {
        pod for pod in pods for line in table if f"default/{pod.name} " in line and "unallocated" in line
    }
    assert marked == {stowaway}
    assert_same_without_grpc(cluster, pods)
