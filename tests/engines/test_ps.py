"""`gpu-runtime-ctl ps` with several engines on one machine."""

import json

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import Setup, cdi_device, gpus_flag, named_runtime, runc_binary
from tests.harness.engines import Containerd, Docker, Podman, RootlessPodman


def holders(machine):
    return json.loads(machine.ctl("ps", "--json"))["holders"]


def summary(machine):
    return {
        (row["device"]["index"], row["container"]["engine"], row["container"]["name"], row["shared"])
        for row in holders(machine)
    }


def test_docker_and_podman_side_by_side(machine, archive):
    docker, podman, rootless = Docker(machine, "26"), Podman(machine, "5"), RootlessPodman(machine, "5")
    docker.install()
    docker.start()
    for engine in (docker, podman, rootless):
        engine.load(archive)
    wrapped = docker.run(*named_runtime(docker, "0"))
    hooked = docker.run(*gpus_flag(docker, "1"))
    by_cdi = podman.run(*cdi_device(podman, "1,2"))
    unprivileged = rootless.run(*cdi_device(rootless, "3"))
    docker.run(image=PLAIN_IMAGE)
    docker.exec(wrapped)
    podman.exec(by_cdi)

    assert len(holders(machine)) == 5
    assert summary(machine) == {
        ("0", "docker", wrapped.name, False),
        ("1", "docker", hooked.name, True),
        ("1", "podman", by_cdi.name, True),
        ("2", "podman", by_cdi.name, False),
        ("3", "podman", unprivileged.name, False),
    }

    docker.output("kill", hooked.name)
    docker.output("rename", wrapped.name, "trainer")
    podman.output("rename", by_cdi.name, "server")

    assert summary(machine) == {
        ("0", "docker", "trainer", False),
        ("1", "podman", "server", False),
        ("2", "podman", "server", False),
        ("3", "podman", unprivileged.name, False),
    }


def test_a_pods_container_is_named_and_its_pause_container_left_out(engine_for, archive):
    containerd = engine_for(Setup(Containerd, "1.7"))

    def run(namespace, devices, annotations):
        flags = [f"--annotation=io.kubernetes.cri.{key}={value}" for key, value in annotations.items()]
        containerd.environment["CONTAINERD_NAMESPACE"] = namespace
        try:
            return containerd.run(*runc_binary(containerd, devices), *flags)
        finally:
            del containerd.environment["CONTAINERD_NAMESPACE"]

    containerd.load(archive, "k8s.io")
    pod = {"sandbox-namespace": "ml", "sandbox-name": "train-0", "sandbox-uid": "839d72b2"}
    pause = run("k8s.io", "0", pod | {"container-type": "sandbox"})
    main = run(
        "k8s.io",
        "0",
        pod | {"container-type": "container", "container-name": "main", "sandbox-id": pause.name},
    )
    outsider = run("default", "1", pod | {"container-type": "container", "container-name": "main"})

    rows = holders(containerd.machine)

    assert [(row["container"]["engine"], row["container"]["id"], row["kubernetes"]) for row in rows] == [
        (
            "containerd",
            main.name,
            {"namespace": "ml", "pod": "train-0", "pod_uid": "839d72b2", "container": "main"},
        ),
        ("containerd", outsider.name, None),
    ]
