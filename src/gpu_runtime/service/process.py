"""What the long-running services share: their log, and a clean stop."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterable
from typing import Any

import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.linux import files


class _Stderr:
    """A structlog logger that drops what it cannot write, since a full disk must not stop a service.

    It passes `sys.stderr` by, whose buffer would keep the lost lines and fail the process as it exits.
    """

    def write(self, line: str) -> None:
        files.write_record(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = write


def start_logging() -> Any:
    """Sends the log to stderr: as JSON lines like those of the log file, or as plain lines on a terminal."""
    render = structlog.dev.ConsoleRenderer() if os.isatty(2) else structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso"), render],
        logger_factory=lambda *_: _Stderr(),
    )
    return structlog.get_logger()


class Notices:
    """Logs each warning once, for as long as its condition lasts."""

    def __init__(self) -> None:
        self._in_force: list[str] = []

    def say(self, messages: Iterable[str]) -> None:
        """Takes all the warnings that hold now, and logs those that are new. Empty ones are skipped."""
        current = list(dict.fromkeys(filter(None, messages)))
        for message in current:
            if message not in self._in_force:
                structlog.get_logger().warning("warning", message=message)
        self._in_force = current


def check_threads(threads: Iterable[threading.Thread]) -> None:
    """Ends the service if one of the threads that it depends on has ended."""
    for thread in threads:
        if not thread.is_alive():
            raise Refusal(
                f"its {thread.name} thread has ended",
                cure="Restart it, and report this as a bug.",
                code="internal.thread-ended",
            )


def announce_ready() -> None:
    """Tells systemd, once, that the units which are ordered after ours can start."""
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
            channel.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def stop_on_signals(wake: threading.Event) -> threading.Event:
    """Gives an event that SIGTERM and SIGINT set. They also set `wake`, as SIGHUP does."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        if number != signal.SIGHUP:
            stop.set()
        # From a thread, as the interrupted code may hold the event's lock.
        threading.Thread(target=wake.set, daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, handle)
    return stop
