"""containerd: `config.toml` of versions 1 to 3, and what it imports. Only its CRI plugin has runtimes."""

from __future__ import annotations

import glob
import os
from typing import Any

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import rancher, tree
from gpu_runtime.install.engines.document import Document, load_document, merged_data
from gpu_runtime.install.engines.engine import Engine
from gpu_runtime.install.engines.model import Layout, Wanted
from gpu_runtime.install.engines.tree import Key, Table

PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
_SHIM = "io.containerd.runc.v2"
_CGROUP_DRIVER = ("options", "SystemdCgroup")
_MAX_FILES = 1000


def names_plugins(document: Document) -> bool:
    """Versions differ in what they call plugins, so a file that names none means the same in each."""
    return any(
        document.data.get(key) for key in ("plugins", "disabled_plugins", "required_plugins", "imports")
    )


def version_of(layers: list[Document]) -> int:
    """The version whose names the files use. Where we are free it is 2, which every release since 1.3 reads."""
    declared = layers[0].expect(("version",), int)
    if declared is not None and declared < 1:
        raise Refusal(f"{layers[0].path} has version = {declared}, but containerd's start at 1. Correct it.")
    if declared:
        return min(int(declared), 3)
    used = [number for number, name in PLUGINS.items() if layers[0].get(("plugins", name)) is not None]
    return used[0] if used else 1 if names_plugins(layers[0]) else 2


class Containerd(Engine):
    title = "containerd"
    service = "containerd"
    system_path = "/etc/containerd/config.toml"
    user_path = "containerd/config.toml"

    def default_path(self) -> str:
        path = super().default_path()
        return (rancher.find_config() or path) if path == self.system_path else path

    def restart_command(self, path: str) -> str:
        return rancher.restart_command(path) or super().restart_command(path)

    def files(self, path: str) -> list[str]:
        return [layer.path for layer in self.load(path)]

    def load(self, path: str) -> list[Document]:
        pending = [rancher.generated_file(path)]
        layers: dict[str, Document] = {}
        while pending and len(layers) < _MAX_FILES:
            path = pending.pop(0)
            if os.path.realpath(path) not in layers:
                layer = layers[os.path.realpath(path)] = load_document(path, self.syntax)
                for pattern in layer.expect(("imports",), list) or []:
                    found = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), str(pattern)))
                    pending += sorted(map(os.path.normpath, found))
        return list(layers.values())

    def layout(self, layers: list[Document]) -> Layout:
        plugin = ("plugins", PLUGINS[version_of(layers)])
        return Layout(
            (*plugin, "containerd", "runtimes"),
            (*plugin, "containerd", "default_runtime_name"),
            (*plugin, "enable_cdi"),
        )

    def _with_plugin(self, layers: list[Document]) -> list[Document]:
        plugin = self.layout(layers).runtimes[:2]
        return [layer for layer in layers if layer.get(plugin) is not None]

    def target(self, layers: list[Document], path: str, wanted: Wanted) -> Document:
        """Before 2.1, the last file to have a plugin's table replaces it whole. A drop-in of ours would too."""
        return (self._with_plugin(layers) or layers[:1])[-1]

    def groundwork(self, target: Document, layers: list[Document]) -> dict[Key, Any]:
        is_free = target.get(("version",)) is None and not names_plugins(target)
        needed: dict[Key, Any] = {("version",): 2} if is_free else {}
        runtimes = self.layout(layers).runtimes
        # containerd 1.x forgets its built-in runc once a file defines any runtime, and its CRI then fails.
        if version_of(layers) < 3 and not target.get(runtimes):
            needed[(*runtimes, "runc")] = {"runtime_type": _SHIM}
        return needed

    def program_of(self, entry: Any) -> str:
        return str(
            tree.get(entry, ("options", "BinaryName")) or tree.get(entry, ("options", "Runtime")) or ""
        )

    def entry(self, data: Table, layout: Layout, wanted: Wanted) -> Any:
        runtimes = tree.get(data, layout.runtimes) or {}
        # The options of another shim, such as Kata's, mean nothing to runc's.
        usable = {
            name: entry
            for name, entry in runtimes.items()
            if (entry.get("runtime_type") or _SHIM) in (_SHIM, "io.containerd.runc.v1")
            and isinstance(entry.get("options", {}), dict)
        }
        names = (tree.get(data, layout.default), "runc", "crun")
        model: Table = next((usable[name] for name in names if name in usable), {})
        entry = usable.get(wanted.name, model)
        entry = {**entry, "runtime_type": entry.get("runtime_type") or _SHIM}
        # Every runtime of a node must use the kubelet's cgroup driver.
        if tree.get(model, _CGROUP_DRIVER) is not None:
            entry = tree.with_value(entry, _CGROUP_DRIVER, tree.get(model, _CGROUP_DRIVER))
        return tree.with_value(entry, ("options", "BinaryName"), wanted.program)

    def warnings(self, layers: list[Document]) -> list[str]:
        main, data, version = layers[0], merged_data(layers), version_of(layers)
        warnings = []
        if any(name in PLUGINS.values() for name in main.expect(("disabled_plugins",), list) or []):
            warnings.append(
                f"{main.path} disables the CRI plugin, and nothing else in containerd reads its runtimes. "
                "For Kubernetes, take it out of disabled_plugins."
            )
        if version == 1:
            warnings.append(
                f"{main.path} is of version 1, whose runtimes containerd 2 ignores. For that release, convert it "
                "with `containerd config migrate`, and run install again."
            )
        if version > 1 and names_plugins(main) and main.get(("version",)) is None:
            warnings.append(
                f"{main.path} uses the names of version {version} but has no version line, so containerd can "
                f"ignore them. Put `version = {version}` at its top."
            )
        if version < 3 and len(sharing := self._with_plugin(layers)) > 1:
            warnings.append(
                f"{len(sharing)} files configure the CRI plugin, and containerd before 2.1 heeds only the last, "
                f"{sharing[-1].path}. Check the outcome with `containerd config dump`."
            )
        old_default = (*self.layout(layers).default[:-1], "default_runtime")
        if tree.get(data, (*old_default, "runtime_type")):
            warnings.append(
                f"the deprecated table {tree.dotted(old_default)} overrides default_runtime_name in "
                "containerd 1.x. Remove it to choose the default by name."
            )
        return warnings
