"""The manifests in packaging/kubernetes, applied as they are, on a node that enforces allocations."""

import pytest

from gpu_runtime import __version__
from tests.harness import REPOSITORY
from tests.harness.archives import CUDA_IMAGE, write_archive
from tests.harness.chart import template
from tests.harness.claims import Claims, Container, example
from tests.harness.cluster import GPU
from tests.harness.control_plane import IDLE, running
from tests.harness.inspection import held_gpus, listed_uuids
from tests.harness.waiting import wait_for, wait_for_value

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


@pytest.fixture
def deploy_chart(cluster, node, _loaded_image):
    """`deploy_chart(pool)` applies what the chart makes of that pool, for a node that has gpu-runtime already."""
    path = cluster.machine.directory / "chart.yaml"

    def deploy(pool):
        off = {"enabled": False}
        values = {"installer": off, "detector": off, "admissionPolicy": off, "pools": {"default": pool}}
        roots = {"driver-root": node.driver_root, "dev-root": node.driver_root, "host-root": node.root}
        values["runtime"] = {key: str(root) for key, root in roots.items()}
        path.write_text(template(values, f"--namespace={NAMESPACE}", "--no-hooks").stdout)
        cluster.configure({"kubernetes": {"allocation-policy": "enforce", "exempt-namespaces": [NAMESPACE]}})
        cluster.kubectl("apply", "--validate=strict", "--filename", path)
        wait_for(is_ready, describe)

    def is_ready():
        pods = cluster.pods_in(NAMESPACE)
        return [pod.condition("Ready").get("status") for pod in pods] == ["True", "True"]

    def describe():
        ours = "--selector=app.kubernetes.io/part-of=gpu-runtime"
        commands = (("events",), ("logs", ours, "--prefix", "--ignore-errors"))
        return "".join(cluster.call("-n", NAMESPACE, *command).stdout for command in commands)

    yield deploy
    cluster.kubectl("delete", "--ignore-not-found", "--filename", path)
    wait_for(lambda: not cluster.pods_in(NAMESPACE), lambda: cluster.kubectl("events", "-n", NAMESPACE))


@pytest.mark.private
@pytest.mark.node("dgx-a100", gpu_count=1)
def test_four_pods_share_a_gpu_through_mps_while_its_daemon_lives(cluster, node, deploy_chart):
    deploy_chart({"config": {"sharing": {"mps": {"resources": [{"name": GPU, "replicas": 4}]}}}})
    cluster.wait_for_allocatable({GPU: 4})
    pods = running(*(cluster.create_pod({GPU: 1}) for _ in range(4)))
    ask = "printf '%s\\n' get_default_active_thread_percentage 'get_default_device_pinned_mem_limit 0'"
    ask += " | nvidia-cuda-mps-control"

    def ours(name):
        return next(pod for pod in cluster.pods_in(NAMESPACE) if pod.name.startswith(name))

    for number, pod in enumerate(pods):
        script = f"echo $CUDA_MPS_PIPE_DIRECTORY; {ask}; touch /dev/shm/{number}; ls /dev/shm | wc -l"
        assert pod.sh(script).split() == ["/mps/nvidia.com/gpu/pipe", "25.0", "20G", str(number + 1)]
        assert held_gpus(pod, node) == {0}
    assert node.gpus[0].compute_mode == 3
    labels = cluster.api("GET", "/api/v1/nodes")["items"][0]["metadata"]["labels"]
    assert (labels["nvidia.com/mps.capable"], labels["nvidia.com/gpu.sharing-strategy"]) == ("true", "mps")

    # A file in the place of its logs keeps the daemon from coming back before the kubelet has reported.
    home, supervisor = f"/run/nvidia/mps/daemons/{node.gpus[0].uuid}", ours("gpu-mps-supervisor")
    read_pid = f"cat {home}/pipe/nvidia-cuda-mps-control.pid"
    supervisor.sh(f"rm -r {home}/log; touch {home}/log; kill -9 $({read_pid})")
    cluster.wait_for_allocatable({})
    supervisor.sh(f"rm {home}/log")
    cluster.wait_for_allocatable({GPU: 4})
    assert pods[0].sh(ask).split() == ["25.0", "20G"]

    pid, plugin = supervisor.sh(read_pid), ours("gpu-device-plugin")
    cluster.kubectl("delete", "pod", "-n", NAMESPACE, plugin.name)
    pods[-1].delete()
    shm = {"name": "shm", "mountPath": "/dev/shm"}
    container = {"name": "main", "image": CUDA_IMAGE, "command": IDLE, "volumeMounts": [shm]}
    container |= {"imagePullPolicy": "Never", "resources": {"limits": {GPU: 1}}}
    wait_for(lambda: [pod for pod in cluster.pods_in(NAMESPACE) if "plugin" in pod.name])
    successor = ours("gpu-device-plugin")
    wait_for(lambda: successor.condition("Ready").get("status") == "True", successor.describe)
    (hiding,) = running(cluster.create_pod(containers=[container], volumes=[{"name": "shm", "emptyDir": {}}]))
    assert (supervisor.sh(read_pid), hiding.sh("ls /dev/shm").split()) == (pid, [])

    def warned():
        events = cluster.api("GET", "/api/v1/events?fieldSelector=reason=MPSMemoryHidden")["items"]
        return [event["involvedObject"]["name"] for event in events]

    wait_for_value(warned, [hiding.name])

    cluster.kubectl("delete", "daemonset", "-n", NAMESPACE, "gpu-mps-supervisor")
    wait_for_value(lambda: node.gpus[0].compute_mode, 0)


@pytest.mark.private
@pytest.mark.node("dgx-a100", gpu_count=2)
def test_the_example_claims_get_mps_and_an_interval(cluster, node, deploy_chart):
    deploy_chart({"service": "dra", "mps": True})
    claims = Claims(cluster, kubeconfig=None)
    claims.wait_for_published(node.gpus)

    def modes():
        return sorted((gpu.compute_mode, gpu.time_slice) for gpu in node.gpus)

    try:
        shared, _ = running(*claims.create([*example("mps"), *example("time-slicing")]))
        for number, name in enumerate(("server", "sidecar"), 1):
            script = (
                f"echo get_default_active_thread_percentage | nvidia-cuda-mps-control; touch /dev/shm/{name}"
            )
            assert Container(shared, name).sh(f"{script}; ls /dev/shm | wc -l").split() == [
                "50.0",
                str(number),
            ]
        assert modes() == [(0, 3), (3, 0)]
    finally:
        claims.close()
    assert modes() == [(0, 0), (0, 0)]
