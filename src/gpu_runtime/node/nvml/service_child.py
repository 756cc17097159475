"""What the services' NVML children have in common. Only they import it."""

from __future__ import annotations

import json
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

import pynvml

from gpu_runtime.linux import syscalls
from gpu_runtime.node.nvml.child import start_nvml


def begin() -> tuple[Any, Callable[..., None]]:
    """Starts NVML, or exits. Gives the parent's question, and a function that sends it one JSON line."""
    syscalls.die_with_parent()
    parent = select.poll()
    parent.register(1, select.POLLERR)
    if parent.poll(0):  # it was killed while Python was starting
        sys.exit()
    syscalls.lower_limit(syscalls.RLIMIT_CORE, 0)
    # NVML prints to stdout when it is unhappy.
    stream, lock = os.fdopen(os.dup(1), "w", buffering=1), threading.Lock()
    os.dup2(2, 1)

    def report(**fields: object) -> None:
        with lock:
            stream.write(json.dumps(fields) + "\n")

    try:
        start_nvml(*sys.argv[2:])
    except (OSError, pynvml.NVMLError) as error:
        report(fault=str(error))
        sys.exit()
    report(started=True)
    return json.loads(sys.argv[1]), report
