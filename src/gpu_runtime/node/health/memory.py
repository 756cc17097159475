"""The file in which fatal faults outlast the process, until the next boot."""

from __future__ import annotations

import json
import os

import structlog

from gpu_runtime.base.errors import reason
from gpu_runtime.linux import files

NAME = "gpu-faults.json"
_FORMAT = 1
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def boot_id(host_root: str) -> str:
    return (files.read_text(files.under(host_root, _BOOT_ID)) or files.read_text(_BOOT_ID) or "").strip()


class Memory:
    def __init__(self, directories: list[str], host_root: str) -> None:
        """The file goes into the first directory that takes it."""
        self._paths = [os.path.join(each, NAME) for each in directories]
        self._boot = boot_id(host_root)

    def recall(self) -> dict[str, int]:
        """XIDs, by UUID."""
        xids: dict[str, int] = {}
        for path in filter(os.path.exists, self._paths):
            try:
                document = json.loads(files.read_bytes(path))
                if document["version"] != _FORMAT:
                    raise ValueError(f"it has version {document['version']}, not {_FORMAT}")
                if document["boot_id"] == self._boot:
                    xids |= {uuid: int(xid) for uuid, xid in document["xids"].items()}
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                message = (
                    f"the faults in {path} cannot be read, and are forgotten: {reason(error)}. Remove it."
                )
                structlog.get_logger().warning("warning", message=message)
        return xids

    def keep(self, xids: dict[str, int]) -> None:
        data = json.dumps({"version": _FORMAT, "boot_id": self._boot, "xids": xids}, indent=2) + "\n"
        problems = []
        for path in self._paths:
            try:
                os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
                files.replace_file(path, data.encode())
                return
            except OSError as error:
                problems.append(reason(error))
        message = f"a restart will forget this fault: {'; '.join(problems)}. Make state-dir writable."
        structlog.get_logger().warning("warning", message=message)
