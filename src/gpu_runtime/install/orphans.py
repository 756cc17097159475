"""Refuses a change after which an engine could no longer reach its running containers.

CRI-O and Podman keep only the name of a container's handler, and look it up again in their files. If it is
gone, or has another root or low-level runtime, they take the container for dead while it runs on. Docker and
containerd keep the program's path with each container, so an edit of their files orphans none.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config.load import find_config, settings_or_defaults
from gpu_runtime.config.settings import Settings
from gpu_runtime.install.engines import ENGINES
from gpu_runtime.install.engines.document import parse_document
from gpu_runtime.install.engines.engine import Engine, Handler, Monitored
from gpu_runtime.install.low_level import kind_of, locate, nvidias_runtime, runtime_behind
from gpu_runtime.linux import identity
from gpu_runtime.linux.processes import list_processes

_MONITORS = ("conmon", "crio-conmon", "conmonrs", "crio-conmonrs")


def check_drained(
    engine_name: str,
    config: str,
    new_files: Mapping[str, bytes | None],
    new_launchers: Mapping[str, str] | None = None,
) -> None:
    """Refuses if a running container would be orphaned once each of `new_files` has those bytes, or is gone.

    `new_launchers` maps the real path of each launcher that `install` will write to its low-level runtime.
    Without it this is `uninstall`, after which NVIDIA's names are NVIDIA's again.
    """
    engine = ENGINES[engine_name]
    containers = list(_running(engine))
    if not containers:
        return
    settings = settings_or_defaults(find_config())
    contents = {os.path.realpath(path): data for path, data in new_files.items()}
    layers = engine.load(config)
    edited = [
        parse_document(layer.path, engine.syntax, contents.get(os.path.realpath(layer.path), layer.saved))
        for layer in layers
    ]
    before, after = engine.handlers(layers), engine.handlers(edited)

    def will_be(handler: Handler) -> Handler:
        if new_launchers is None:
            runtime = nvidias_runtime(handler.program)
        else:
            runtime = new_launchers.get(os.path.realpath(locate(handler.program)), "")
        return _state(handler._replace(program=runtime or handler.program), settings)

    for container in containers:
        now = _state(container.started_with, settings)
        for name in _handler_names(container, before, settings):
            future = will_be(after[name]) if name in after else None
            if future not in (now, _state(before[name], settings)):
                raise _refusal(engine, container, name, now, future)


def _running(engine: Engine) -> Iterator[Monitored]:
    """Finds the engine's containers by their monitors, which are there even while the engine is stopped."""
    for process in list_processes():
        if process.name not in _MONITORS or process.is_nested():
            continue
        # A user's files govern only that user's containers.
        is_governed = identity.is_system_root() or process.uid() == os.getuid()
        if is_governed and (container := engine.monitored_by(process.arguments())):
            yield container


def _state(handler: Handler, settings: Settings) -> Handler:
    """Reduces a handler to what decides whether it finds a container: the kind of runtime, and the root."""
    root = handler.root and os.path.realpath(handler.root)
    return Handler(kind_of(runtime_behind(handler.program, settings)), root)


def _handler_names(container: Monitored, handlers: dict[str, Handler], settings: Settings) -> list[str]:
    """Lists the handlers that the container may have. Where it does not tell, that is all that could have run it."""
    if container.handler is not None:
        return [container.handler] if container.handler in handlers else []
    program = locate(container.started_with.program)
    same_program = [name for name in handlers if locate(handlers[name].program) == program]
    # If there is none, its entry has been replaced since it started.
    state = _state(container.started_with, settings)
    same_state = [name for name in handlers if _state(handlers[name], settings) == state]
    return [name for name in same_program or same_state if name or container.follows_default]


def _refusal(
    engine: Engine, container: Monitored, name: str, now: Handler, future: Handler | None
) -> Refusal:
    def spelt(handler: Handler) -> str:
        return handler.program + (f" with the root {handler.root}" if handler.root else "")

    subject = f"{engine.title}'s runtime {name}" if name else f"{engine.title}'s default runtime"
    change = f"change from {spelt(now)} to {spelt(future)}" if future else "be removed"
    return Refusal(
        f"{subject} would {change}, and {engine.title} would then lose the containers that run under it, "
        f"such as {quoted(container.name, 100)}",
        cure=f"{engine.drain_advice}, and try again. Nothing was changed.",
        code="install.not-drained",
    )
