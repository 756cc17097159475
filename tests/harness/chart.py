"""The Helm chart: rendered with no cluster, or installed on a Fleet.

    release = Release(fleet, plugin_image)
    release.install({"pools": {"default": {"service": "dra"}}})
    release.pod("gpu-dra-driver", "gpu-a").describe()

The only values that a Fleet needs are those that say where its simulated hardware is. To change MIG instances, a
service's DaemonSet must also be patched to mount the host's HARDWARE, writable, at its node's `root`. For that, and for
faults, set `runtime.keep-driver` to false: a kept driver gives pods a copy of the simulated state, which never changes.
"""

import subprocess

import yaml

from gpu_runtime import __version__
from tests.harness import REPOSITORY
from tests.harness.archives import write_archive
from tests.harness.control_plane import Pod
from tests.harness.fleet import HARDWARE, HELM
from tests.harness.prerequisites import lacking
from tests.harness.waiting import wait_for

CHART = REPOSITORY / "packaging/helm/gpu-runtime"
NAMESPACE = "gpu-runtime"
INSTALLER = "gpu-node-installer"
_SIMULATED = {"runtime": dict.fromkeys(("driver-root", "dev-root", "host-root"), HARDWARE)}


def template(values, *flags):
    """The CompletedProcess of `helm template`."""
    if not HELM.exists():
        lacking("Helm is missing: run scripts/fetch-kubernetes")
    command = [HELM, "template", "gpu", CHART, f"--namespace={NAMESPACE}", "--values=-", *flags]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def render(values, *flags):
    """The chart's objects, by kind and name."""
    result = template(values, *flags)
    assert result.returncode == 0, result.stderr
    documents = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


class Release:
    """The chart on a fleet. No method waits for pods, unless its name says so."""

    def __init__(self, fleet, plugin_image):
        self.fleet = fleet
        archive = plugin_image.with_suffix(".chart.tar")
        if not archive.exists():
            write_archive(plugin_image, archive, {f"localhost/gpu-device-plugin:{__version__}": ()})
        fleet.load(archive)

    def helm(self, verb, *arguments):
        return self.fleet.helm(verb, "gpu", *arguments, f"--namespace={NAMESPACE}")

    def install(self, values=None):
        self.helm("install", CHART, "--create-namespace", *self._flags(values))

    def upgrade(self, values=None):
        """`values` take the place of all earlier ones."""
        self.helm("upgrade", CHART, "--reset-values", *self._flags(values))

    def pods(self, daemon_set, node=None):
        """Those of a DaemonSet that are not being deleted."""
        query = f"labelSelector=app.kubernetes.io/name={daemon_set}"
        query += f"&fieldSelector=spec.nodeName={node}" if node else ""
        listed = self.fleet.api("GET", f"/api/v1/namespaces/{NAMESPACE}/pods?{query}")["items"]
        names = (each["metadata"]["name"] for each in listed if "deletionTimestamp" not in each["metadata"])
        return [Pod(self.fleet, NAMESPACE, name) for name in names]

    def pod(self, daemon_set, node):
        """Waits for the node to have that DaemonSet's pod."""
        return wait_for(lambda: self.pods(daemon_set, node), self.describe)[0]

    def wait_for_rollout(self, daemon_set):
        def is_done():
            found = self.fleet.api("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/{daemon_set}")
            status = found["status"]
            counts = {
                status.get(f, 0) for f in ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
            }
            return status.get("observedGeneration") == found["metadata"]["generation"] and len(counts) == 1

        wait_for(is_done, self.describe, interval=0.2)

    def wait_for_allocatable(self, expected):
        """`expected` has, by node, what each should offer."""

        def offered():
            return {name: self.fleet.workers[name].allocatable() for name in expected}

        wait_for(lambda: offered() == expected, lambda: f"{offered()}\n{self.describe()}", interval=0.1)

    def describe(self):
        """The pods, their logs and the warnings, for a failure's message."""
        ours = "--selector=app.kubernetes.io/part-of=gpu-runtime"
        commands = (
            ("get", "pods", "--output=wide"),
            ("logs", ours, "--prefix", "--tail=15", "--ignore-errors"),
            ("get", "events", "--all-namespaces", "--field-selector=type=Warning,reason!=MissingClusterDNS"),
        )
        results = [self.fleet.call(f"--namespace={NAMESPACE}", *command) for command in commands]
        return "\n".join(result.stdout + result.stderr for result in results)

    def _flags(self, values):
        for name, content in ("simulated", _SIMULATED), ("values", values or {}):
            path = self.fleet.machine.directory / f"{name}.yaml"
            path.write_text(yaml.safe_dump(content))
            yield f"--values={path}"
