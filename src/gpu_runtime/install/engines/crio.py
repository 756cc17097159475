"""CRI-O: `crio.conf` and its drop-ins."""

from __future__ import annotations

import os
from typing import Any

from gpu_runtime.install.engines import keypath
from gpu_runtime.install.engines.document import Document
from gpu_runtime.install.engines.engine import BUILT_IN_RUNTIMES, Engine, Keys, Registration, with_drop_ins
from gpu_runtime.install.engines.keypath import Table

# These describe one program, or would make CRI-O run another than ours.
_NOT_CARRIED = ("runtime_root", "runtime_config_path", "platform_runtime_paths", "inherit_default_runtime")
_MONITORS = ("/usr/libexec/crio/conmon", "/usr/bin/crio-conmon", "/usr/local/libexec/crio/conmon")


class Crio(Engine):
    title = "CRI-O"
    service = "crio"
    system_path = "/etc/crio/crio.conf.d/99-gpu-runtime.conf"

    def files(self, path: str) -> list[str]:
        directory = os.path.dirname(path)
        return with_drop_ins(directory.removesuffix(".d") if directory.endswith(".d") else path, path)

    def keys(self, layers: list[Document]) -> Keys:
        return Keys(("crio", "runtime", "runtimes"), ("crio", "runtime", "default_runtime"), None)

    def program_of(self, entry: Any) -> str:
        return str(entry.get("runtime_path", ""))

    def entry(self, data: Table, keys: Keys, ours: Registration) -> Any:
        """Copies the entry of the runtime in use, so that ours runs containers in the same way."""
        runtimes = keypath.get(data, keys.runtimes) or {}
        names = (ours.name, keypath.get(data, keys.default), *BUILT_IN_RUNTIMES)
        peers = [
            runtimes[name]
            for name in names
            if name in runtimes and runtimes[name].get("runtime_type") != "vm"
        ]
        entry = dict(peers[0]) if peers else {}
        if entry.get("runtime_path") != ours.program:
            entry = {name: value for name, value in entry.items() if name not in _NOT_CARRIED}
        entry["runtime_path"] = ours.program
        entry["runtime_type"] = entry.get("runtime_type") or "oci"
        # CRI-O's own packages keep conmon off the PATH, and CRI-O does not start if an entry cannot find it.
        if not entry.get("monitor_path") and not keypath.get(data, ("crio", "runtime", "conmon")):
            alike = [peer for peer in peers if (peer.get("runtime_type") or "oci") == entry["runtime_type"]]
            monitors = [*(peer.get("monitor_path") for peer in alike), *filter(os.path.exists, _MONITORS)]
            if monitor := next(filter(None, monitors), None):
                entry["monitor_path"] = monitor
        return entry
