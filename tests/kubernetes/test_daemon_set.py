"""The manifests in packaging/kubernetes, applied as they are, on a node that enforces allocations."""

import pytest

from gpu_runtime import __version__
from tests.harness import REPOSITORY
from tests.harness.archives import write_archive
from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import held_gpus, listed_uuids
from tests.harness.waiting import wait_for

MANIFESTS = REPOSITORY / "packaging/kubernetes"
NAMESPACE = "kube-system"


@pytest.fixture(scope="module")
def _loaded_image(_shared_cluster, plugin_image):
    names = {f"localhost/gpu-device-plugin:{__version__}": ()}
    _shared_cluster.load(write_archive(plugin_image, plugin_image.with_suffix(".tar"), names))


@pytest.fixture
def deploy(cluster, _loaded_image):
    """`deploy(name)` applies that directory of manifests, and gives the plugin's pod once it is ready."""
    applied = []

    def deploy(name):
        cluster.configure(
            {
                "kubernetes": {
                    "allocation-policy": "enforce",
                    "exempt-workloads": [f"{NAMESPACE}/gpu-device-plugin"],
                }
            }
        )
        cluster.wait_for_allocatable({})
        applied.append(MANIFESTS / name)
        result = cluster.call(
            "apply", "--validate=strict", "--warnings-as-errors", "--kustomize", applied[-1]
        )
        assert result.returncode == 0, result.stderr
        (pod,) = wait_for(
            lambda: cluster.pods_in(NAMESPACE), lambda: cluster.kubectl("events", "-n", NAMESPACE)
        )
        wait_for(lambda: pod.condition("Ready").get("status") == "True", pod.describe)
        return pod

    yield deploy
    for directory in applied:
        cluster.kubectl("delete", "--ignore-not-found", "--kustomize", directory)
    wait_for(lambda: not cluster.pods_in(NAMESPACE), lambda: cluster.kubectl("events", "-n", NAMESPACE))


def test_the_base_serves_pods_while_only_its_own_daemon_set_is_exempt(cluster, node, deploy):
    plugin = deploy("base")
    cluster.wait_for_allocatable({GPU: 8})

    allocated, unallocated = running(
        cluster.create_pod({GPU: 2}, runtimeClassName="nvidia"), cluster.create_pod()
    )

    assert len(held_gpus(allocated, node)) == 2
    assert held_gpus(unallocated, node) == set()
    rows = [line.split() for line in cluster.machine.ctl("ps").splitlines()]
    for name, notes in (f"{NAMESPACE}/{plugin.name}", "monitor,exempt"), (f"default/{allocated.name}", "-"):
        assert {row[-1] for row in rows if name in row} == {notes}
    assert plugin.container_status()["restartCount"] == 0


@pytest.mark.private
@pytest.mark.node("dgx-a100", gpu_count=2)
def test_the_pod_shares_the_hosts_drains_and_faults(cluster, node, deploy):
    cluster.configure({"data-dir": "/var/lib/gpu-runtime"})
    cluster.machine.ctl("drain", "0")
    deploy("base")
    cluster.wait_for_allocatable({GPU: 1})

    # The pod was given the drained GPU too, and so can offer it without a restart.
    cluster.machine.ctl("undrain", "0")
    cluster.wait_for_allocatable({GPU: 2})

    node.inject_xid(1, 48)
    cluster.wait_for_allocatable({GPU: 1})
    assert cluster.machine.path(f"/run/gpu-runtime-node/faults/{node.gpus[1].uuid}.xid.json").exists()


@pytest.mark.private
@pytest.mark.node("h100-mig", gpu_count=2)
def test_the_mig_overlay_follows_a_new_layout(cluster, node, deploy):
    plugin = deploy("mig")
    profiles = {"3g.40gb": 1, "2g.20gb": 1, "1g.10gb": 2}
    cluster.wait_for_allocatable(
        {GPU: 1} | {f"nvidia.com/mig-{name}": count for name, count in profiles.items()}
    )

    node.set_mig(1, ["7g.80gb"])
    cluster.wait_for_allocatable({GPU: 1, "nvidia.com/mig-7g.80gb": 1})

    (pod,) = running(cluster.create_pod({"nvidia.com/mig-7g.80gb": 1}))
    assert listed_uuids(pod) == {node.gpus[1].uuid, node.gpus[1].mig_devices[0].uuid}
    assert plugin.container_status()["restartCount"] == 0
