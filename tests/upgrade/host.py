"""A simulated GPU host, driven only through the commands of whatever is installed at the moment."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import yaml

from tests.upgrade.borrowed import NODE, PATIENCE_SECONDS, SYSTEM_PATH, Kubelet, eventually

# Indices on the h100-mig profile. GPUs 1 and 3 are split into MIG devices.
FIRST_GPU, SECOND_GPU = 0, 2

_SIMULATE = """
import json, sys
from gpu_runtime.simulator import SimulatedNode
node = SimulatedNode.open(sys.argv[1])
print(json.dumps(eval(sys.argv[2])))
"""


class Node:
    """The hardware and its driver. The release's simulator runs it throughout, as an upgrade changes neither."""

    def __init__(self, root, installation):
        self.root, self.config = root, root / "config.yaml"
        self._installation = installation
        self.driver_version, gpus = self.simulate(
            "node.driver_version, [{'uuid': gpu.uuid, 'minor': gpu.minor} for gpu in node.gpus]"
        )
        self.gpus = [SimpleNamespace(**gpu) for gpu in gpus]

    def simulate(self, expression):
        """Evaluates an expression in which `node` is the SimulatedNode."""
        command = [self._installation.release_python, "-I", "-c", _SIMULATE, self.root, expression]
        return json.loads(subprocess.check_output(command, timeout=PATIENCE_SECONDS))


class Host:
    """A node, a configuration, and launchers under our names and NVIDIA's, all made by the release."""

    def __init__(self, installation, directory, runtime_path):
        self.installation, self.directory = installation, directory
        self.config = directory / "config.yaml"
        self.bin_dir = directory / "bin"
        self.wrapper, self.hook = self.bin_dir / "gpu-runtime", self.bin_dir / "gpu-runtime-hook"
        self.cdi_spec = directory / "cdi/gpus.yaml"
        self.state_dir = directory / "state"
        self.log_file = directory / "gpu-runtime.log"

        self.ctl("simulate", directory / "node", "--profile", "h100-mig")
        self.node = Node(directory / "node", installation)
        self.config.write_text(self.node.config.read_text())
        self.configure(
            {
                "runtimes": [str(runtime_path)],
                "state-dir": str(self.state_dir),
                "log-file": str(self.log_file),
                "cdi-spec-dirs": [str(self.cdi_spec.parent)],
                "kubernetes": {"root-dir": str(directory)},
            }
        )
        self.install()

    def upgrade(self):
        self.installation.upgrade()

    def configure(self, settings):
        self.config.write_text(yaml.safe_dump(yaml.safe_load(self.config.read_text()) | settings))

    def install(self):
        self.ctl("install", "--bin-dir", self.bin_dir, "--replace-nvidia")

    def generate_cdi_spec(self):
        self.ctl("cdi", "generate", "--output", self.cdi_spec, "--hook-path", self.hook)

    def run(self, *command):
        """Runs a launcher, or else a program of the virtual environment."""
        return subprocess.run(
            [str(word) for word in command],
            env=self._environment(),
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def output(self, *command):
        """The stdout of a command that has to succeed."""
        result = self.run(*command)
        assert result.returncode == 0, f"{' '.join(map(str, command))}:\n{result.stdout}{result.stderr}"
        return result.stdout

    def ctl(self, *arguments):
        return self.output("gpu-runtime-ctl", *arguments)

    def take_log(self):
        """The records that have been logged since the last call."""
        records = [json.loads(line) for line in self.log_file.read_text().splitlines()]
        self.log_file.write_text("")
        return records

    @contextmanager
    def device_plugin(self):
        """Runs the plugin. Gives it and its stand-in kubelet, once that has a list of devices."""
        kubelet = Kubelet(self.directory / "device-plugins")
        kubelet.directory.mkdir(exist_ok=True)
        kubelet.start()
        try:
            with self._service("gpu-device-plugin") as plugin:
                plugin.wait_until(kubelet.capacity)
                yield plugin, kubelet
        finally:
            kubelet.stop()

    @contextmanager
    def dra_driver(self, site):
        """Runs the DRA driver, registered with the site's stand-in kubelet."""
        flags = ("--node-name", NODE, "--kubeconfig", site.root / "kubeconfig", "--hook-path", self.hook)
        with self._service("gpu-dra-driver", *flags) as driver:
            driver.wait_until(site.registrar.exists)
            site.register()
            driver.wait_until(lambda: site.api.slices)
            yield driver

    @contextmanager
    def _service(self, program, *flags):
        log = self.directory / f"{program}.log"
        common = ("--plugin-dir", self.directory / "device-plugins", "--listen", "127.0.0.1:0")
        with log.open("w") as stderr:
            process = subprocess.Popen([program, *common, *flags], env=self._environment(), stderr=stderr)
        try:
            yield Service(process, log)
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
        finally:
            process.kill()
            process.wait()
            print(log.read_text())

    def _environment(self):
        path = f"{self.bin_dir}:{self.installation.venv}/bin:{SYSTEM_PATH}"
        return {"PATH": path, "GPU_RUNTIME_CONFIG": str(self.config)}


class Service:
    """The device plugin or the DRA driver, running."""

    def __init__(self, process, log):
        self._process, self._log = process, log

    def wait_until(self, condition):
        eventually(lambda: bool(condition()) or self._process.poll() is not None)
        assert self._process.poll() is None, f"the service has ended:\n{self._log.read_text()}"

    def records(self, event=None):
        """The whole lines of its log, or those of one event."""
        records = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [record for record in records if event in (None, record["event"])]

    def metrics(self):
        self.wait_until(lambda: self.records("listening"))
        url = f"http://127.0.0.1:{self.records('listening')[0]['port']}/metrics"
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(url, timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    def wait_until_health_is_watched(self):
        """An XID that is injected before then is heard by nobody."""
        self.wait_until(lambda: "_health_watched 1" in self.metrics())


def asking_for(devices):
    return {"NVIDIA_VISIBLE_DEVICES": str(devices)}


def with_prestart_hook(hook):
    """An edit of a spec, like Docker's for `--gpus`."""
    return lambda spec: spec.update(
        hooks={"prestart": [{"path": str(hook), "args": [hook.name, "prestart"]}]}
    )
