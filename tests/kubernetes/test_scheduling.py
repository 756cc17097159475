"""From a pod's limits to the devices that it can open."""

import itertools

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import held_gpus, listed_uuids


def nvlinks(node, pair):
    first, second = pair
    return node.gpus[first].nvlink_peers.count(second)


def test_each_pod_gets_the_best_free_pair_until_too_few_are_free(cluster, node):
    cluster.start_plugin({GPU: 8})
    assert cluster.capacity() == {GPU: 8}

    # The lone GPU breaks up a pair. Waiting for each admission fixes the order, and they still start together.
    lone, *pairs = running(
        *(cluster.create_pod({GPU: count}).wait_until_admitted() for count in (1, 2, 2, 2))
    )
    late = cluster.create_pod({GPU: 2})

    free = set(range(8)) - held_gpus(lone, node)
    assert len(free) == 7
    for pod in pairs:
        held = held_gpus(pod, node)
        assert len(held) == 2
        assert held <= free
        assert nvlinks(node, held) == max(nvlinks(node, pair) for pair in itertools.combinations(free, 2))
        free -= held
    assert f"Insufficient {GPU}" in late.wait_until_unschedulable()
    assert late.status()["phase"] == "Pending"

    free |= held_gpus(lone, node)
    lone.delete()
    late.wait_until_running()
    assert held_gpus(late, node) == free


@pytest.mark.node("rtx3050")
def test_three_replicas_put_three_pods_on_one_gpu(cluster, node):
    cluster.start_plugin(
        {GPU: 3}, config={"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": 3}]}}}
    )
    assert cluster.capacity()[GPU] == 3

    pods = running(*(cluster.create_pod({GPU: 1}, image=PLAIN_IMAGE) for _ in range(3)))

    assert [listed_uuids(pod) for pod in pods] == [{node.gpus[0].uuid}] * 3
    assert f"Insufficient {GPU}" in cluster.create_pod({GPU: 1}).wait_until_unschedulable()


@pytest.mark.node("h100-mig")
def test_mixed_gives_a_pod_one_instance_of_the_profile_it_names(cluster, node):
    profiles = {"3g.40gb": 2, "2g.20gb": 1, "1g.10gb": 2, "1g.20gb.gfx": 1}
    offered = {GPU: 2} | {f"nvidia.com/mig-{profile}": count for profile, count in profiles.items()}
    cluster.start_plugin(offered, "--mig-strategy=mixed")

    whole, *split = running(
        *(cluster.create_pod({name: 1}) for name in (GPU, *["nvidia.com/mig-3g.40gb"] * 2))
    )

    assert held_gpus(whole, node) in ({0}, {2})
    expected = {frozenset({gpu.uuid, gpu.mig_devices[0].uuid}) for gpu in (node.gpus[1], node.gpus[3])}
    assert {frozenset(listed_uuids(pod)) for pod in split} == expected


@pytest.mark.private
@pytest.mark.node("h100-mig", gpu_count=2)
def test_single_offers_instances_as_gpus(cluster, node):
    for gpu in node.gpus:
        node.set_mig(gpu.index, ["3g.40gb", "3g.40gb"])
    cluster.start_plugin({GPU: 4}, "--mig-strategy=single")

    pods = running(*(cluster.create_pod({GPU: 1}) for _ in range(4)))

    expected = {frozenset({gpu.uuid, instance.uuid}) for gpu in node.gpus for instance in gpu.mig_devices}
    assert {frozenset(listed_uuids(pod)) for pod in pods} == expected


@pytest.mark.parametrize(
    ("strategy", "variable"),
    [
        ("envvar", "{uuid}"),
        ("volume-mounts", "/var/run/nvidia-container-devices"),
        ("cdi-annotations", "void"),
        ("cdi-cri", "void"),
    ],
)
def test_each_strategy_gives_a_pod_its_gpu_and_no_other(cluster, node, strategy, variable):
    cluster.configure(
        {
            "requests": {"accept-volume-mounts": strategy == "volume-mounts"},
            "kubernetes": {"allocation-policy": "enforce"},
        }
    )
    cluster.start_plugin({GPU: 8}, f"--device-list-strategy={strategy}")

    # Only one of these images asks for `all` by itself.
    pods = running(cluster.create_pod({GPU: 1}), cluster.create_pod({GPU: 1}, image=PLAIN_IMAGE))

    held = [held_gpus(pod, node) for pod in pods]
    assert held[0] != held[1]
    for pod, (index,) in zip(pods, held, strict=True):
        uuid = node.gpus[index].uuid
        assert listed_uuids(pod) == {uuid}
        assert pod.sh("echo $NVIDIA_VISIBLE_DEVICES").strip() == variable.format(uuid=uuid)
