"""Finds the engines that run here, the file that each was started with, and what each has loaded."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.diagnostics.doctor import ask
from gpu_runtime.diagnostics.doctor.ask import Runtimes
from gpu_runtime.diagnostics.doctor.processes import Process, list_processes
from gpu_runtime.install import engines
from gpu_runtime.install.engines import rancher, tree
from gpu_runtime.install.engines.docker import SNAP_CONFIG
from gpu_runtime.install.engines.document import merged_data
from gpu_runtime.install.engines.engine import user_config
from gpu_runtime.install.launchers import WRAPPER
from gpu_runtime.linux.programs import SYSTEM_PATH, find_programs, is_ours

_DAEMONS = {"dockerd": "docker", "containerd": "containerd", "crio": "crio"}
_KUBELETS = ("kubelet", "kubelite", "k3s", "k3s-server", "k3s-agent")
_NOTHING = Runtimes({}, "", False)


class Engine(NamedTuple):
    name: str
    process: Process | None
    """Podman has no daemon."""
    config: str
    files: tuple[str, ...] = ()
    written: Runtimes = _NOTHING
    """By its files and its command line."""
    remarks: tuple[str, ...] = ()
    unreadable: Refusal | None = None
    loaded: Runtimes | None = None
    unasked: Exception | None = None
    """Why `loaded` is unknown, for an engine that can be asked."""

    @property
    def title(self) -> str:
        return engines.ENGINES[self.name].title

    @property
    def runtimes(self) -> Runtimes:
        return self.loaded or self.written

    def locate(self, program: str) -> str:
        """Where the engine would find it, or nothing."""
        path = self.process.variable("PATH") if self.process else os.environ.get("PATH", "")
        return "".join(find_programs(program, tuple(path.split(":")) if path else SYSTEM_PATH)[:1])

    def ours(self, runtimes: Runtimes) -> dict[str, str]:
        """Those that are gpu-runtime. A launcher that has since been deleted counts."""
        return {
            name: program
            for name, program in runtimes.programs.items()
            if program and (os.path.basename(program) == WRAPPER or is_ours(self.locate(program)))
        }


def kubelet_runs() -> bool:
    return any(each.name in _KUBELETS and not each.nested for each in list_processes())


def find_engines() -> list[Engine]:
    """They are sought in our own /proc, not host-root's: an engine has to see our files to call us."""
    found = []
    for process in list_processes():
        if process.name in _DAEMONS and not process.nested and process.uid in (0, os.geteuid()):
            name = _DAEMONS[process.name]
            config = _config_of(name, process)
            # dockerd generates this for a containerd of its own, which serves nobody else.
            if not config.endswith("/containerd/containerd.toml"):
                found.append(_asked(read_engine(name, process, config)))
    if shutil.which("podman"):
        found.append(read_engine("podman", None, engines.default_path("podman")))
    return sorted(found, key=lambda each: list(engines.ENGINES).index(each.name))


def usual_config(name: str, process: Process) -> str:
    kind = engines.ENGINES[name]
    return user_config(kind.user_path) if process.uid and kind.user_path else kind.system_path


def _config_of(name: str, process: Process) -> str:
    usual = usual_config(name, process)
    if name == "docker":
        return process.path("--config-file") or (
            SNAP_CONFIG if process.program().startswith("/snap/") else usual
        )
    if name == "crio":
        directory = process.path("--config-dir", "-d")
        return os.path.join(directory, os.path.basename(usual)) if directory else usual
    # k3s wipes its containerd's arguments.
    wiped = not any(process.arguments()[1:]) and process.program().startswith(
        ("/var/lib/rancher/", "containerd")
    )
    return process.path("--config", "-config", "-c") or (wiped and rancher.find_config()) or usual


def read_engine(name: str, process: Process | None, config: str) -> Engine:
    try:
        setup = engines.read_setup(name, config)
    except Refusal as refusal:
        return Engine(name, process, config, unreadable=refusal)
    programs = {each: runtime.program for each, runtime in setup.runtimes.items()}
    default = setup.default or ""
    if process and name == "docker":
        programs |= {
            each.partition("=")[0]: each.partition("=")[2] for each in process.values("--add-runtime")
        }
    if process:
        default = [default, *process.values("--default-runtime")][-1]
    return Engine(
        name, process, config, setup.files, Runtimes(programs, default, bool(setup.cdi)), setup.warnings
    )


def _asked(engine: Engine) -> Engine:
    process = engine.process
    if process is None or engine.name == "crio":
        return engine
    data = {} if engine.unreadable else merged_data(engines.ENGINES[engine.name].load(engine.config))
    try:
        if engine.name == "docker":
            return engine._replace(loaded=ask.ask_docker(_docker_socket(process, data)))
        return engine._replace(loaded=ask.ask_containerd(_containerd_socket(process, data)))
    except (OSError, ValueError, ask.NotServed) as error:
        return engine._replace(unasked=error)


def _docker_socket(process: Process, data: tree.Table) -> str:
    """Only ever a local one."""
    named = data.get("hosts")
    hosts = [*process.values("--host", "-H"), *map(str, named if isinstance(named, list) else ())]
    for host in hosts or ["unix://"]:
        if host.startswith("unix:///"):
            return host.removeprefix("unix://")
        if host.startswith(("unix://", "fd://")):
            directory = (
                (process.variable("XDG_RUNTIME_DIR") or f"/run/user/{process.uid}") if process.uid else "/run"
            )
            return f"{directory}/docker.sock"
    raise ValueError("it listens on no local socket")


def _containerd_socket(process: Process, data: tree.Table) -> str:
    if process.uid:
        raise ValueError("its socket is in a namespace of its own")
    named = process.path("--address", "-address", "-a") or tree.get(data, ("grpc", "address"))
    return str(named or "/run/containerd/containerd.sock")


def why_unasked(engine: Engine) -> str:
    return (
        "that takes root"
        if isinstance(engine.unasked, PermissionError)
        else reason(engine.unasked or OSError())
    )
