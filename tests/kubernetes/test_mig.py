"""Dynamic MIG and the label nvidia.com/mig.config, with a real scheduler and a real kubelet."""

import errno
import itertools
import json
import os
import sys

import pytest

from tests.harness.claims import Container, example
from tests.harness.cluster import GPU
from tests.harness.control_plane import running
from tests.harness.inspection import listed_uuids
from tests.harness.machines import Daemon
from tests.harness.mig_trap import TRAP
from tests.harness.probe import PERMITTED
from tests.harness.waiting import wait_for
from tests.services.dra import MAIN

pytestmark = pytest.mark.private


@pytest.fixture
def change_pod_spec(node):
    def change(spec):
        (container,) = spec["containers"]
        container["args"].append("--dynamic-mig=true")
        container["env"].append({"name": "NVIDIA_MIG_CONFIG_DEVICES", "value": "all"})
        # Where the simulated NVML writes its changes.
        spec["volumes"].append({"name": "hardware", "hostPath": {"path": str(node.root)}})
        container["volumeMounts"].append({"name": "hardware", "mountPath": str(node.root)})

    return change


def count_published(claims):
    return sum(len(each["spec"].get("devices") or ()) for each in claims.slices())


def with_profiles(objects, renames):
    text = json.dumps(objects)
    for old, new in renames.items():
        text = text.replace(old, new)
    return json.loads(text)


@pytest.mark.node("a100-40gb")
def test_instances_are_made_for_a_pod_and_their_room_goes_to_the_next(node, claims, daemon_set):
    wait_for(lambda: count_published(claims) == 25, daemon_set.describe)
    four = with_profiles(example("mig"), {"1g.10gb": "1g.5gb", "2g.20gb": "2g.10gb", "3g.40gb": "3g.20gb"})

    (pod,) = running(*claims.create(four))

    (gpu,) = node.gpus
    minors = [minor for device in gpu.mig_devices for minor in device.cap_minors]
    script = "; ".join(f"probe mknod {node.majors['nvidia-caps']} {minor}" for minor in minors)
    held = []
    for name in ("small-a", "small-b", "medium", "large"):
        container = Container(pod, name)
        listed = listed_uuids(container)
        (own,) = (device for device in gpu.mig_devices if device.uuid in listed)
        for minor, answer in zip(minors, container.sh(script).split(), strict=True):
            assert int(answer) in (PERMITTED if minor in own.cap_minors else (errno.EPERM,)), (name, minor)
        held.append(own)
    assert [device.profile for device in held] == ["1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb"]
    assert set(held) == set(gpu.mig_devices)
    whole = with_profiles(example("dynamic-mig"), {"1g.5gb": "7g.40gb"})

    claims.delete_all()

    assert node.gpus[0].gpu_instances == ()
    (pod,) = running(*claims.create(whole))
    (device,) = node.gpus[0].mig_devices
    assert device.profile == "7g.40gb" and device.uuid in listed_uuids(pod)
    (small,) = claims.create(with_profiles(example("dynamic-mig"), {"on-demand": "small"}))
    assert "cannot allocate all claims" in small.wait_until_unschedulable()


@pytest.mark.node("a100-40gb")
def test_a_driver_that_is_killed_leaks_nothing_and_spares_an_administrators_instance(cluster, node, claims):
    """It is killed between the two halves of an instance, or with GPU_RUNTIME_TEST_STARTS at each step in turn."""
    trap = cluster.machine.directory / "trap"
    command = [sys.executable, "-c", TRAP.format(str(trap)) + MAIN, *claims.command[1:], "--dynamic-mig=true"]
    node.set_mig(0, ["1g.5gb"])
    theirs = node.gpus[0].mig_devices

    def start():
        claims.stop_driver()
        claims.driver = Daemon(cluster.machine, command, ready=["true"])
        wait_for(lambda: count_published(claims) == 19, claims.driver.log.read_text)

    start()
    for step in itertools.count() if "GPU_RUNTIME_TEST_STARTS" in os.environ else [3]:
        trap.write_text(str(step))
        (pod,) = claims.create(with_profiles(example("dynamic-mig"), {"1g.5gb": "2g.10gb"}))
        wait_for(lambda: not trap.exists() or pod.status()["phase"] == "Running", pod.describe)  # noqa: B023
        claims.delete(pod)
        wait_for(lambda: not trap.exists() or not claims.uids())
        if trap.exists():
            print(f"killed at {step} steps")
            assert step >= 10
            break
        claims.driver.wait_until_ended()
        start()
        claims.delete_all()
        wait_for(lambda: len(node.gpus[0].gpu_instances) == 1, claims.driver.log.read_text)
        print(f"after step {step}, the CDI directory has {claims.specs() or 'nothing'}")
        assert not [name for name in claims.specs() if name.endswith(".json")]
        assert node.gpus[0].mig_devices == theirs
    trap.unlink(missing_ok=True)


@pytest.mark.node("h100-mig", gpu_count=3)
def test_the_label_changes_resources_and_labels_and_pods_on_other_gpus_go_on(cluster, node):
    def entry(index, devices):
        return {"devices": [index], "mig-enabled": devices is not None, "mig-devices": devices or {}}

    def choose(name):
        cluster.api("PATCH", cluster.path, {"metadata": {"labels": {"nvidia.com/mig.config": name}}})

    def label(name):
        return cluster.api("GET", cluster.path)["metadata"]["labels"].get(f"nvidia.com/{name}")

    layouts = cluster.machine.directory / "layouts.yaml"
    wanted = {"split": [entry(2, {"2g.20gb": 3})], "joined": [entry(1, None), entry(2, None)]}
    layouts.write_text(json.dumps({"version": "v1", "mig-configs": wanted}))
    mig = {
        f"nvidia.com/mig-{name}": count for name, count in (("3g.40gb", 1), ("2g.20gb", 1), ("1g.10gb", 2))
    }
    flags = ("--mig-strategy=mixed", "--mig-manager=true", f"--mig-config-file={layouts}")
    cluster.start_plugin(
        {GPU: 2, **mig}, *flags, f"--node-name={cluster.name}", f"--kubeconfig={cluster.kubeconfig}"
    )
    (pod,) = running(cluster.create_pod({"nvidia.com/mig-3g.40gb": 1}))
    had = listed_uuids(pod)
    try:
        choose("split")

        wait_for(lambda: label("mig.config.state") == "success", cluster.plugin.log.read_text)
        cluster.wait_for_allocatable(mig | {GPU: 1, "nvidia.com/mig-2g.20gb": 4})
        wait_for(lambda: label("mig-2g.20gb.count") == "4")
        assert listed_uuids(pod) == had and pod.container_status()["restartCount"] == 0

        choose("joined")

        events = "/api/v1/events?fieldSelector=reason=MigLayoutPending"
        assert f"default/{pod.name}" in wait_for(lambda: cluster.api("GET", events)["items"])[0]["message"]
        assert label("mig.config.state") == "pending" and len(node.gpus[2].mig_devices) == 3
        pod.delete()
        wait_for(lambda: label("mig.config.state") == "success", cluster.plugin.log.read_text)
        cluster.wait_for_allocatable({GPU: 3})
    finally:
        choose(None)
    wait_for(lambda: label("mig.config.state") is None)
