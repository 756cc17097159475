"""Follows docs/guides/migrating.md on a host that has NVIDIA's toolkit and running containers.

The commands are read from the guide. After each of its steps, `Migration.check` tries what must never break.
"""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.harness.archives import write_archive
from tests.harness.guides import read_commands
from tests.harness.probe import PERMITTED
from tests.packaging import toolkit, toolkit_program
from tests.packaging.engine_hosts import DockerHost, install_podman

IMAGE = "ubuntu:24.04"
GPU_0 = "--gpus=device=0"
RELOAD = "sudo systemctl reload docker"
CONFIG = "/etc/gpu-runtime/config.yaml"
DAEMON_JSON = "/etc/docker/daemon.json"
OUR_SPEC = "/var/run/cdi/gpu-runtime.yaml"
OUR_UNIT = "gpu-runtime.service"

# Who gives a container its GPU: we do, or the toolkit of that version does.
US, TOOLKIT, NEWER_TOOLKIT, NOBODY = "gpu-runtime", "1.18.1", "1.20.0", None

# The guide's headings.
INSTALL, TRY, SWITCH = "1. Install beside the toolkit", "2. Try it under another name", "3. Switch"
SWITCH_CDI, CHECK = "4. Switch CDI over", "5. Check"
UPGRADE_TOOLKIT, REMOVE_TOOLKIT = "Upgrading the toolkit", "Removing the toolkit"
PODMAN, UPGRADE_US = "On a Podman host", "Upgrading gpu-runtime"
GET_TOOLKIT, UNINSTALL = "1. Get the toolkit again", "2. Uninstall"
SWITCH_CDI_BACK, PURGE = "3. Switch CDI back", "4. Remove the package"


class Grant(NamedTuple):
    """What a container has, as seen from inside."""

    toolkit: str  # the version that signed it
    nodes: set  # of GPUs
    reachable: set  # the GPUs that its device cgroup lets it open
    listed: list  # the UUIDs in `nvidia-smi -L`


class ToolkitHost:
    """A host with the toolkit's packages, on which a reader types the guide's commands."""

    def __init__(self, machine, node, directory):
        self.machine, self.node, self._directory = machine, node, directory
        self._commands = read_commands("migrating.md")
        machine.write("/usr/local/bin/sudo", '#!/bin/sh\nexec "$@"\n')
        machine.path("/usr/local/bin/sudo").chmod(0o755)
        machine.write("/etc/apt/apt.conf.d/test", 'APT::Get::Assume-Yes "true";\n')
        machine.write("/etc/apt/sources.list", f"deb [trusted=yes] file:{directory}/nvidia ./\n")
        self.publish_toolkit(TOOLKIT)
        machine.sh("apt update; apt install nvidia-container-toolkit")

    def publish_toolkit(self, version):
        toolkit.publish_toolkit(self._directory / "nvidia", version, self.node)

    def build_package(self, deb):
        """Leave that package where `make deb` would."""
        shutil.rmtree(self._directory / "dist", ignore_errors=True)
        (self._directory / "dist").mkdir()
        shutil.copy(deb, self._directory / "dist")

    def follow(self, heading, *, without=None):
        """Type the guide's commands under that heading, and give their output."""
        return "".join(self._type(command) for command in self._commands[heading] if command != without)

    def install(self, deb):
        """Follow the first step, and add the simulated node's roots to the file that the package wrote."""
        self.build_package(deb)
        output = self.follow(INSTALL)
        converted = self.machine.path(CONFIG).read_text()
        self.machine.use_node(self.node)
        self.machine.write(CONFIG, f"{converted}\n{self.machine.path(CONFIG).read_text()}")
        return output

    def setting(self, key):
        return json.loads(self.machine.sh("gpu-runtime-ctl config --json"))["settings"][key]["value"]

    def cdi_specs(self):
        return set(self.machine.sh("ls /etc/cdi/* /var/run/cdi/* 2>/dev/null || true").split())

    def _type(self, command):
        return self.machine.sh(f"cd {self._directory}; {command}")


class Migration(ToolkitHost):
    """A host on which the toolkit is Docker's default runtime, so that every container is at stake."""

    def __init__(self, machine, node, directory, archive, *, systemd):
        super().__init__(machine, node, directory)
        self.systemd = systemd
        entry = {"args": [], "path": "nvidia-container-runtime"}
        settings = {"default-runtime": "nvidia", "runtimes": {"nvidia": entry}}
        self.docker = DockerHost(machine, settings, systemd=systemd)
        assert self.docker.info()["CgroupDriver"] == ("systemd" if systemd else "cgroupfs")
        machine.sh(f"docker load --input {archive}")
        self._grantors, self._started = {}, {}  # by the name of each running container
        self.start("train", TOOLKIT)
        self.start("web", NOBODY)

    def start(self, name, grantor):
        """Start a container that every later `check` expects to find running."""
        gpus = "" if grantor is NOBODY else GPU_0
        self.machine.sh(
            f"docker run -d --restart=always --stop-timeout=0 --name={name} {gpus} {IMAGE} sleep 1d"
        )
        self._grantors[name] = grantor
        self._started |= self._start_times(name)

    def check(self, grantor):
        """No container has noticed, `train` and `web` can be restarted, and `grantor` serves `--gpus`."""
        if self.systemd:
            self.machine.sh("systemctl daemon-reload")
        assert self._start_times(*self._started) == self._started
        self._enter(*self._grantors)

        self.machine.sh("docker restart train web")
        self._grantors["train"] = grantor
        self._started |= self._start_times("train", "web")
        self._enter("train", "web")

        run = ("docker", "run", "--rm", GPU_0)
        if grantor is NOBODY:
            assert self.machine.run(*run, IMAGE, "true").returncode != 0, "a new job would run with no GPU"
            self.machine.sh(f"docker run --rm {IMAGE} true")
            return
        assert self._look(*run, IMAGE) == self._grant_by(grantor)
        # Under plain runc, Docker calls the hook that has NVIDIA's name. The stand-in's opens no cgroup.
        by_hook = (
            self._grant_by(grantor) if grantor == US else self._grant_by(grantor)._replace(reachable=set())
        )
        assert self._look(*run, "--runtime=runc", IMAGE) == by_hook

    def check_a_restart_of_docker(self, grantor):
        """Every container comes back by itself, and can then be removed with its shim."""
        self.docker.restart()
        for name, earlier in self._grantors.items():
            self._grantors[name] = NOBODY if earlier is NOBODY else grantor
            self.machine.wait_for(f"docker exec {name} true")
        self._enter(*self._grantors)
        self.machine.sh(f"docker rm --force {' '.join(self._grantors)}")
        self.machine.wait_for("! grep -qsx containerd-shim /proc/[0-9]*/comm")

    def _type(self, command):
        if command != RELOAD:
            return super()._type(command)
        self.docker.reload()
        return ""

    def _start_times(self, *names):
        containers = json.loads(self.machine.sh(f"docker inspect {' '.join(names)}"))
        return {container["Name"][1:]: container["State"]["StartedAt"] for container in containers}

    def _enter(self, *names):
        for name in names:
            assert self._look("docker", "exec", name) == self._grant_by(self._grantors[name]), name

    def _look(self, *docker_command):
        """Ask everything in one script, since each call of Docker is slow."""
        major = self.node.majors["nvidia"]
        parts = (
            f"cat {toolkit_program.SIGNATURE} || echo {{}}",
            "ls /dev/nvidia[0-9]* || true",
            "; ".join(f"probe mknod {major} {gpu.minor}" for gpu in self.node.gpus),
            "nvidia-smi -L || true",
        )
        script = "exec 2>/dev/null; " + "; printf '\\f'; ".join(parts)
        result = self.machine.run(*docker_command, "sh", "-c", script)
        assert result.returncode == 0, result.stdout + result.stderr
        signature, nodes, errors, smi = result.stdout.split("\f")
        reachable = {index for index, error in enumerate(errors.split()) if int(error) in PERMITTED}
        version = json.loads(signature).get("version", "")
        return Grant(version, set(nodes.split()), reachable, re.findall(r"GPU-[\w-]+", smi))

    def _grant_by(self, grantor):
        if grantor is NOBODY:
            return Grant("", set(), set(), [])
        gpu = self.node.gpus[0]
        version, listed = ("", [gpu.uuid]) if grantor == US else (grantor, [])
        return Grant(version, {f"/dev/nvidia{gpu.minor}"}, {0}, listed)


@pytest.fixture(scope="module")
def archive(session_dir, image):
    return write_archive(image, session_dir / "ubuntu.tar", {IMAGE: ()})


@pytest.fixture(scope="module")
def newer_deb(deb, session_dir):
    tree = session_dir / "newer"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, tree], check=True)
    control = tree / "DEBIAN/control"
    control.write_text(re.sub("(?m)^Version: .*$", "Version: 999.0", control.read_text()))
    package = session_dir / "gpu-runtime_999.0_all.deb"
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, package], check=True)
    return package


@pytest.fixture
def host(request, boot, node, workdir, archive):
    systemd = request.param == "systemd"
    with boot(systemd=systemd) as machine:
        yield Migration(machine, node, workdir, archive, systemd=systemd)


@pytest.mark.parametrize("host", ["no-systemd", "systemd"], indirect=True)
def test_containers_outlive_the_switch_the_toolkit_and_us(host, deb, newer_deb):
    # `check` never restarts this one, nor `from-us` below.
    host.start("from-toolkit", TOOLKIT)
    host.install(deb)
    assert host.setting("requests.accept-volume-mounts") is True
    host.check(TOOLKIT)

    assert host.node.gpus[-1].uuid in host.follow(TRY)
    host.check(TOOLKIT)

    assert host.node.gpus[-1].uuid in host.follow(SWITCH)
    assert host.setting("requests.grant-all-capabilities") is True
    assert host.setting("requests.check-requirements") == "warn"
    host.start("from-us", US)
    if host.systemd:
        host.follow(SWITCH_CDI)
        host.machine.wait_for(f"test -e {OUR_SPEC}")
    host.follow(CHECK)
    host.check(US)

    settings = host.machine.path(CONFIG).read_text()
    host.publish_toolkit(NEWER_TOOLKIT)
    host.follow(UPGRADE_TOOLKIT)
    assert NEWER_TOOLKIT in host.machine.sh("dpkg-query --show nvidia-container-toolkit-base")
    assert host.machine.path(CONFIG).read_text() == settings
    assert host.cdi_specs() == ({OUR_SPEC} if host.systemd else set())
    host.check(US)

    host.follow(REMOVE_TOOLKIT)
    host.check(US)

    host.build_package(newer_deb)
    host.follow(UPGRADE_US)
    assert "999.0" in host.machine.sh("dpkg-query --show gpu-runtime")
    host.check(US)

    host.follow(UNINSTALL)
    host.check(NOBODY)
    assert host.cdi_specs() == set()

    host.follow(PURGE)
    host.check(NOBODY)
    host.check_a_restart_of_docker(NOBODY)


@pytest.mark.parametrize("host", ["systemd"], indirect=True)
def test_the_way_back_gives_the_host_to_the_toolkit_again(host, deb):
    daemon_json = host.machine.path(DAEMON_JSON).read_text()
    host.install(deb)
    for heading in (SWITCH, SWITCH_CDI):
        host.follow(heading)
    host.start("from-us", US)
    host.follow(REMOVE_TOOLKIT)

    host.publish_toolkit(NEWER_TOOLKIT)
    host.follow(GET_TOOLKIT)
    host.check(US)

    host.follow(UNINSTALL)
    assert host.machine.path(DAEMON_JSON).read_text() == daemon_json
    host.follow(SWITCH_CDI_BACK)
    assert host.cdi_specs() == {toolkit.CDI_SPEC}
    assert host.machine.run("systemctl", "is-active", OUR_UNIT).stdout == "inactive\n"
    host.check(NEWER_TOOLKIT)

    host.follow(PURGE)
    assert host.machine.sh(f"dpkg --verify {' '.join(toolkit.PACKAGES)}; dpkg-divert --list '*nvidia*'") == ""
    host.check_a_restart_of_docker(NEWER_TOOLKIT)


@pytest.mark.node("rtx3050")
def test_a_podman_container_outlives_the_switch_and_the_way_back(boot, node, workdir, archive, deb):
    with boot(systemd=True) as machine:
        machine.sh(f"cp -a {node.driver_root}/dev /")
        host = ToolkitHost(machine, node, workdir)
        install_podman(machine)
        machine.sh(f"podman load --input {archive}")
        machine.sh(
            f"podman run --detach --name=train --stop-timeout=0 --device=nvidia.com/gpu=0 {IMAGE} sleep 1d"
        )

        def check():
            for _ in ("as it was", "restarted"):
                assert int(machine.sh("podman exec train probe open /dev/nvidia0")) in PERMITTED
                machine.sh("podman restart train")

        host.install(deb)
        assert node.gpus[0].uuid in host.follow(PODMAN)
        check()
        host.follow(SWITCH_CDI)
        machine.wait_for(f"test -e {OUR_SPEC}")
        host.follow(CHECK)
        check()
        assert node.gpus[0].uuid in machine.sh("podman exec train nvidia-smi -L")
        for heading in (UNINSTALL, SWITCH_CDI_BACK, PURGE):
            host.follow(heading, without=RELOAD)
        assert host.cdi_specs() == {toolkit.CDI_SPEC}
        check()


def test_the_guide_has_no_commands_but_those_followed_here():
    switch = {INSTALL, TRY, SWITCH, SWITCH_CDI, CHECK, PODMAN}
    afterwards = {UPGRADE_TOOLKIT, REMOVE_TOOLKIT, UPGRADE_US}
    way_back = {GET_TOOLKIT, UNINSTALL, SWITCH_CDI_BACK, PURGE}
    assert set(read_commands("migrating.md")) == switch | afterwards | way_back
