"""gpu-runtime is installed, but a real, running engine does not use it. doctor names the missing step."""

import json

from tests.harness.engines import Containerd, Docker
from tests.harness.launchers import CTL
from tests.harness.machines import Daemon

SOCKET = "/run/containerd/containerd.sock"


def verdicts(engine, **options):
    """doctor's findings on this engine, by id."""
    report = json.loads(engine.machine.run(CTL, "doctor", "--json", **options).stdout)
    return {each["id"]: each for each in report["findings"] if each["id"].startswith(f"{engine.name}.")}


def test_docker_from_not_installed_to_working(machine):
    docker = Docker(machine, "26")
    docker.start()
    assert list(verdicts(docker)) == ["docker.not-installed"]

    docker.install()
    assert verdicts(docker)["docker.not-restarted"]["command"] == "sudo systemctl restart docker"

    docker.stop()
    docker.start()
    assert list(verdicts(docker)) == ["docker.not-default"]

    machine.path("/usr/local/bin/nvidia-container-runtime-hook").unlink()
    assert "could not select device driver" in verdicts(docker)["docker.gpus-no-hook"]["cause"]


def test_docker_that_reads_another_file(machine):
    docker = Docker(machine, "20.10")
    machine.write("/etc/docker/other.json", machine.path(docker.config).read_text())
    docker.install()
    Daemon(machine, ["dockerd", "--config-file", "/etc/docker/other.json"], ready=["docker", "version"])

    assert "--engine-config /etc/docker/other.json" in verdicts(docker)["docker.other-config"]["command"]


def test_containerd_from_another_file_to_working(machine):
    containerd, other = Containerd(machine, "1.7"), "/etc/containerd/other.toml"
    machine.write(other, machine.path(containerd.config).read_text())
    containerd.install()
    daemon = Daemon(machine, ["containerd", "--config", other], ready=["test", "-S", SOCKET])
    assert list(verdicts(containerd)) == ["containerd.other-config"]

    containerd.install("--engine-config", other, "--set-as-default")
    assert list(verdicts(containerd)) == ["containerd.not-restarted"]

    daemon.stop()
    containerd.start()
    [(name, finding)] = verdicts(containerd).items()
    assert name == "containerd.not-default"
    assert "runtimeClassName" in finding["cure"]


def test_containerd_with_its_cri_turned_off(machine):
    containerd = Containerd(machine, "1.6")
    machine.write(containerd.config, "version = 2\n")
    containerd.install()
    installed = machine.path(containerd.config).read_text()
    machine.write(containerd.config, 'disabled_plugins = ["io.containerd.grpc.v1.cri"]\n' + installed)
    containerd.start()

    assert "disabled_plugins" in verdicts(containerd)["containerd.no-cri"]["cure"]


def test_containerd_that_ignores_our_entry_is_found_out_without_grpcio(machine):
    containerd = Containerd(machine, "2")
    machine.write(containerd.config, 'version = 2\nimports = ["conf.d/*.toml"]\n')
    containerd.install("--set-as-default")
    machine.write("/etc/containerd/conf.d/99-other.toml", "version = 3\n")
    machine.write("/etc/no-grpc/grpc.py", "raise ImportError")
    containerd.start()

    found = verdicts(containerd, env={"PYTHONPATH": "/etc/no-grpc"})

    assert list(found) == ["containerd.not-heeded", "containerd.unseen"]
    assert "mix versions" in found["containerd.not-heeded"]["cure"]
    assert "install --engine containerd --set-as-default &&" in found["containerd.not-heeded"]["command"]

    containerd.install("--set-as-default")
    assert "containerd.ok" in verdicts(containerd, env={"PYTHONPATH": "/etc/no-grpc"})
