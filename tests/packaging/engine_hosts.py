"""Docker 26 with a separate containerd 1.7, or Podman 4.3, on a Machine, where Debian's packages would put them."""

import json
import shutil

from tests.harness.engines import Docker, Podman
from tests.harness.images import TRIPLET
from tests.harness.waiting import wait_for

_PROGRAMS = ("usr/bin/containerd", "usr/bin/containerd-shim-runc-v2", "usr/bin/docker", "usr/sbin/dockerd")
_UNITS = ("containerd.service", "docker.service", "docker.socket")
# Root may lack CAP_SYS_RESOURCE, and a test restarts the daemon more often than the unit allows.
_UNIT_OVERRIDES = "[Service]\nLimitNOFILE=\nLimitNPROC=\nLimitCORE=\nOOMScoreAdjust=0\nStartLimitBurst=100\n"
_WITHOUT_NETWORK = {
    "bridge": "none",
    "iptables": False,
    "ip6tables": False,
    "ip-forward": False,
    "userland-proxy": False,
}
_PODMAN_SETTINGS = """\
[containers]
netns = "none"
default_ulimits = []

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


class DockerHost:
    """Under systemd, the daemons run from Debian's units and use its cgroup driver."""

    def __init__(self, machine, settings, *, systemd):
        self.machine, self.systemd = machine, systemd
        unpacked = Docker.locate("26")
        for path in (*_PROGRAMS, *(f"usr/lib/systemd/system/{unit}" for unit in _UNITS)):
            shutil.copy(unpacked / path, machine.path(path))
        driver = {"exec-opts": [f"native.cgroupdriver={'systemd' if systemd else 'cgroupfs'}"]}
        machine.write(Docker.config, json.dumps(_WITHOUT_NETWORK | driver | settings, indent=4) + "\n")
        machine.write(
            "/etc/containerd/config.toml", 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n'
        )
        for name in ("containerd", "docker"):
            machine.write(f"/etc/systemd/system/{name}.service.d/test.conf", _UNIT_OVERRIDES)
            # An engine's layers cannot be on an overlay.
            machine.sh(f"mkdir /var/lib/{name}; mount --no-mtab -t tmpfs tmpfs /var/lib/{name}")
        # The unit reloads with procps's kill, which a minimal root lacks.
        machine.write("/usr/bin/kill", '#!/bin/sh\nkill "$@"\n')
        machine.sh("chmod 755 /usr/bin/kill; groupadd --system docker")
        if systemd:
            machine.sh("systemctl daemon-reload; systemctl start containerd docker")
        else:
            machine.sh("setsid --fork containerd >/var/log/containerd.log 2>&1")
            machine.wait_for("test -S /run/containerd/containerd.sock")
            self._start_dockerd()

    def info(self):
        return json.loads(self.machine.sh("docker info --format json"))

    def reload(self):
        """What `systemctl reload docker` does. That only sends a signal, so this waits for its effect."""
        self.machine.sh("systemctl reload docker" if self.systemd else "kill -HUP $(cat /run/docker.pid)")
        wanted = _paths_of(json.loads(self.machine.path(Docker.config).read_text())["runtimes"])
        wait_for(
            lambda: _paths_of(self.info()["Runtimes"]) == wanted,
            lambda: f"dockerd has not loaded the runtimes {wanted}",
            interval=0.1,
        )

    def restart(self):
        """What `systemctl restart docker` does. It stops every container, and leaves containerd running."""
        if self.systemd:
            self.machine.sh("systemctl restart docker")
        else:
            self.machine.sh("kill $(cat /run/docker.pid)")
            self.machine.wait_for("! test -e /run/docker.pid")
            self._start_dockerd()

    def _start_dockerd(self):
        self.machine.sh(
            "setsid --fork dockerd --containerd=/run/containerd/containerd.sock >>/var/log/docker.log 2>&1"
        )
        self.machine.wait_for("docker version || { tail /var/log/docker.log; false; }")


def install_podman(machine):
    unpacked = Podman.locate("4.3")
    for program in ("usr/bin/podman", "usr/bin/conmon"):
        shutil.copy(unpacked / program, machine.path(program))
    for library in unpacked.glob(f"**/lib/{TRIPLET}/*.so.*"):
        shutil.copy(library, machine.path("/usr/local/lib"), follow_symlinks=False)
    machine.write(Podman.config, _PODMAN_SETTINGS)
    machine.write("/etc/containers/policy.json", '{"default": [{"type": "insecureAcceptAnything"}]}')
    machine.sh("ldconfig; mkdir /var/lib/containers; mount --no-mtab -t tmpfs tmpfs /var/lib/containers")


def _paths_of(runtimes):
    return {name: entry["path"] for name, entry in runtimes.items() if not name.endswith(("runc", "runc.v2"))}
