"""The engine that serves this host's kubelet: finding it, restarting it, and trying whether it starts a pod."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import tempfile
import time
import uuid
from typing import NamedTuple

import grpc
import structlog

from gpu_runtime.base.errors import Refusal, listed, quoted, reason
from gpu_runtime.diagnostics.doctor.running_engines import RunningEngine, containerd_socket, find_engines
from gpu_runtime.install.engines import ENGINES, distributions
from gpu_runtime.install.engines.document import merged_data
from gpu_runtime.install.packages import run_tool
from gpu_runtime.linux import files
from gpu_runtime.linux.processes import Process, list_processes
from gpu_runtime.rpc import client, cri_pb2

# By the start of a Node's containerRuntimeVersion. Not Docker, whose restart ends every container.
_KINDS = {"containerd": "containerd", "cri-o": "crio"}
_CRIO_SOCKET = "/var/run/crio/crio.sock"
_SERVICE = "/runtime.v1.RuntimeService"
RESTART_SECONDS = 60
_PAUSE_SECONDS = 0.2
# The kubelet stops a pod that it does not know, so one failure proves nothing.
_TRIES = 3
# Under cgroupfs the first works, and under systemd's cgroup driver the second.
_CGROUP_PARENTS = ("", "system.slice")


class NodeEngine(NamedTuple):
    kind: str
    """Its key in ENGINES."""
    config: str
    socket: str
    program: str
    arguments: list[str]
    """With `program`, they tell its process from that of another engine of its kind."""

    @property
    def title(self) -> str:
        return ENGINES[self.kind].title

    def restart(self, how: str) -> str:
        """Restarts it, and waits until it answers. Gives the reason if it does not. Its containers run on."""
        by_systemd = how == "systemd" or (how == "auto" and os.path.isdir("/run/systemd/system"))
        command = ENGINES[self.kind].restart_command(self.config) if by_systemd else "SIGTERM"
        structlog.get_logger().info("restarting", engine=self.kind, by=command)
        earlier = [process for process in list_processes() if self._is_run_by(process)]
        try:
            if by_systemd:
                run_tool(*shlex.split(command))
            for process in () if by_systemd else earlier:
                os.kill(process.pid, signal.SIGTERM)
        except ProcessLookupError:
            pass
        except OSError as error:
            return f"{command} failed: {reason(error)}"
        deadline = time.monotonic() + RESTART_SECONDS
        while (stays := any(map(Process.is_running, earlier))) or not self._answers():
            if time.monotonic() > deadline:
                state = "has not stopped" if stays else f"does not answer on {self.socket}"
                return f"{RESTART_SECONDS} s after {command}, {self.title} {state}"
            time.sleep(_PAUSE_SECONDS)
        return ""

    def why_no_pod_starts(self, handler: str) -> str:
        """Starts a pod's sandbox container under a runtime, or "" for the default, and removes it again."""
        failures = []
        for cgroup_parent in _CGROUP_PARENTS * _TRIES:
            try:
                self._run_sandbox(handler, cgroup_parent)
                return ""
            except grpc.RpcError as error:
                failures.append(client.status_text(error))
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    break
            time.sleep(_PAUSE_SECONDS)
        runtime = f"the runtime {handler}" if handler else "its default runtime"
        return f"{self.title} starts no container under {runtime}: {failures[0]}"

    def programs_in_use(self) -> set[str]:
        """Gives the runtimes that containerd's pods were created with. `install` itself looks after CRI-O's."""
        shims = (each for each in list_processes() if each.name == "containerd-shim" and not each.is_nested())
        # A shim runs in its first bundle, where WriteOptions of containerd's runc/container.go leaves this file.
        texts = (files.read_text(f"{shim.directory}/cwd/options.json") or "" for shim in shims)
        return {program for text in texts for program in re.findall(r'"binary_name":\s*"([^"]+)"', text)}

    def _is_run_by(self, process: Process) -> bool:
        return not process.is_nested() and (process.name, process.arguments()) == (
            self.program,
            self.arguments,
        )

    def _answers(self) -> bool:
        try:
            client.call(self.socket, f"{_SERVICE}/Status", cri_pb2.StatusRequest(), cri_pb2.StatusResponse, 5)
        except grpc.RpcError:
            return False
        return True

    def _run_sandbox(self, handler: str, cgroup_parent: str) -> None:
        # On the host's network, so that the answer does not depend on the cluster's.
        context = {"namespace_options": {"network": cri_pb2.NODE}}
        with tempfile.TemporaryDirectory(prefix="gpu-runtime-check-", dir="/run") as logs:
            config = {
                "metadata": {
                    "name": "gpu-runtime-check",
                    "namespace": "gpu-runtime",
                    "uid": str(uuid.uuid4()),
                },
                "log_directory": logs,
                "linux": {"cgroup_parent": cgroup_parent, "security_context": context},
            }
            request = cri_pb2.RunPodSandboxRequest(config=config, runtime_handler=handler)
            started = client.call(
                self.socket,
                f"{_SERVICE}/RunPodSandbox",
                request,
                cri_pb2.RunPodSandboxResponse,
                RESTART_SECONDS,
            )
            removal = cri_pb2.RemovePodSandboxRequest(pod_sandbox_id=started.pod_sandbox_id)
            with contextlib.suppress(grpc.RpcError):  # the kubelet then removes it
                client.call(
                    self.socket, f"{_SERVICE}/RemovePodSandbox", removal, cri_pb2.RemovePodSandboxResponse, 10
                )


def find_engine(runtime_version: str, config: str, socket: str) -> NodeEngine:
    """Finds the engine that the Node's containerRuntimeVersion names. `config` and `socket` may be empty."""
    kind = _KINDS.get(runtime_version.partition("://")[0])
    if not kind:
        raise Refusal(
            f"this node's engine is {quoted(runtime_version)}, and the installer serves only containerd and CRI-O",
            cure="Install gpu-runtime's package on it, and set installer.enabled=false.",
            code="install.unknown-engine",
        )
    engine = choose_engine([engine for engine in find_engines() if engine.name == kind], config, kind)
    assert engine.process
    config = config or engine.config
    if not socket:
        data = merged_data(ENGINES[kind].load(engine.config))
        socket = _CRIO_SOCKET if kind == "crio" else containerd_socket(engine.process, data)
    return NodeEngine(kind, config, socket, engine.process.name, engine.process.arguments())


def choose_engine(running: list[RunningEngine], config: str, kind: str) -> RunningEngine:
    """Picks the kubelet's among several, as where k3s runs beside Docker's containerd."""
    # A script that supervises the engine can have its name.
    parents = {engine.process.parent for engine in running if engine.process}
    running = [engine for engine in running if engine.process and engine.process.pid not in parents]
    named = [engine for engine in running if engine.config == config]
    bundled = [engine for engine in running if distributions.owns(engine.config)]
    candidates = named or bundled or running
    if len({engine.config for engine in candidates}) == 1:
        return candidates[0]
    title = ENGINES[kind].title
    if not candidates:
        raise Refusal(
            f"the Node says that it has {title}, but no such process runs on the host",
            cure="Start it. If it runs under another name, install gpu-runtime's package instead.",
            code="install.no-engine",
        )
    raise Refusal(
        f"several of {title} run here, with the files {listed(engine.config for engine in candidates)}",
        cure="Name the kubelet's in installer.engineConfig.",
        code="install.several-engines",
    )
