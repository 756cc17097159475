"""What each engine has to tell of itself."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

from gpu_runtime.install.engines import tomltext
from gpu_runtime.install.engines.document import Document, load_document
from gpu_runtime.install.engines.model import Layout, Wanted
from gpu_runtime.install.engines.tree import Key, Table
from gpu_runtime.linux import files, identity


def user_config(path: str) -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), path)


def with_drop_ins(main: str, named: str, suffix: str = "") -> list[str]:
    """`main`, then the files of `main.d` in order. `named` is among them even if it does not exist yet."""
    directory = main + ".d"
    paths = {os.path.join(directory, name) for name in files.list_names(directory) if name.endswith(suffix)}
    paths = set(filter(os.path.isfile, paths))
    return [main, *sorted(paths | {named} if os.path.dirname(named) == directory else paths)]


class Engine(ABC):
    title: str
    syntax: ModuleType = tomltext
    entry_kind: type = dict
    service = ""
    system_path: str
    user_path = ""
    """Below the XDG configuration directory, for the engine's rootless form."""

    def default_path(self) -> str:
        return (
            user_config(self.user_path)
            if self.user_path and not identity.is_real_root()
            else self.system_path
        )

    def restart_command(self, path: str) -> str:
        rootless = self.user_path and path == user_config(self.user_path)
        return self.service and f"systemctl {'--user ' if rootless else ''}restart {self.service}"

    def files(self, path: str) -> list[str]:
        """What the engine reads along with `path`, in its order."""
        return [path]

    def load(self, path: str) -> list[Document]:
        return [load_document(each, self.syntax) for each in self.files(path)]

    def target(self, layers: list[Document], path: str, wanted: Wanted) -> Document:
        """The file to edit: the one named, unless a later one would override it."""
        layout = self.layout(layers)
        keys = [(*layout.runtimes, wanted.name), *([layout.default] if wanted.as_default else [])]
        return next(
            layer
            for layer in reversed(layers)
            if layer.path == path or any(layer.get(key) is not None for key in keys)
        )

    def groundwork(self, target: Document, layers: list[Document]) -> dict[Key, Any]:
        """What else must be set before the file can take a runtime."""
        return {}

    def warnings(self, layers: list[Document]) -> list[str]:
        """Reasons why the engine might not heed what its files say."""
        return []

    @abstractmethod
    def layout(self, layers: list[Document]) -> Layout: ...

    @abstractmethod
    def program_of(self, entry: Any) -> str: ...

    @abstractmethod
    def entry(self, data: Table, layout: Layout, wanted: Wanted) -> Any:
        """The runtime's entry as it should be, given the merged data of all the files."""
