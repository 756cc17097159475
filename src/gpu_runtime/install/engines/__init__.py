"""Reads and edits the configuration of container engines. Nothing here changes an engine's file.

To add an engine, write a subclass of `engine.Engine` in a file of its own, and give it a line in ENGINES.
"""

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.install.engines import containerd, crio, docker, podman
from gpu_runtime.install.engines.engine import Engine

ENGINES: dict[str, Engine] = {
    "docker": docker.Docker(),
    "containerd": containerd.Containerd(),
    "crio": crio.Crio(),
    "podman": podman.Podman(),
}


def find_engine(name: str) -> Engine:
    if name not in ENGINES:
        cure = f"Choose from {', '.join(ENGINES)}."
        raise Refusal(f"there is no engine {quoted(name)}", cure=cure, code="command.unknown-engine")
    return ENGINES[name]
