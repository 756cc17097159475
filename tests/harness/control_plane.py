"""Kubernetes' control plane on a Machine, and its pods. `cluster` and `fleet` give it nodes.

`scripts/fetch-kubernetes` gets the programs.
"""

import http.client
import itertools
import json
import secrets
import socket

import yaml

from tests.harness import PATIENCE_SECONDS, REPOSITORY
from tests.harness.archives import CUDA_IMAGE
from tests.harness.machines import Daemon
from tests.harness.probe import Outcome, Probe
from tests.harness.waiting import wait_for

PROGRAMS = REPOSITORY / ".tools/kubernetes/conda-forge"
# The address of the service `kubernetes`. The API server listens on it, so pods need no kube-proxy.
API_ADDRESS = "203.0.113.1"
# As pid 1, `sleep` itself would ignore SIGTERM.
IDLE = ("sh", "-c", "trap exit TERM; sleep 86400 & wait")
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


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


class ControlPlane:
    """etcd, the API server, the scheduler and the controller manager. `Machine.close` ends them."""

    def __init__(self, machine, address, feature_gates=()):
        """The machine must have `address`, at which the API server is advertised."""
        self.machine = machine
        self.pods = []
        self.kubeconfig = machine.directory / "kubeconfig"
        self.gate_flags = [f"--feature-gates={gate}=true" for gate in feature_gates]
        self.audit_log = machine.directory / "audit.log"
        self._numbers = itertools.count()
        self._api_socket = machine.directory / "api.sock"
        machine.environment["KUBECONFIG"] = str(self.kubeconfig)

        self._start_api_server(address)
        wait_for(
            lambda: self.call("get", "--raw=/readyz").returncode == 0, lambda: machine.log("kube-apiserver")
        )
        # The tests are outside the machine's network, and a kubectl for each poll would be slow.
        self._start(
            "kubectl", "proxy", f"--unix-socket={self._api_socket}", ready=["test", "-S", self._api_socket]
        )
        alone = (
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            *self.gate_flags,
        )
        self._start("kube-scheduler", *alone)
        self._start(
            "kube-controller-manager", *alone, f"--root-ca-file={machine.directory}/pki/apiserver.crt"
        )

    def call(self, *arguments):
        """Run kubectl, and give the CompletedProcess."""
        return self.machine.run(PROGRAMS / "bin/kubectl", *arguments)

    def kubectl(self, *arguments):
        """The stdout of a kubectl command that has to succeed."""
        return self.machine.output(PROGRAMS / "bin/kubectl", *arguments)

    def api(self, method, path, body=None, headers=None):
        """The API server's answer to a request that has to succeed."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE_SECONDS)
            connection.sock.connect(str(self._api_socket))
            connection.request(
                method, path, body and json.dumps(body), {"Content-Type": kind} | (headers or {})
            )
            with connection.getresponse() as response:
                text = response.read().decode()
        assert response.status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def create_pod(self, limits=None, *, env=None, image=CUDA_IMAGE, annotations=None, **spec):
        """A pod with one idle container, `main`. It does not wait: see `running`."""
        pod = Pod(self, "default", f"pod-{next(self._numbers)}")
        container = {
            "name": "main",
            "image": image,
            "imagePullPolicy": "Never",
            "command": IDLE,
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

    def requests_by(self, account):
        """What the API server has been asked by that service account, as audit events."""
        events = map(json.loads, self.audit_log.read_text().split("\n")[:-1])
        return [event for event in events if event["user"]["username"].endswith(f":{account}")]

    def takes_pods(self, count):
        """Whether that many nodes are ready for pods."""
        # A new node is tainted until it is ready, and a pod needs its namespace's account and root certificate.
        nodes = self.api("GET", "/api/v1/nodes")["items"]
        needed = (
            self.api("GET", f"/api/v1/namespaces/default/{kind}")
            for kind in ("serviceaccounts", "configmaps")
        )
        untainted = [node for node in nodes if not node["spec"].get("taints")]
        return len(untainted) == count and all(each["items"] for each in needed)

    def _start_api_server(self, address):
        directory = self.machine.directory
        self.machine.output("busybox", "ip", "address", "add", f"{API_ADDRESS}/32", "dev", "lo")
        (directory / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
        key, tokens, certificates = (directory / name for name in ("accounts.key", "tokens.csv", "pki"))
        token = secrets.token_hex()
        tokens.write_text(f"{token},tests,tests,system:masters\n")
        self.machine.output("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
        server = {
            "server": f"https://{API_ADDRESS}",
            "certificate-authority": f"{certificates}/apiserver.crt",
        }
        kubeconfig = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.write_text(yaml.safe_dump(kubeconfig))
        self._start("etcd", f"--data-dir={directory}/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={address}",
            f"--cert-dir={certificates}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--secure-port=443",
            f"--audit-policy-file={directory}/audit.json",
            f"--audit-log-path={self.audit_log}",
            *self.gate_flags,
            # With DRADeviceTaints, the scheduler does nothing until it has listed this API's DeviceTaintRules.
            f"--runtime-config=resource.k8s.io/v1alpha3={any('Taints' in flag for flag in self.gate_flags)}".lower(),
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-cluster-ip-range=203.0.113.0/24",
            "--service-account-issuer=tests",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )

    def _start(self, program, *flags, ready=("true",)):
        return Daemon(self.machine, [PROGRAMS / "bin" / program, *flags], ready)
