"""Writes the drains: the GPUs that the operator has taken out of service. They outlast a boot."""

from __future__ import annotations

import os
import time

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.node import health_store
from gpu_runtime.node.health.ledger import write_document


def check_reason(text: str) -> None:
    """Refuses a reason that would not be one plain line in every refusal and report that repeats it."""
    if len(text) > limits.DRAIN_REASON_CHARACTERS or not text.isprintable():
        raise Refusal(
            f"the reason {quoted(text)} is not one line of at most {limits.DRAIN_REASON_CHARACTERS} characters",
            cure="Shorten it, and leave out control characters.",
            code="command.bad-flag",
        )


def add_drain(settings: Settings, device: str, why: str) -> None:
    """Drains the GPU with this UUID or bus id. If it is drained already, only a new reason changes anything."""
    path = _path(settings, device)
    earlier = health_store.read_document(path, reason=str, since=(int, float)) or {}
    fields = {"reason": why or earlier.get("reason", ""), "since": earlier.get("since", time.time())}
    try:
        write_document(path, fields, durable=True)
    except OSError as error:
        raise _unwritable(error) from error


def remove_drain(settings: Settings, device: str) -> bool:
    """Ends a drain, and says whether there was one."""
    try:
        os.unlink(_path(settings, device))
    except FileNotFoundError:
        return False
    except OSError as error:
        raise _unwritable(error) from error
    return True


def _path(settings: Settings, device: str) -> str:
    return f"{health_store.drains_dir(settings)}/{device}{health_store.SUFFIX}"


def _unwritable(error: OSError) -> Refusal:
    return Refusal(f"cannot change {reason(error)}", cure="Run it as root.", code="command.unwritable")
