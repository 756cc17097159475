"""A Kubernetes container is held to what the kubelet's checkpoint says that it was allocated."""

import base64
import json

import pytest

from tests.harness.crio import crio_container
from tests.harness.inspection import driver_version, open_gpus
from tests.harness.specs import privileged

pytestmark = pytest.mark.private
POD = "839d72b2-2fcb-4351-ba41-4e29a128af2a"
OTHER_POD = "11111111-2fcb-4351-ba41-4e29a128af2a"


def containerd(uid=POD, name="main", namespace="team", pod="web"):
    fields = {
        "container-type": "container",
        "sandbox-uid": uid,
        "container-name": name,
        "sandbox-namespace": namespace,
        "sandbox-name": pod,
    }
    return {f"io.kubernetes.cri.{key}": value for key, value in fields.items()}


def crio(uid=POD):
    return crio_container(uid)["annotations"]


def field(number, data):
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


def entry(ids, uid=POD, name="main", **env):
    response = b"".join(
        field(1, field(1, key.encode()) + field(2, value.encode())) for key, value in env.items()
    )
    return {
        "PodUID": uid,
        "ContainerName": name,
        "ResourceName": "nvidia.com/gpu",
        "DeviceIDs": {"0": ids},
        "AllocResp": base64.b64encode(response).decode(),
    }


@pytest.fixture
def checkpoint(launcher, workdir):
    path = workdir / "checkpoint"
    launcher.configure(
        {
            "kubernetes": {
                "allocation-policy": "enforce",
                "checkpoint": str(path),
                "exempt-namespaces": ["system"],
            }
        }
    )
    return path


@pytest.fixture
def allocate(checkpoint):
    return lambda *entries: checkpoint.write_text(
        json.dumps({"Data": {"PodDeviceEntries": list(entries) or None}})
    )


@pytest.fixture
def pod(make_container):
    def pod(devices, annotations=None, env=None, edit=None):
        def annotate(spec):
            spec["annotations"] = containerd() if annotations is None else annotations
            if edit:
                edit(spec)

        return make_container(env={"NVIDIA_VISIBLE_DEVICES": devices} | (env or {}), edit=annotate)

    return pod


def warnings(launcher, container):
    return [each["message"] for each in launcher.records(container.id) if each["event"] == "warning"]


def test_the_log_names_the_pod_and_only_the_exempt_workload_keeps_its_gpus(checkpoint, pod, node, launcher):
    settings = {
        "allocation-policy": "enforce",
        "checkpoint": str(checkpoint),
        "exempt-workloads": ["ops/agent"],
    }
    launcher.configure({"kubernetes": settings})
    agent, imitator = (
        pod("0", containerd(namespace=name, pod="agent-x7k2p")).start() for name in ("ops", "team")
    )

    assert (open_gpus(agent, node), open_gpus(imitator, node)) == ({0}, set())
    (grant,), (excess, warning) = launcher.records(agent.id), launcher.records(imitator.id)
    assert grant["pod"] == {"namespace": "ops", "name": "agent-x7k2p", "uid": POD, "container": "main"}
    assert excess["pod"] == warning["pod"] == grant["pod"] | {"namespace": "team"}
    assert (excess["policy"], excess["excess"], excess["allocated"]) == ("enforce", ["0"], [])
    assert "team/agent-x7k2p" in warning["message"]


def test_a_pod_gets_its_own_gpus_or_fewer_whatever_it_asks_for(allocate, pod, node, launcher):
    uuids = [gpu.uuid for gpu in node.gpus]
    allocate(
        entry([uuids[1] + "::2", uuids[2]]), entry([uuids[3]], uid=OTHER_POD), entry([uuids[4]], name="side")
    )

    for asked, gets, is_excess in [
        (f"{uuids[1]},{uuids[2]}", {1, 2}, False),
        ("2", {2}, False),
        ("none", set(), False),
        ("all", {1, 2}, True),
        (uuids[3], {1, 2}, True),
        ("1,4", {1, 2}, True),
        ("nvidia.com/gpu=3", {1, 2}, True),
    ]:
        container = pod(asked).start()
        assert (open_gpus(container, node), bool(warnings(launcher, container))) == (gets, is_excess), asked


@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", ["enforce", "warn", "ignore"])
def test_in_a_pod_any_is_the_allocation_whatever_the_settings(
    allocate, checkpoint, pod, node, launcher, policy
):
    launcher.configure(
        {
            "kubernetes": {"allocation-policy": policy, "checkpoint": str(checkpoint)},
            "sharing": {"policy": "exclusive", "indices-as-counts": True},
        }
    )
    allocate(entry([node.gpus[0].uuid]))

    for asked in ("any", "any:4", "0"):
        assert open_gpus(pod(asked).start(), node) == {0}, asked
    unallocated = pod("any", containerd(OTHER_POD)).start()
    assert unallocated.nvidia_nodes() == set()
    assert "is nothing" in warnings(launcher, unallocated)[0]


@pytest.mark.parametrize("state", ["missing", "empty"])
def test_with_no_allocation_it_starts_with_nothing_even_with_no_driver(allocate, pod, node, state):
    if state == "empty":
        allocate()
    node.load_driver(None)
    hook = {"path": "/usr/bin/nvidia-container-runtime-hook"}

    container = pod("all", edit=lambda spec: spec.update(hooks={"prestart": [hook]})).start()

    assert (container.nvidia_nodes(), driver_version(container)) == (set(), None)


@pytest.mark.node("h100-mig")
def test_a_mig_device_gives_neither_its_sibling_nor_the_extras(allocate, pod, node):
    own, sibling = node.gpus[1].mig_devices[:2]
    allocate(entry([own.uuid], NVIDIA_IMEX_CHANNELS="0"), entry([node.gpus[0].uuid], name="side"))

    container = pod(sibling.uuid, env={"NVIDIA_IMEX_CHANNELS": "0,7"}).start()
    manager = pod("0", containerd(name="side"), {"NVIDIA_MIG_CONFIG_DEVICES": "all"}, privileged).start()

    assert container.listdir("/dev/nvidia-caps") == {f"nvidia-cap{minor}" for minor in own.cap_minors}
    assert container.listdir("/dev/nvidia-caps-imex-channels") == {"channel0"}
    assert (open_gpus(manager, node), manager.exists("/dev/nvidia-caps")) == ({0}, False)


def test_neither_an_outdated_index_nor_another_vendors_id_is_trusted(allocate, pod, node):
    allocate(entry([node.gpus[2].uuid], NVIDIA_VISIBLE_DEVICES="0"), entry(["gpu-0"], name="side"))

    assert open_gpus(pod("0").start(), node) == {2}
    assert pod("all", containerd(name="side")).start().nvidia_nodes() == set()


def test_cdi_names_of_any_vendor_are_held_to_the_allocation(allocate, launcher, pod, node, workdir):
    launcher.configure({"cdi-spec-dirs": [str(workdir)]})
    spec = launcher.ctl("cdi", "generate", "--hook-path", launcher.hook).stdout
    (workdir / "ours.yaml").write_text(spec)
    (workdir / "alias.yaml").write_text(spec.replace("nvidia.com/gpu", "example.com/gpu"))
    allocate(entry([node.gpus[0].uuid, node.gpus[2].uuid]))

    assert open_gpus(pod("nvidia.com/gpu=0").start(), node) == {0}
    stray = containerd(name="side") | {"cdi.k8s.io/x": "example.com/gpu=0"}
    assert pod("void", stray).start().nvidia_nodes() == set()


def test_each_engine_identifies_the_pod_in_its_own_way(allocate, launcher, pod, node):
    allocate(entry([node.gpus[1].uuid]), entry([node.gpus[3].uuid], uid=OTHER_POD))

    def minors(annotations, cgroup):
        bundle = pod("all", annotations, edit=lambda spec: spec["linux"].update(cgroupsPath=cgroup)).bundle
        result = launcher.run("--dry-run", "-b", bundle.path)
        if result.returncode:
            return result.stderr
        return [
            each["path"]
            for each in json.loads(result.stdout)["linux"]["devices"]
            if each["path"][-1].isdigit()
        ]

    own = [f"/dev/nvidia{node.gpus[1].minor}"]
    assert minors(crio(), "/crio-1") == own
    assert minors({}, f"/kubepods/burstable/pod{POD}/1") == own
    assert minors({}, f"kubepods-besteffort-pod{POD.replace('-', '_')}.slice:docker:1") == own
    assert len(minors({}, "/docker/1")) == len(minors(containerd(namespace="system"), "/k8s.io/1")) == 8
    for forged in (
        minors(crio() | containerd(OTHER_POD), "/crio-1"),
        minors(crio() | containerd(namespace="system"), "/crio-1"),
        minors(containerd(OTHER_POD), f"/kubepods/pod{POD}/1"),
        minors({}, "/kubepods/1"),
    ):
        assert "does not say which pod" in forged


def test_an_unreadable_checkpoint_refuses_only_under_enforce(checkpoint, launcher, pod, node):
    checkpoint.write_text('{"Data": {"PodDev')
    assert f"cannot read the kubelet's allocations in {checkpoint}" in pod("0").refusal().message

    launcher.configure({"kubernetes": {"checkpoint": str(checkpoint)}})
    container = pod("0").start()
    assert (open_gpus(container, node), len(warnings(launcher, container))) == ({0}, 1)


@pytest.mark.parametrize(("policy", "warned"), [("warn", 1), ("ignore", 0)])
@pytest.mark.matrix
def test_the_other_policies_grant_what_is_asked(checkpoint, launcher, pod, node, policy, warned):
    launcher.configure({"kubernetes": {"allocation-policy": policy, "checkpoint": str(checkpoint)}})

    container = pod("all").start()

    assert open_gpus(container, node) == set(range(8))
    assert sum("allocated nothing" in each for each in warnings(launcher, container)) == warned
