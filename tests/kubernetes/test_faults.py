"""Faults as `kubectl` shows them, on a cluster that has the chart: one node with the plugin, and one with DRA.

The tests share one release, and each mends what it breaks.
"""

import json
import os
import time
from collections import Counter

import pytest

from tests.harness.archives import CUDA_IMAGE
from tests.harness.chart import Release
from tests.harness.claims import RESOURCES, example
from tests.harness.cluster import GPU
from tests.harness.control_plane import IDLE, running
from tests.harness.fleet import Fleet
from tests.harness.inspection import held_gpus
from tests.harness.machines import CONFIG
from tests.harness.metrics import metric
from tests.harness.waiting import wait_for, wait_for_value

TWO_GPUS = {"profile": "dgx-a100", "gpu_count": 2}
HARDWARE = {"plugin": TWO_GPUS, "dra": TWO_GPUS, "cpu": None}
VALUES = {
    "poolLabel": "kubernetes.io/hostname",
    "pools": {"dra": {"service": "dra", "args": ["--reconcile-interval=1"]}},
    "runtime": {"keep-driver": False, "kubernetes": {"exempt-workloads": ["default/agent"]}},
}
DAEMON_SETS = {"plugin": "gpu-device-plugin", "dra": "gpu-dra-driver-dra"}
CONDITIONS = {"plugin": "GPUProblem", "dra": "DRAGPUProblem"}
IDLE_ROUNDS = int(os.environ.get("GPU_RUNTIME_TEST_STARTS", "4"))
CTL = "/usr/local/bin/gpu-runtime-ctl"
NEWER_DRIVER = "560.35.03"


class Site:
    def __init__(self, fleet, release):
        self.fleet, self.release, self.workers = fleet, release, fleet.workers
        self.tenants = {}

    def devices(self):
        slices = self.fleet.api("GET", f"{RESOURCES}/resourceslices")["items"]
        return [device for each in slices for device in each["spec"].get("devices") or ()]

    def offered(self, name):
        if name == "dra":
            return sum("taints" not in device for device in self.devices())
        return self.workers[name].allocatable().get(GPU, 0)

    def condition(self, name):
        conditions = self.workers[name].node_object()["status"]["conditions"]
        return next((each["reason"] for each in conditions if each["type"] == CONDITIONS[name]), None)

    def wait_for_state(self, count, reason, names=CONDITIONS):
        def look():
            return {name: (self.offered(name), self.condition(name)) for name in names}

        expected = dict.fromkeys(names, (count, reason))
        wait_for(lambda: look() == expected, lambda: f"{look()}\n{self.release.describe()}", interval=0.1)

    def wait_for_event(self, kind, name, reason, words):
        """Waits until `kubectl describe` shows an Event with these words."""

        def lines():
            return self.fleet.kubectl("describe", kind, name).partition("\nEvents:")[2].splitlines()

        wait_for(lambda: any(reason in line and words in line for line in lines()), lines, interval=0.2)

    def service(self, name):
        return self.release.pod(DAEMON_SETS[name], name)

    def metric(self, name, **labels):
        text = self.service("plugin").run("busybox wget -qO- http://127.0.0.1:9400/metrics").output
        return metric(text, f"gpu_device_plugin_{name}", default=0, **labels)

    def health_in_pod(self):
        resources = self.tenants["dra"].container_status().get("allocatedResourcesStatus", ())
        return [device["health"] for claim in resources for device in claim.get("resources", ())]


@pytest.fixture(scope="module")
def site(in_sandbox, session_dir, image, plugin_image):
    gates = ("DRADeviceTaints", "ResourceHealthStatus")
    with Fleet(session_dir / "faults", image, HARDWARE, gates) as fleet:
        site = Site(fleet, Release(fleet, plugin_image))
        site.release.install(VALUES)
        for name in DAEMON_SETS:
            site.service(name)
        site.wait_for_state(2, "GPUsHealthy")
        # The kubelet of 1.34 shows health only if the pod's name for a claim is also the claim's own.
        claim = {"metadata": {"name": "gpu"}, "spec": example("one-each")[0]["spec"]["spec"]}
        fleet.api("POST", f"{RESOURCES}/namespaces/default/resourceclaims", claim)
        container = {
            "name": "main",
            "image": CUDA_IMAGE,
            "command": IDLE,
            "resources": {"claims": [{"name": "gpu"}]},
        }
        claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
        site.tenants["plugin"], site.tenants["dra"] = running(
            fleet.create_pod({GPU: 1}), fleet.create_pod(containers=[container], resourceClaims=claims)
        )
        yield site


def test_at_rest_the_services_write_nothing_and_hold_a_fixed_number_of_watches(site):
    accounts = ("gpu-device-plugin", "gpu-dra-driver", "gpu-node-installer")

    def requests():
        return [event for account in accounts for event in site.fleet.requests_by(account)]

    def count(verbs):
        return sum(event["verb"] in verbs for event in requests())

    def open_watches():
        stages = Counter()
        for event in requests():
            if event["verb"] == "watch" and "gpu-node-installer" not in event["user"]["username"]:
                key = event["user"]["username"].rpartition(":")[2], event["objectRef"]["resource"]
                stages[key] += 1 if event["stage"] == "ResponseStarted" else -1
        return stages

    wait_for(lambda: all("nvidia.com/gpu.product" in site.workers[name].labels() for name in DAEMON_SETS))
    writing = ("create", "update", "patch", "delete")
    writes = count(writing)
    for _ in range(IDLE_ROUNDS):  # each is a check of the slices
        lists = count(["list"])
        wait_for(lambda lists=lists: count(["list"]) > lists, interval=0.5)

    assert count(writing) == writes > 0
    assert open_watches() == {
        ("gpu-device-plugin", "nodes"): 1,
        ("gpu-dra-driver", "nodes"): 1,
        ("gpu-dra-driver", "resourceslices"): 1,
    }
    assert [event["requestURI"] for event in requests() if event["responseStatus"]["code"] == 403] == []


def test_xid_79_shows_on_the_node_and_the_pod_and_clears(site, report_seconds):
    wait_for_value(site.health_in_pod, ["Healthy"])
    failed = {}
    for name, pod in site.tenants.items():
        node = site.workers[name].node
        (index,) = held_gpus(pod, node)
        failed[name], began = node.gpus[index], time.monotonic()
        node.inject_xid(index, 79)
        site.wait_for_event("node", name, "GPUUnhealthy", f"({failed[name].uuid}) is unhealthy: XID 79")
        site.wait_for_event("pod", pod.name, "GPUUnhealthy", "XID 79")
        report_seconds(
            f"until kubectl describe shows XID 79 for the node and the pod ({name})", time.monotonic() - began
        )
    site.wait_for_state(1, "GPUUnhealthy")
    wait_for_value(site.health_in_pod, ["Unhealthy"])
    (taint,) = [taint for device in site.devices() for taint in device.get("taints", ())]
    assert (taint["key"], taint["value"], taint["effect"]) == ("gpu.nvidia.com/xid", "79", "NoSchedule")
    assert site.metric("pod_device_fault", pod=site.tenants["plugin"].name) == 1

    for name, gpu in failed.items():
        site.workers[name].machine.output(CTL, "undrain", gpu.uuid)
    site.wait_for_state(2, "GPUsHealthy")
    wait_for_value(site.health_in_pod, ["Healthy"])
    for pod in site.tenants.values():
        site.wait_for_event("pod", pod.name, "GPURecovered", "has recovered")


def test_a_typo_in_the_runtimes_configuration_withdraws_the_gpus_until_it_is_corrected(site, report_seconds):
    files = [site.workers[name].machine.path(CONFIG) for name in DAEMON_SETS]
    good, began = files[0].read_text(), time.monotonic()
    for file in files:
        file.write_text(good.replace("enforce", "enforced"))
    site.wait_for_state(0, "InvalidConfiguration")
    report_seconds("until a typo has withdrawn the GPUs", time.monotonic() - began)
    for name in DAEMON_SETS:
        site.wait_for_event("node", name, "InvalidConfiguration", "'enforced'")
        pod = site.service(name)
        wait_for_value(lambda pod=pod: pod.condition("Ready")["status"], "False")

    began = time.monotonic()
    for file in files:
        file.write_text(good)
    site.wait_for_state(2, "GPUsHealthy")
    report_seconds("until its correction has brought them back", time.monotonic() - began)


def test_a_cut_request_is_an_event_and_only_the_real_daemon_set_is_exempt(site):
    fleet, labels = site.fleet, {"app": "agent"}
    spec = {"nodeName": "plugin", "containers": [{"name": "main", "image": CUDA_IMAGE, "command": IDLE}]}
    template = {"metadata": {"labels": labels}, "spec": spec}
    daemon_set = {
        "metadata": {"name": "agent"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    fleet.api("POST", "/apis/apps/v1/namespaces/default/daemonsets", daemon_set)
    (agent,) = wait_for(lambda: [pod for pod in fleet.pods_in("default") if pod.name.startswith("agent-")])
    _, stray = running(agent, fleet.create_pod(nodeName="plugin"))

    assert (held_gpus(agent, site.workers["plugin"].node), stray.nvidia_nodes()) == ({0, 1}, set())
    site.wait_for_event("pod", stray.name, "GPURequestCut", "asked for 'all', but was allocated no GPU")
    assert site.metric("requests_cut_total", namespace="default", policy="enforce") == 1
    rows = [
        line for line in site.workers["plugin"].machine.output(CTL, "ps").splitlines() if agent.name in line
    ]
    assert [("exempt" in row, "unallocated" in row) for row in rows] == [(True, False)] * 2

    fleet.kubectl("create", "role", "pods", "--verb=create", "--resource=pods")
    fleet.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=tenant")
    manifest = fleet.machine.directory / "pod.json"
    for naming, is_refused in [
        ({"name": "agent-x7k2p"}, True),
        ({"generateName": "agent-"}, True),
        ({"generateName": "agent-test-"}, False),
    ]:
        manifest.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": naming, "spec": spec}))
        result = fleet.call("create", "--as=tenant", "--dry-run=server", "--validate=false", "-f", manifest)
        assert (result.returncode != 0, "is exempt" in result.stderr) == (is_refused, is_refused), (
            result.stderr
        )


def test_a_driver_upgrade_withdraws_the_gpus_and_its_reload_brings_them_back(site, report_seconds):
    nodes = [site.workers[name].node for name in DAEMON_SETS]
    for node in nodes:
        node.install_driver(NEWER_DRIVER)
    site.wait_for_state(0, "DriverUnusable")
    site.wait_for_event("node", "plugin", "DriverUnusable", NEWER_DRIVER)

    began = time.monotonic()
    for node in nodes:
        node.load_driver(NEWER_DRIVER)
    site.wait_for_state(2, "GPUsHealthy")
    report_seconds("until the GPUs are back after a reload", time.monotonic() - began)
    (pod,) = running(site.fleet.create_pod({GPU: 1}))
    assert NEWER_DRIVER in pod.sh("cat /proc/driver/nvidia/version")


def test_a_service_that_is_taken_off_its_node_leaves_no_slice_and_no_condition(site):
    for name in DAEMON_SETS:
        site.workers[name].label({"nvidia.com/gpu-runtime.deploy": "paused"})
    site.wait_for_state(0, None)
    assert site.fleet.api("GET", f"{RESOURCES}/resourceslices")["items"] == []
