"""Puts a question about each GPU to an NVML child, so that one that hangs or crashes costs only its own answer."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from gpu_runtime.linux.python import python_command
from gpu_runtime.node.nvml.client import read_answers


def ask_about_each(child: str, libraries: Sequence[str], uuids: list[str], timeout: float) -> dict[str, Any]:
    """By UUID. The module `child` prints one line for each. A GPU that does not answer is left out."""
    while uuids:
        command = [*python_command(child), json.dumps(uuids), *libraries]
        with contextlib.closing(read_answers(command, timeout * max(1, len(uuids) / 4), timeout)) as stream:
            if "fault" in next(stream):
                break
            answers = dict(zip(uuids, stream, strict=False))
        stuck = [uuid for uuid, answer in answers.items() if "end" in answer]
        if not stuck:
            return {uuid: answer for uuid, answer in answers.items() if "fault" not in answer}
        uuids = [uuid for uuid in uuids if uuid != stuck[0]]
    return {}
