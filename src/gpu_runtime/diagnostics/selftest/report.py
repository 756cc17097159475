"""The report of a selftest, which is made to be attached to a bug report and turned into fixtures."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from typing import Any

from gpu_runtime import __version__
from gpu_runtime.diagnostics.selftest import Outcome, conclude
from gpu_runtime.diagnostics.selftest.bench import Bench

FORMAT_VERSION = 1

# With dashes as NVML spells it, or without as CUDA does.
_UUID = re.compile(r"(?i)(?<![0-9a-f])[0-9a-f]{8}(-?)(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}(?![0-9a-f])")
_AMD_ID = re.compile(r"(?<=GPU-)[0-9a-f]{16}(?![0-9a-f])")
# The driver's `version` file names the account and the machine that compiled the module.
_BUILDER = re.compile(r"\([^\s()@]*@[^\s()]*\)")


def make_report(bench: Bench, outcomes: Sequence[Outcome]) -> Any:
    """Gives the report as JSON's values, with its UUIDs and host names replaced."""
    status, conclusion = conclude(outcomes)
    system, node = os.uname(), bench.found
    report = {
        "version": FORMAT_VERSION,
        "gpu_runtime": __version__,
        "exit_status": status,
        "conclusion": conclusion,
        "system": {"kernel": system.release, "machine": system.machine, "python": platform.python_version()},
        "steps": [
            {"step": step, **finding._asdict(), "seconds": round(seconds, 3)}
            for step, finding, seconds in outcomes
        ],
        "gpus": node and node.gpus,
        "driver": node and node.driver,
        "device_nodes": node and list(node.devices.nodes.values()),
        **bench.records,
    }
    return Redactor(system.nodename).redact(report)


class Redactor:
    """Replaces what identifies a machine. One UUID always gets the same stand-in, so the parts still agree."""

    def __init__(self, host_name: str) -> None:
        names = "|".join(map(re.escape, filter(None, (host_name, host_name.partition(".")[0])))) or "host"
        self._host_name = re.compile(rf"(?<![\w-])(?:{names})(?![\w-])")
        self._numbers: dict[str, int] = {}

    def redact(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._host_name.sub("host", _BUILDER.sub("(builder@host)", self._without_uuids(value)))
        if hasattr(value, "_asdict"):
            return self.redact(value._asdict())
        if isinstance(value, dict):
            return {self._without_uuids(key): self.redact(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(inner) for inner in value]
        return value

    def _without_uuids(self, text: str) -> str:
        text = _AMD_ID.sub(lambda found: f"{self._number_of(found[0]):016x}", text)
        return _UUID.sub(self._stand_in, text)

    def _number_of(self, identifier: str) -> int:
        return self._numbers.setdefault(identifier.replace("-", "").lower(), len(self._numbers) + 1)

    def _stand_in(self, uuid: re.Match[str]) -> str:
        number = self._number_of(uuid[0])
        return uuid[1].join(["00000000", "0000", "4000", "8000", f"{number:012x}"])
