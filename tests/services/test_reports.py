"""What the two services tell the cluster of their faults, and what they offer meanwhile."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpu_runtime.rpc import drahealth_pb2
from gpu_runtime.rpc.client import dial
from tests.harness import REPOSITORY
from tests.harness.waiting import wait_for, wait_for_value
from tests.services.dra import NODE

pytestmark = [pytest.mark.private, pytest.mark.node("dgx-a100", gpu_count=2)]
XID_TAINT = {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"}


@pytest.fixture
def start_reporting(start, site):
    """Starts a plugin that has the API server."""
    flags = ("--node-name", NODE, "--kubeconfig", site.root / "kubeconfig", "--node-labels=false")
    return lambda *more, **options: start(*flags, *more, env={"no_proxy": "*"}, **options)


def wait_for_condition(site, kind, status, reason):
    def look():
        condition = site.api.conditions.get(kind, {})
        return condition.get("status"), condition.get("reason")

    wait_for_value(look, (status, reason))
    return site.api.conditions[kind]["message"]


def metric_shapes(service, prefix):
    families = text_string_to_metric_families(service.get("/metrics")[1])
    return {
        family.name.removeprefix(prefix): {name for sample in family.samples for name in sample.labels}
        for family in families
        if family.name.startswith(prefix)
    }


def test_a_plugin_with_no_healthy_gpu_says_so_everywhere(node, site, start_reporting):
    plugin = start_reporting()
    wait_for_condition(site, "GPUProblem", "False", "GPUsHealthy")

    node.inject_xid(0, 79)
    assert node.gpus[0].uuid in wait_for_condition(site, "GPUProblem", "True", "GPUUnhealthy")
    assert plugin.get("/readyz")[0] == 200
    node.inject_xid(1, 79)
    wait_for(lambda: plugin.get("/readyz")[0] == 503)
    assert "none of its devices is healthy: XID 79" in plugin.get("/readyz")[1]
    wait_for_value(lambda: len(site.api.events_of("GPUUnhealthy")), 2)

    plugin.stop()
    assert site.api.conditions == {}


@pytest.mark.exhaustive
@pytest.mark.node("h100-mig", gpu_count=1)
def test_a_passing_fault_of_a_mig_gpu_is_one_event_and_its_end_another(node, site, start_reporting):
    start_reporting("--mig-strategy=mixed", "--health-quiet-period=0.5")
    node.inject_xid(0, 32)
    (event,) = wait_for(lambda: site.api.events_of("GPURecovered"))
    assert (event["type"], node.gpus[0].uuid in event["message"]) == ("Normal", True)
    assert len(site.api.events_of("GPUUnhealthy")) == 1
    wait_for_condition(site, "GPUProblem", "False", "GPUsHealthy")


@pytest.mark.exhaustive
def test_a_plugin_offers_nothing_while_the_hosts_runtime_is_broken(kubelet, site, launcher, start_reporting):
    plugin = start_reporting("--host-mount=/", "--runtime-path", launcher.path)
    launcher.configure({"kubernetes": {"allocation-policy": "enforced"}})
    assert "enforced" in wait_for_condition(site, "GPUProblem", "True", "InvalidConfiguration")
    wait_for(lambda: len(kubelet.unhealthy()) == 2)
    assert (plugin.metric("ready"), plugin.metric("config_valid")) == (0, 0)
    assert plugin.metric("node_problem", code="configuration.invalid") == 1

    launcher.configure({"kubernetes": {}})
    wait_for(lambda: site.api.events_of("GPUsRestored"))
    wait_for_value(lambda: (kubelet.unhealthy(), plugin.metric("ready")), (set(), 1))


@pytest.mark.exhaustive
def test_a_driver_offers_nothing_while_the_host_has_no_hook(site, launcher):
    driver = site.start("--host-mount=/", "--hook-path", launcher.hook)
    wait_for(site.api.devices)
    aside = launcher.hook.rename(launcher.directory / "hook")
    assert str(launcher.hook) in wait_for_condition(site, "DRAGPUProblem", "True", "RuntimeMissing")
    wait_for_value(site.api.devices, {})
    assert driver.get("/readyz")[0] == 503

    aside.rename(launcher.hook)
    wait_for_value(lambda: len(site.api.devices()), 2)


@pytest.mark.parametrize("has_taints", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_driver_streams_health_and_taints_a_device_where_it_can(node, site, has_taints):
    site.api.has_taints = has_taints
    driver = site.start()
    assert "v1alpha1.DRAResourceHealth" in site.info.supported_versions
    failed = f"gpu-{node.gpus[0].minor}"
    with dial(site.info.endpoint) as channel:
        stream = channel.unary_stream("/v1alpha1.DRAResourceHealth/NodeWatchResources")(b"", 60)
        node.inject_xid(0, 79)
        for answer in map(drahealth_pb2.NodeWatchResourcesResponse.FromString, stream):
            health = {entry.device.device_name: entry.health for entry in answer.devices}
            if health.pop(failed, None) == drahealth_pb2.UNHEALTHY:
                break
    assert list(health.values()) == [drahealth_pb2.HEALTHY]
    expected = [XID_TAINT] if has_taints else "left out"
    wait_for_value(lambda: site.api.devices().get(failed, {"taints": "left out"}).get("taints"), expected)
    # No write in between had the failed GPU without its taint.
    assert site.api.writes == 2

    driver.stop()
    assert (site.api.slices, site.api.conditions) == ({}, {})


@pytest.mark.exhaustive
def test_both_services_have_the_same_metrics_and_the_reference_lists_them(node, site, start_reporting):
    plugin, driver = start_reporting(devices={"include": [0]}), site.start("--include=1")
    for index, service in enumerate((plugin, driver)):
        node.inject_xid(index, 79)
        wait_for(lambda service=service: "_device_fault{" in service.get("/metrics")[1])
    ours, theirs = metric_shapes(plugin, "gpu_device_plugin_"), metric_shapes(driver, "gpu_dra_driver_")

    assert ours.keys() ^ theirs.keys() == {"config_waiting", "claims", "publications"}
    assert ours | theirs == theirs | ours
    reference = (REPOSITORY / "docs/reference/cluster-faults.md").read_text()
    assert [name for name in ours | theirs if f"| `{name}" not in reference] == []
