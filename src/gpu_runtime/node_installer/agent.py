"""The installer's pod. It keeps its node installed until it is stopped, which may mean that it is to uninstall."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

import structlog
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_runtime import __version__
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import DEBUG_VARIABLE, as_refusal
from gpu_runtime.config.load import read_config
from gpu_runtime.kubernetes.common.cluster import NOT_FOUND, Cluster, ClusterError, Object, backoff
from gpu_runtime.kubernetes.common.events import EventRecorder
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import SYSTEM_PATH
from gpu_runtime.linux.python import python_command
from gpu_runtime.node_installer import carried, departure, enter, marks
from gpu_runtime.node_installer.config import NAME, Config
from gpu_runtime.service import process
from gpu_runtime.service.status import serve_status

HOST_MODULE = "gpu_runtime.cli.node_installer_host"
_FIRST_PAUSE_STEP, _LONGEST_PAUSE_SECONDS = 5, 300
_LOOK_SECONDS = 10
_LEAVING_SECONDS = 30
_LAST_EVENT_SECONDS = 5


class Agent(Collector):
    """Once its node is installed it makes no request and holds no watch, until it is stopped."""

    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        self._events, self._recorded = EventRecorder(cluster, NAME), 0
        self._problem = "the node is being installed."
        self._python: carried.CarriedPython | None = None
        self._programs: list[str] = []
        """Those that the host was given, as this pod sees them."""

    def run(self) -> None:
        if os.readlink("/proc/self/ns/mnt") == files.link_target(enter.HOST_NAMESPACE):
            cure = "Run it from the chart, whose pod is privileged and has hostPID."
            raise Refusal("it cannot see the host's first process", cure=cure, code="install.no-host")
        os.umask(0o022)
        stop = process.stop_on_signals(threading.Event())
        if self._config.listen:
            serve_status(self._config.listen, self, ready=lambda: self._problem, alive=lambda: "")
        for thread in self._events.threads:
            thread.start()
        self.keep_installed(stop)
        # The API server may be busy, and CRI-O cannot be uninstalled until the services' pods have ended.
        deadline = time.monotonic() + _LEAVING_SECONDS
        while not self._attempt(self._leave, "GPURuntimeUninstallFailed") and time.monotonic() < deadline:
            time.sleep(_LEAVING_SECONDS / 10)
        deadline = time.monotonic() + _LAST_EVENT_SECONDS
        while self._events.outcomes.total() < self._recorded and time.monotonic() < deadline:
            time.sleep(0.05)

    def keep_installed(self, stop: threading.Event) -> None:
        """Installs the node, and does so again whenever one of its programs has gone.

        Without the engine's default runtime no pod starts, a new installer included, so only this one can mend that.
        """
        failures = 0
        while not stop.is_set():
            if self._attempt(self._install, "GPURuntimeInstallFailed"):
                failures = 0
                while not stop.wait(_LOOK_SECONDS) and all(map(os.path.exists, self._programs)):
                    pass
            else:
                stop.wait(backoff(_FIRST_PAUSE_STEP + failures, _LONGEST_PAUSE_SECONDS))
                failures += 1

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "gpu_node_installer_ready", "Whether /readyz succeeds.", int(not self._problem)
        )

    def _attempt(self, job: Callable[[], None], reason: str) -> bool:
        """Does a job, and tells whether that worked. Each new problem goes to the log, an Event and /readyz."""
        try:
            job()
        except Exception as error:
            refusal = as_refusal(error)
            if str(refusal) != self._problem:
                structlog.get_logger().error("error", **refusal.fields())
                self._record(reason, str(refusal), warning=True)
            self._problem = str(refusal)
            return False
        self._problem = ""
        return True

    def _record(self, reason: str, message: str, *, warning: bool = False) -> None:
        self._recorded += 1
        self._events.record(reason, message, warning=warning)

    def _install(self) -> None:
        node = self._cluster.node()
        answer = self._on_host("install", node)
        self._programs = [files.under(enter.HOST_ROOT, path) for path in answer["programs"]]
        if answer["changed"]:
            self._record(
                "GPURuntimeInstalled", f"gpu-runtime {__version__} is installed, and containers start."
            )
        marks.mark_installed(self._cluster, node, __version__)
        structlog.get_logger().info("installed", version=__version__)

    def _leave(self) -> None:
        try:
            daemon_set, node = self._cluster.daemon_set(self._config.namespace, NAME), self._cluster.node()
        except ClusterError as error:
            if error.status not in (401, 403, NOT_FOUND):
                raise
            return  # It was deleted without the hook.
        if not departure.is_leaving(daemon_set, node):
            return
        answer = self._on_host("uninstall", node)
        install_dir = files.under(enter.HOST_ROOT, self._real_install_dir())
        carried.remove_copies(install_dir)
        with contextlib.suppress(OSError):
            os.rmdir(install_dir)
        marks.clear_marks(self._cluster, self._cluster.node(), marks.INSTALLED)
        if answer["changed"]:
            self._record(
                "GPURuntimeUninstalled", "gpu-runtime is uninstalled. Running containers keep their GPUs."
            )

    def _on_host(self, job: str, node: Object) -> Object:
        """Copies this program to the host, and has it do the job there. A signal to this process does not end that."""
        self._python = self._python or carried.CarriedPython()
        copy = os.path.join(self._real_install_dir(), self._python.name)
        self._python.copy_to(enter.HOST_ROOT, copy)
        config_file = self._config.config_file
        request = {
            "job": job,
            "engine": node["status"]["nodeInfo"]["containerRuntimeVersion"],
            "config": dataclasses.asdict(self._config),
            "runtime_config": read_config(config_file).decode(errors="replace") if config_file else "",
            "copy": copy,
        }
        output = _run_on_host(carried.command_in(copy, HOST_MODULE), json.dumps(request))
        answer: Object = json.loads(output)
        if refusal := answer.get("refusal"):
            raise Refusal(refusal["cause"], cure=refusal["cure"], code=refusal["code"])
        return answer

    def _real_install_dir(self) -> str:
        """Makes the directory, and spells it without links, since from here an absolute one would lead into the pod."""
        script = 'mkdir -p "$0" && cd "$0" && pwd -P'
        return _run_on_host(["/bin/sh", "-c", script, self._config.install_dir]).removesuffix("\n")


def _run_on_host(command: list[str], text: str = "") -> str:
    """Gives a command's stdout. Its stderr is our log."""
    environment = {"PATH": ":".join(SYSTEM_PATH), DEBUG_VARIABLE: os.environ.get(DEBUG_VARIABLE, "")}
    done = subprocess.run(
        [*python_command(enter.__name__), *command],
        input=text,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
    )
    if done.returncode:
        raise Refusal(
            f"{command[0]} exited with {done.returncode} on the host, for the reason that the pod's log has",
            cure="Check that installer.installDir can be written, and is not mounted noexec.",
            code="install.host-failed",
        )
    return done.stdout
