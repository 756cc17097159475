"""The NVML child's program. Its arguments are a query's name, a question in JSON, and the libraries to load."""

from __future__ import annotations

import json
import os
import select
import sys
import threading
from types import ModuleType

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.linux import syscalls


class Channel:
    """The pipe to the parent. Any thread may send."""

    def __init__(self) -> None:
        # NVML prints to stdout when it is unhappy, so the pipe moves to another descriptor.
        # That stays open until the process ends, so that the parent can learn how it ended.
        self._stream = os.fdopen(os.dup(1), "w", buffering=1, closefd=False)
        os.dup2(2, 1)
        self._lock = threading.Lock()

    def send(self, **message: object) -> None:
        with self._lock:
            self._stream.write(json.dumps(message) + "\n")

    def send_bug(self, error: BaseException | None) -> None:
        """Reports an exception in our own code, so that no GPU is blamed for it."""
        import traceback

        refusal = as_refusal(error if isinstance(error, Exception) else RuntimeError(error))
        self.send(bug={**refusal.fields(), "traceback": "".join(traceback.format_exception(error))})


def _parent_has_gone() -> bool:
    """Whether the parent was killed while Python was starting. Nothing would then end a call that hangs."""
    poller = select.poll()
    poller.register(1, select.POLLERR)
    return bool(poller.poll(0))


def _import_queries() -> ModuleType:
    """Imports the queries and NVML's bindings. Whatever goes wrong in that is a broken installation."""
    try:
        from gpu_runtime.node.nvml import queries
    except Exception as error:
        raise Refusal(
            f"cannot import NVML's Python bindings: {reason(error)}",
            cure="Reinstall gpu-runtime.",
            code="internal.broken-installation",
        ) from error
    return queries


def main() -> None:
    syscalls.die_with_parent()
    if _parent_has_gone():
        return
    # The working directory is the bundle, where a crash at each start would leave a core file.
    syscalls.lower_limit(syscalls.RLIMIT_CORE, 0)
    channel = Channel()
    threading.excepthook = lambda raised: channel.send_bug(raised.exc_value)
    try:
        name, question, *libraries = sys.argv[1:]
        _import_queries().run(name, json.loads(question), libraries, channel.send)
    except Exception as error:
        channel.send_bug(error)
