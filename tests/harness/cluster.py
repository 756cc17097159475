"""A Kubernetes cluster of one node, on a Machine, with gpu-runtime as containerd's default runtime.

    cluster = Cluster(machine, image)
    cluster.start_plugin({GPU: 8})
    (pod,) = running(cluster.create_pod({GPU: 2}))
    assert len(open_gpus(pod, node)) == 2

`scripts/fetch-kubernetes` gets the programs. The kubelet sets host-wide sysctls and here lets anyone in, so
it must never run outside a Machine, which masks those sysctls and has a network of its own.
"""

import http.client
import itertools
import json
import secrets
import socket
import time

import tomlkit
import yaml

from tests.harness import PATIENCE_SECONDS, REPOSITORY
from tests.harness.archives import CUDA_IMAGE, write_archive
from tests.harness.engines import Containerd
from tests.harness.launchers import CTL
from tests.harness.machines import CONFIG, Daemon
from tests.harness.metrics import metric
from tests.harness.prerequisites import lacking
from tests.harness.probe import Outcome, Probe
from tests.harness.runtimes import find_program
from tests.harness.waiting import wait_for

GPU = "nvidia.com/gpu"
PLUGIN = CTL.with_name("gpu-device-plugin")

_PROGRAMS = REPOSITORY / ".tools/kubernetes/conda-forge"
_CNI = REPOSITORY / ".tools/kubernetes/cni"
_CONTAINERD = "1.7"
_NODE_NAME = "gpu-node"
_NODE = f"/api/v1/nodes/{_NODE_NAME}"
_NODE_ADDRESS = "192.0.2.1"  # the API server does not advertise a loopback address
_STATUS_ADDRESS = "127.0.0.1:9400"
_PAUSE_IMAGE = "localhost/pause:test"
# As pid 1, `sleep` itself would ignore SIGTERM.
_IDLE = ("sh", "-c", "trap exit TERM; sleep 86400 & wait")
# The developer's own cluster may keep things here.
_EMPTIED = ("/etc/cni/net.d", "/var/lib/cni", "/var/lib/kubelet", "/var/log/containers", "/var/log/pods")

_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {"type": "bridge", "isGateway": True, "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}
    ],
}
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
    if not all((prefix / ".packages").exists() for prefix in (_PROGRAMS, _CNI)):
        lacking("Kubernetes is missing: run scripts/fetch-kubernetes")
    if not find_program("openssl"):
        lacking("openssl is not installed")
    Containerd.locate(_CONTAINERD)


def running(*pods):
    """Wait for pods that were created together, and so start side by side."""
    for pod in pods:
        pod.wait_until_running()
    return pods


class Pod(Probe):
    """Questions go to its first container, through `kubectl exec`."""

    def __init__(self, cluster, namespace, name):
        self.cluster, self.namespace, self.name = cluster, namespace, name
        self.path = f"/api/v1/namespaces/{namespace}/pods/{name}"

    def run(self, script):
        result = self.cluster.call("exec", "-n", self.namespace, self.name, "--", "sh", "-c", script)
        return Outcome(result.returncode, result.stdout + result.stderr)

    def status(self):
        return self.cluster.api("GET", self.path)["status"]

    def container_status(self):
        return self.status().get("containerStatuses", [{}])[0]

    def condition(self, kind):
        return next((each for each in self.status().get("conditions", ()) if each["type"] == kind), {})

    def wait_until_admitted(self):
        """By then the kubelet has chosen its devices."""
        wait_for(lambda: "startTime" in self.status(), self.describe)
        return self

    def wait_until_running(self):
        wait_for(lambda: self.status()["phase"] != "Pending", self.describe)
        assert self.status()["phase"] == "Running", self.describe()

    def wait_until_unschedulable(self):
        """The scheduler's reason."""
        wait_for(lambda: self.condition("PodScheduled").get("reason") == "Unschedulable", self.describe)
        return self.condition("PodScheduled")["message"]

    def describe(self):
        results = [
            self.cluster.call(*verb, "-n", self.namespace, self.name)
            for verb in (["describe", "pod"], ["logs"])
        ]
        return "".join(result.stdout + result.stderr for result in results)

    def delete(self):
        """Frees its devices at once. Its container ends a moment later."""
        self.cluster.pods.remove(self)
        self.cluster.api("DELETE", f"{self.path}?gracePeriodSeconds=0")


class Plugin(Daemon):
    """gpu-device-plugin as a service of the host."""

    def __init__(self, machine, flags):
        (machine.directory / f"{PLUGIN.name}.log").unlink(missing_ok=True)
        super().__init__(machine, [PLUGIN, f"--listen={_STATUS_ADDRESS}", *flags], ready=["true"])

    def get(self, path):
        return self.machine.output("busybox", "wget", "-qO-", f"http://{_STATUS_ADDRESS}{path}")

    def metric(self, name, **labels):
        """The sum of the samples with these labels, of which there must be some."""
        return metric(self.get("/metrics"), f"gpu_device_plugin_{name}", **labels)

    def kill(self):
        self.machine.output("sh", "-c", 'kill -KILL "$(cat "$0")"', self._pid_file)
        self._process.wait(PATIENCE_SECONDS)


class _PodContainerd(Containerd):
    def _configure(self):
        super()._configure()
        config = tomlkit.parse(self.machine.path(self.config).read_text())
        cri = config["plugins"]["io.containerd.grpc.v1.cri"]
        cri["sandbox_image"] = _PAUSE_IMAGE
        cri["cni"] = {"bin_dir": str(_CNI / "usr/lib/cni")}
        self.machine.write(self.config, tomlkit.dumps(config))
        self.machine.write("/etc/cni/net.d/pods.conflist", json.dumps(_NETWORK))


class Cluster:
    """The machine must have a node already. `Machine.close` ends the cluster."""

    def __init__(self, machine, image):
        self.machine = machine
        self.pods = []
        self.plugin = self.kubelet = None
        self._numbers = itertools.count()
        self._directory = machine.directory
        self._kubeconfig = self._directory / "kubeconfig"
        self._api_socket = self._directory / "api.sock"

        self._prepare_machine()
        self._start_api_server()
        self._start_containerd(image)
        wait_for(
            lambda: self.call("get", "--raw=/readyz").returncode == 0, lambda: self._log("kube-apiserver")
        )
        # The tests are outside the machine's network, and a kubectl for each poll would be slow.
        self._start(
            "kubectl", "proxy", f"--unix-socket={self._api_socket}", ready=["test", "-S", self._api_socket]
        )
        alone = (f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *alone)
        self._start("kube-controller-manager", *alone)
        self.start_kubelet()
        wait_for(self._takes_pods, lambda: self._log("kubelet"))

    def call(self, *arguments):
        """Run kubectl, and give the CompletedProcess."""
        return self.machine.run(_PROGRAMS / "bin/kubectl", *arguments)

    def kubectl(self, *arguments):
        """The stdout of a kubectl command that has to succeed."""
        return self.machine.output(_PROGRAMS / "bin/kubectl", *arguments)

    def api(self, method, path, body=None):
        """The API server's answer to a request that has to succeed."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE_SECONDS)
            connection.sock.connect(str(self._api_socket))
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            with connection.getresponse() as response:
                text = response.read().decode()
        assert response.status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def load(self, archive):
        self._containerd.load(archive, "k8s.io")

    def configure(self, settings):
        """Change keys of gpu-runtime's configuration, until the next `use_node`."""
        self.machine.write(
            CONFIG, yaml.safe_dump(yaml.safe_load(self.machine.path(CONFIG).read_text()) | settings)
        )

    def use_node(self, node):
        """Give the machine this hardware, and gpu-runtime its default settings."""
        self.machine.node = None
        self.machine.use_node(node)

    def clear(self):
        """Leave no pod, no plugin, and nothing that a plugin keeps on purpose."""
        for pod in list(self.pods):
            pod.delete()
        if self.plugin:
            self.plugin.stop()
        # Simulated nodes share their UUIDs, so a remembered fault would strike the next test's GPU.
        for pattern in ("gpu-runtime/gpu-faults.json", "cdi/k8s.device-plugin.*"):
            for kept in self.machine.path("/run").glob(pattern):
                kept.unlink()
        for kept in self.machine.path("/var/lib/kubelet/plugins").glob("gpu.nvidia.com/claims/*.json"):
            kept.unlink(missing_ok=True)

    def start_kubelet(self):
        config = self._directory / "kubelet.json"
        config.write_text(json.dumps(_KUBELET))
        self.kubelet = self._start(
            "kubelet",
            f"--config={config}",
            f"--kubeconfig={self._kubeconfig}",
            f"--hostname-override={_NODE_NAME}",
            f"--node-ip={_NODE_ADDRESS}",
        )

    def start_plugin(self, allocatable, *flags, config=None):
        """Start the plugin, and give the seconds until the node offers exactly `allocatable`."""
        if config is not None:
            flags = (*flags, f"--config-file={self.write_plugin_config(config)}")
        # Otherwise the last plugin's figures could pass for this one's.
        self.wait_for_allocatable({})
        started = time.monotonic()
        self.plugin = Plugin(self.machine, flags)
        self.wait_for_allocatable(allocatable)
        return time.monotonic() - started

    def write_plugin_config(self, config):
        path = self._directory / "plugin.yaml"
        path.with_suffix(".new").write_text(yaml.safe_dump({"version": "v1", **config}))
        return path.with_suffix(".new").replace(path)

    def capacity(self):
        return self._gpu_resources("capacity")

    def allocatable(self):
        return self._gpu_resources("allocatable")

    def wait_for_allocatable(self, expected):
        wait_for(
            lambda: self.allocatable() == expected,
            lambda: f"the node offers {self.allocatable()}, not {expected}:\n{self._log(PLUGIN.name)}",
        )

    def clear_node_status(self):
        """A stopped kubelet leaves its last report standing, and the next one begins by repeating it."""
        nothing = dict.fromkeys(self.capacity(), "0")
        self.api("PATCH", f"{_NODE}/status", {"status": {"capacity": nothing, "allocatable": nothing}})

    def create_pod(self, limits=None, *, env=None, image=CUDA_IMAGE, annotations=None, **spec):
        """A pod with one idle container, `main`. It does not wait: see `running`."""
        pod = Pod(self, "default", f"pod-{next(self._numbers)}")
        container = {
            "name": "main",
            "image": image,
            "imagePullPolicy": "Never",
            "command": _IDLE,
            "env": [{"name": name, "value": value} for name, value in (env or {}).items()],
            "resources": {"limits": limits or {}},
        }
        manifest = {
            "metadata": {"name": pod.name, "annotations": annotations},
            "spec": {"containers": [container], "restartPolicy": "Never", **spec},
        }
        self.api("POST", "/api/v1/namespaces/default/pods", manifest)
        self.pods.append(pod)
        return pod

    def pods_in(self, namespace):
        listed = self.api("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        return [Pod(self, namespace, each["metadata"]["name"]) for each in listed]

    def _gpu_resources(self, field):
        """Without those at 0, since the node keeps the name of every resource that it has had."""
        resources = self.api("GET", _NODE)["status"][field].items()
        return {
            name: int(count) for name, count in resources if name.startswith("nvidia.com/") and count != "0"
        }

    def _prepare_machine(self):
        for path in _EMPTIED:
            backing = self._directory / path.strip("/").replace("/", "-")
            backing.mkdir()
            self.machine.output("sh", "-c", 'mkdir -p "$1" && mount --bind "$0" "$1"', backing, path)
        self.machine.output("busybox", "ip", "address", "add", f"{_NODE_ADDRESS}/32", "dev", "lo")
        self.machine.environment["KUBECONFIG"] = str(self._kubeconfig)

    def _start_api_server(self):
        key, tokens, certificates = (self._directory / name for name in ("accounts.key", "tokens.csv", "pki"))
        token = secrets.token_hex()
        tokens.write_text(f"{token},tests,tests,system:masters\n")
        self.machine.output("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
        server = {
            "server": f"https://{_NODE_ADDRESS}:6443",
            "certificate-authority": f"{certificates}/apiserver.crt",
        }
        kubeconfig = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self._kubeconfig.write_text(yaml.safe_dump(kubeconfig))
        self._start("etcd", f"--data-dir={self._directory}/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={_NODE_ADDRESS}",
            f"--cert-dir={certificates}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-cluster-ip-range=203.0.113.0/24",
            "--service-account-issuer=tests",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )

    def _start_containerd(self, image):
        self._containerd = _PodContainerd(self.machine, _CONTAINERD)
        self._containerd.install("--set-as-default", "--enable-cdi")
        self._containerd.start()
        self.load(write_archive(image, self._directory / "pause.tar", {_PAUSE_IMAGE: ()}, _IDLE))
        self.load(write_archive(image, self._directory / "images.tar"))

    def _takes_pods(self):
        # A new node is tainted until it is ready, and a pod needs its namespace's account and root certificate.
        nodes = self.api("GET", "/api/v1/nodes")["items"]
        needed = (
            self.api("GET", f"/api/v1/namespaces/default/{kind}")
            for kind in ("serviceaccounts", "configmaps")
        )
        return nodes and not nodes[0]["spec"].get("taints") and all(each["items"] for each in needed)

    def _start(self, program, *flags, ready=("true",)):
        return Daemon(self.machine, [_PROGRAMS / "bin" / program, *flags], ready)

    def _log(self, program):
        log = self._directory / f"{program}.log"
        return log.read_text()[-4000:] if log.exists() else ""
