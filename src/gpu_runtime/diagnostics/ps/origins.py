"""Finds the id and the bundle of the container that a process is the first of.

An engine's supervisor, which is that process's parent, knows them wherever the engine keeps its files. With
no supervisor, the runtime's state does.
"""

from __future__ import annotations

import os
from collections import defaultdict
from typing import NamedTuple

from gpu_runtime.base.versions import is_number
from gpu_runtime.diagnostics.ps.processes import Process, command_line, namespace_owner
from gpu_runtime.diagnostics.ps.records import field, option, read_record
from gpu_runtime.linux.files import link_target, list_names

_RUNTIMES = ("runc", "crun")
_ENGINE_OF_NAMESPACE = {"moby": "docker", "k8s.io": "cri"}


class Origin(NamedTuple):
    engine: str
    id: str
    bundle: str
    name: str = ""


class _State(NamedTuple):
    pid: int
    started: int
    origin: Origin


class Origins:
    """Each directory is read once, however many containers it describes."""

    def __init__(self) -> None:
        self._tasks: dict[str, dict[int, list[str]]] = {}
        self._states: dict[str, dict[tuple[int, int], Origin]] = {}
        self._users = [int(name) for name in list_names("/run/user") if is_number(name)]

    def of(self, process: Process, parent: Process | None) -> Origin | None:
        arguments = command_line(parent) if parent else [""]
        program = os.path.basename(arguments[0])
        if program == "conmon":
            return _from_conmon(arguments)
        if parent and program.startswith("containerd-shim"):
            return self._from_shim(process, parent, arguments)
        roots = [f"/run/{runtime}" for runtime in _RUNTIMES]
        if program in _RUNTIMES and (root := option(arguments, "--root", "-root")).startswith("/"):
            roots.append(root)
        # Only its owner's: otherwise any user could put a name of their choice on another's container.
        if (owner := namespace_owner(process)) in self._users:
            roots += [f"/run/user/{owner}/{runtime}" for runtime in _RUNTIMES]
        return next(filter(None, (self._from_state(process, root) for root in roots)), None)

    def _from_shim(self, process: Process, shim: Process, arguments: list[str]) -> Origin | None:
        # A shim works in its first bundle. A pod has one shim, and its other bundles are beside that one.
        first = link_target(f"{shim.directory}/cwd")
        if first is None:
            return None
        directory = os.path.dirname(first)
        if directory not in self._tasks:
            self._tasks[directory] = _read_tasks(directory)
        bundles = self._tasks[directory].get(process.pid)
        if not bundles:
            return None
        # A task that has ended keeps its file, and its pid may have been used again.
        bundle = bundles[0] if len(bundles) == 1 else max(bundles, key=_pid_written)
        engine = _ENGINE_OF_NAMESPACE.get(option(arguments, "-namespace"), "containerd")
        return Origin(engine, os.path.basename(bundle), bundle)

    def _from_state(self, process: Process, root: str) -> Origin | None:
        if root not in self._states:
            states = filter(None, (_read_state(root, name) for name in list_names(root)))
            self._states[root] = {(state.pid, state.started): state.origin for state in states}
        return self._states[root].get((process.pid, process.started))


def _from_conmon(arguments: list[str]) -> Origin | None:
    if not {"-e", "--exec"}.isdisjoint(arguments):
        return None
    return Origin(
        "podman" if option(arguments, "--exit-command") else "crio",
        option(arguments, "-c", "--cid"),
        option(arguments, "-b", "--bundle"),
        option(arguments, "-n", "--name"),
    )


def _read_tasks(directory: str) -> dict[int, list[str]]:
    bundles = defaultdict(list)
    for name in list_names(directory):
        bundles[field(read_record(f"{directory}/{name}/init.pid"), int)].append(f"{directory}/{name}")
    return bundles


def _pid_written(bundle: str) -> float:
    try:
        return os.path.getmtime(f"{bundle}/init.pid")
    except OSError:
        return 0


def _read_state(root: str, name: str) -> _State | None:
    if state := read_record(f"{root}/{name}/state.json"):
        labels = [label for label in field(state, list, "config", "labels") if isinstance(label, str)]
        # runc adds its own after the annotations, one of which may have this name.
        origin = Origin("runc", name, option(labels[::-1], "bundle"))
        return _State(field(state, int, "init_process_pid"), field(state, int, "init_process_start"), origin)
    if state := read_record(f"{root}/{name}/status"):
        origin = Origin("crun", name, field(state, str, "bundle"))
        return _State(field(state, int, "pid"), field(state, int, "process-start-time"), origin)
    return None
