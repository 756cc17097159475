"""What an engine's files say. Read-only."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.install.engines import rancher, tree
from gpu_runtime.install.engines.containerd import Containerd
from gpu_runtime.install.engines.crio import Crio
from gpu_runtime.install.engines.docker import Docker
from gpu_runtime.install.engines.document import Document, merged_data, parse_document
from gpu_runtime.install.engines.engine import Engine
from gpu_runtime.install.engines.model import Runtime, Setup
from gpu_runtime.install.engines.podman import Podman

ENGINES: dict[str, Engine] = {
    "docker": Docker(),
    "containerd": Containerd(),
    "crio": Crio(),
    "podman": Podman(),
}


def find_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise Refusal(f"there is no engine {quoted(name)}. Choose from {', '.join(ENGINES)}.")
    return ENGINES[name]


def default_path(engine: str) -> str:
    """The file that we edit unless told otherwise: the system's for root, the rootless engine's for others."""
    return find_engine(engine).default_path()


def restart_command(engine: str, path: str) -> str:
    """What makes the engine read `path` again, or "" if it has no daemon."""
    return find_engine(engine).restart_command(path)


def config_files(engine: str, path: str) -> list[str]:
    """Every file in which an edit of `path` can have landed, whether or not it exists."""
    if engine == "containerd" and rancher.distribution(path):
        return rancher.templates(path)
    return find_engine(engine).files(path)


def read_setup(engine: str, path: str = "") -> Setup:
    """What `path` and the files that the engine reads with it define. Refuses if one of them is not valid."""
    found = find_engine(engine)
    return setup_of(found, found.load(os.path.abspath(path or found.default_path())))


def programs_in(engine: str, path: str, saved: bytes | None) -> dict[str, str]:
    """Each runtime's program, in the one file whose bytes are `saved`."""
    if rancher.is_template(path):
        return rancher.programs_in(path, saved)
    found = find_engine(engine)
    setup = setup_of(found, [parse_document(path, found.syntax, saved)])
    return {name: runtime.program for name, runtime in setup.runtimes.items()}


def setup_of(engine: Engine, layers: list[Document]) -> Setup:
    layout, data = engine.layout(layers), merged_data(layers)
    defined_in = {}
    for layer in layers:
        layer.expect(layout.default, str)
        if layout.cdi:
            layer.expect(layout.cdi, bool)
        for name in layer.expect(layout.runtimes, dict) or {}:
            if layer.expect((*layout.runtimes, name), engine.entry_kind) is not None:
                defined_in[name] = layer.path
    return Setup(
        files=tuple(layer.path for layer in layers if layer.saved is not None),
        runtimes={
            name: Runtime(engine.program_of(tree.get(data, (*layout.runtimes, name))), file)
            for name, file in defined_in.items()
        },
        default=tree.get(data, layout.default) or None,
        default_file=next((each.path for each in reversed(layers) if each.get(layout.default)), None),
        cdi=tree.get(data, layout.cdi) if layout.cdi else True,
        warnings=tuple(engine.warnings(layers)),
    )
