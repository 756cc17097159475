"""A Kubernetes node on a Machine: containerd, a network for pods, and the kubelet.

The kubelet sets host-wide sysctls and here lets anyone in, so it must never run outside a Machine, which masks
those sysctls and has a network of its own.
"""

import json

import tomlkit

from tests.harness import REPOSITORY
from tests.harness.archives import write_archive
from tests.harness.control_plane import IDLE, PROGRAMS
from tests.harness.engines import Containerd
from tests.harness.machines import Daemon
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.harness.waiting import wait_for

_CNI = REPOSITORY / ".tools/kubernetes/cni"
_CONTAINERD = "1.7"
_PAUSE_IMAGE = "localhost/pause:test"
# The developer's own cluster may keep things here.
_EMPTIED = ("/etc/cni/net.d", "/var/lib/cni", "/var/lib/kubelet", "/var/log/containers", "/var/log/pods")

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # With the default of 10 s, the tests would mostly be waiting for the kubelet's next look.
    "nodeStatusUpdateFrequency": "200ms",
    "nodeStatusReportFrequency": "1m",
    # The host's disk, memory and swap are not this kubelet's to manage.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    # Root may lack CAP_SYS_RESOURCE, and the host iptables or a resolver.
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
}


def need_programs():
    """Skips or fails the test unless a cluster can be started."""
    if not all((prefix / ".packages").exists() for prefix in (PROGRAMS, _CNI)):
        lacking("Kubernetes is missing: run scripts/fetch-kubernetes")
    if not find_program("openssl"):
        lacking("openssl is not installed")
    Containerd.locate(_CONTAINERD)


class _PodContainerd(Containerd):
    def _configure(self):
        super()._configure()
        config = tomlkit.parse(self.machine.path(self.config).read_text())
        cri = config["plugins"]["io.containerd.grpc.v1.cri"]
        cri["sandbox_image"] = _PAUSE_IMAGE
        cri["cni"] = {"bin_dir": str(_CNI / "usr/lib/cni")}
        self.machine.write(self.config, tomlkit.dumps(config))


class Worker:
    """A node whose machine is ready for `containerd.start()`, `load_images` and `start_kubelet`, in that order."""

    def __init__(self, control_plane, machine, name, address, pod_subnet):
        self.control_plane, self.machine, self.name, self.address = control_plane, machine, name, address
        self.kubelet = None
        self.path = f"/api/v1/nodes/{name}"
        for path in _EMPTIED:
            backing = machine.directory / path.strip("/").replace("/", "-")
            backing.mkdir()
            machine.output("sh", "-c", 'mkdir -p "$1" && mount --bind "$0" "$1"', backing, path)
        addresses = {"type": "host-local", "subnet": pod_subnet, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        machine.write("/etc/cni/net.d/pods.conflist", json.dumps(network))
        self.containerd = _PodContainerd(machine, _CONTAINERD)

    def load(self, archive):
        self.containerd.load(archive, "k8s.io")

    def load_images(self, image):
        """Loads the pause image, and those of `archives`."""
        self.load(write_archive(image, self.machine.directory / "pause.tar", {_PAUSE_IMAGE: ()}, IDLE))
        self.load(write_archive(image, self.machine.directory / "images.tar"))

    def start_kubelet(self, settings=None):
        config = self.machine.directory / "kubelet.json"
        config.write_text(json.dumps(_KUBELET | (settings or {})))
        command = [
            PROGRAMS / "bin/kubelet",
            f"--config={config}",
            f"--kubeconfig={self.control_plane.kubeconfig}",
            f"--hostname-override={self.name}",
            f"--node-ip={self.address}",
            *self.control_plane.gate_flags,
        ]
        self.kubelet = Daemon(self.machine, command, ready=["true"])

    def node_object(self):
        return self.control_plane.api("GET", self.path)

    def capacity(self):
        return self._gpu_resources("capacity")

    def allocatable(self):
        return self._gpu_resources("allocatable")

    def wait_for_allocatable(self, expected):
        wait_for(
            lambda: self.allocatable() == expected,
            lambda: (
                f"{self.name} offers {self.allocatable()}, not {expected}:\n"
                + self.machine.log("gpu-device-plugin")
            ),
        )

    def clear_node_status(self):
        """A stopped kubelet leaves its last report standing, and the next one begins by repeating it."""
        nothing = dict.fromkeys(self.capacity(), "0")
        self.control_plane.api(
            "PATCH", f"{self.path}/status", {"status": {"capacity": nothing, "allocatable": nothing}}
        )

    def _gpu_resources(self, field):
        """Without those at 0, since the node keeps the name of every resource that it has had."""
        resources = self.node_object()["status"][field].items()
        return {
            name: int(count) for name, count in resources if name.startswith("nvidia.com/") and count != "0"
        }
