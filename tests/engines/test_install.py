"""What `install` and `uninstall` write, judged by the engine that reads it."""

import json

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import LAUNCHER
from tests.harness.engines import Containerd, Docker, Podman
from tests.harness.inspection import assert_has_exactly, assert_has_nothing


def docker_runtimes(docker):
    info = json.loads(docker.output("info", "--format={{json .}}"))
    return info["DefaultRuntime"], {name: entry.get("path") for name, entry in info["Runtimes"].items()}


def restart(engine):
    engine.remove_containers()
    engine.stop()
    engine.start()


@pytest.mark.parametrize("version", Docker.sources)
def test_docker_is_as_it_was_after_uninstall(machine, node, archive, version):
    docker = Docker(machine, version)
    original = machine.path(docker.config).read_bytes()
    docker.install("--set-as-default")
    docker.start()
    docker.load(archive)
    default, programs = docker_runtimes(docker)
    assert (default, programs["nvidia"]) == ("nvidia", LAUNCHER)

    docker.uninstall()
    docker.stop()
    docker.uninstall()  # the hook's name stayed while dockerd could still call it
    docker.start()

    assert machine.path(docker.config).read_bytes() == original
    default, programs = docker_runtimes(docker)
    assert (default, programs.get("nvidia")) == ("runc", None)
    assert_has_nothing(docker.run(), node)
    assert "could not select device driver" in docker.refusal("--gpus", "all")


def test_docker_keeps_a_setting_made_between_install_and_uninstall(machine, archive):
    docker = Docker(machine, "26")
    docker.install("--set-as-default")
    edited = json.loads(machine.path(docker.config).read_text()) | {"labels": ["rack=7"]}
    machine.write(docker.config, json.dumps(edited))

    docker.uninstall()
    docker.start()
    docker.load(archive)

    assert docker.output("info", "--format={{.DefaultRuntime}} {{.Labels}}") == "runc [rack=7]\n"
    assert docker.run(image=PLAIN_IMAGE).sh("echo started") == "started\n"


@pytest.mark.parametrize("version", Containerd.sources)
@pytest.mark.parametrize("starting_from", ["a short file", "its full defaults", "no file"])
def test_containerd_reads_what_install_wrote_and_starts_after_uninstall(machine, version, starting_from):
    containerd = Containerd(machine, version)
    if starting_from == "its full defaults":
        machine.write(containerd.config, machine.output("containerd", "config", "default"))
    elif starting_from == "no file":
        machine.path(containerd.config).unlink()
    before = containerd.cri_runtimes()

    containerd.install("--set-as-default")
    containerd.start()

    default, programs = containerd.cri_runtimes()
    assert (default, programs["nvidia"]) == ("nvidia", LAUNCHER)
    assert "runc" in programs
    assert containerd.cri_is_serving()

    containerd.uninstall()
    restart(containerd)

    assert containerd.cri_runtimes() == before
    assert containerd.cri_is_serving()


@pytest.mark.parametrize("version", Podman.sources)
def test_podman_is_as_it_was_after_uninstall(machine, node, archive, version):
    podman = Podman(machine, version)
    podman.install("--set-as-default")
    podman.load(archive)
    assert_has_exactly(podman.run(), node, range(8))
    podman.remove_containers()

    podman.uninstall()

    assert_has_nothing(podman.run(), node)
