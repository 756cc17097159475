"""containerd: `config.toml` of versions 1 to 3, and what it imports. Only its CRI plugin has runtimes.

Under k3s and RKE2 that file is generated, so edits go to its template, which `rancher` handles.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from typing import Any

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import keypath, rancher
from gpu_runtime.install.engines.document import Document, merged_data, parse_document, read_file
from gpu_runtime.install.engines.engine import (
    BUILT_IN_RUNTIMES,
    ConfigEdit,
    Engine,
    IsOurs,
    KeyChange,
    Keys,
    Registration,
)
from gpu_runtime.install.engines.keypath import Key, Table

PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
_SHIM = "io.containerd.runc.v2"
_CGROUP_DRIVER = ("options", "SystemdCgroup")
_MAX_FILES = 1000


def names_plugins(document: Document) -> bool:
    """Whether the file may name a plugin. If not, it means the same in every version: only those names differ."""
    return any(
        document.data.get(key) for key in ("plugins", "disabled_plugins", "required_plugins", "imports")
    )


def version_of(layers: list[Document]) -> int:
    """Gives the version whose names the files use. If they use none it is 2, which all since 1.3 can read."""
    declared = layers[0].expect(("version",), int)
    if declared is not None and declared < 1:
        cause = f"{layers[0].path} has version = {declared}, but containerd's start at 1"
        raise Refusal(cause, cure="Correct it.", code="install.invalid-engine-file")
    if declared:
        return min(int(declared), 3)
    used = [number for number, name in PLUGINS.items() if layers[0].get(("plugins", name)) is not None]
    if used:
        return used[0]
    return 1 if names_plugins(layers[0]) else 2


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
        return (
            rancher.templates(path)
            if rancher.distribution(path)
            else [layer.path for layer in self.load(path)]
        )

    def load(self, path: str) -> list[Document]:
        """Loads the main file, and then all that it imports, directly or not."""
        pending = [rancher.generated_file(path)]
        layers: dict[str, Document] = {}
        while pending and len(layers) < _MAX_FILES:
            path = pending.pop(0)
            if os.path.realpath(path) not in layers:
                layer = layers[os.path.realpath(path)] = parse_document(path, self.syntax, read_file(path))
                for pattern in layer.expect(("imports",), list) or []:
                    found = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), str(pattern)))
                    pending += sorted(map(os.path.normpath, found))
        return list(layers.values())

    def keys(self, layers: list[Document]) -> Keys:
        plugin = ("plugins", PLUGINS[version_of(layers)])
        return Keys(
            (*plugin, "containerd", "runtimes"),
            (*plugin, "containerd", "default_runtime_name"),
            (*plugin, "enable_cdi"),
        )

    def _with_plugin(self, layers: list[Document]) -> list[Document]:
        plugin = self.keys(layers).runtimes[:2]
        return [layer for layer in layers if layer.get(plugin) is not None]

    def target(self, layers: list[Document], path: str, ours: Registration) -> Document:
        """Chooses the last file that configures CRI: before 2.1, its table replaces the earlier ones whole."""
        return (self._with_plugin(layers) or layers[:1])[-1]

    def prerequisites(self, target: Document, layers: list[Document]) -> dict[Key, Any]:
        is_free = target.get(("version",)) is None and not names_plugins(target)
        needed: dict[Key, Any] = {("version",): 2} if is_free else {}
        runtimes = self.keys(layers).runtimes
        # containerd 1.x forgets its built-in runc once a file defines any runtime, and its CRI then fails.
        if version_of(layers) < 3 and not target.get(runtimes):
            needed[(*runtimes, "runc")] = {"runtime_type": _SHIM}
        return needed

    def is_needless(self, document: Document, prerequisite: Key) -> bool:
        if prerequisite == ("version",):
            return not names_plugins(document)
        return prerequisite[-1] == "runc" and len(document.get(prerequisite[:-1]) or ()) == 1

    def program_of(self, entry: Any) -> str:
        return str(
            keypath.get(entry, ("options", "BinaryName")) or keypath.get(entry, ("options", "Runtime")) or ""
        )

    def entry(self, data: Table, keys: Keys, ours: Registration) -> Any:
        """Copies the entry of the runtime in use, so that ours runs containers in the same way."""
        runtimes = keypath.get(data, keys.runtimes) or {}
        # The options of another shim, such as Kata's, mean nothing to runc's.
        usable = {
            name: entry
            for name, entry in runtimes.items()
            if (entry.get("runtime_type") or _SHIM) in (_SHIM, "io.containerd.runc.v1")
            and isinstance(entry.get("options", {}), dict)
        }
        names = (keypath.get(data, keys.default), *BUILT_IN_RUNTIMES)
        in_use: Table = next((usable[name] for name in names if name in usable), {})
        entry = usable.get(ours.name, in_use)
        entry = {**entry, "runtime_type": entry.get("runtime_type") or _SHIM}
        # Every runtime of a node must use the kubelet's cgroup driver.
        if keypath.get(in_use, _CGROUP_DRIVER) is not None:
            entry = keypath.with_value(entry, _CGROUP_DRIVER, keypath.get(in_use, _CGROUP_DRIVER))
        return keypath.with_value(entry, ("options", "BinaryName"), ours.program)

    def programs_in(self, path: str, saved: bytes | None) -> dict[str, str]:
        return (
            rancher.programs_in(path, saved)
            if rancher.is_template(path)
            else super().programs_in(path, saved)
        )

    def add_runtime(self, path: str, ours: Registration, is_ours: IsOurs = lambda _: False) -> ConfigEdit:
        if not rancher.distribution(path):
            return super().add_runtime(path, ours, is_ours)
        layers = self.load(path)
        config, keys = self._summarise(layers), self.keys(layers)
        entry = self.entry(merged_data(layers), keys, ours)
        return rancher.add_runtime(path, version_of(layers), config, keys, entry, ours)

    def remove_runtimes(
        self,
        path: str,
        saved: bytes,
        is_ours: IsOurs,
        changes: Sequence[KeyChange] = (),
        created: bool = False,
    ) -> bytes | None:
        if rancher.is_template(path):
            return rancher.remove_runtimes(path, saved, is_ours, created)
        return super().remove_runtimes(path, saved, is_ours, changes, created)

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
        old_default = (*self.keys(layers).default[:-1], "default_runtime")
        if keypath.get(data, (*old_default, "runtime_type")):
            warnings.append(
                f"the deprecated table {keypath.dotted(old_default)} overrides default_runtime_name in "
                "containerd 1.x. Remove it to choose the default by name."
            )
        return warnings
