"""The process around a Kubernetes node service: its flags, its log, its signals and its status port."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import threading
from typing import TYPE_CHECKING, Any, Protocol

import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.kubernetes.device_plugin import values
from gpu_runtime.kubernetes.device_plugin.options import LISTS, Option
from gpu_runtime.service import process as service

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


class NodeService(Protocol):
    wake: threading.Event

    def run(self, stop: threading.Event) -> None: ...
    def reload(self) -> None: ...
    def why_unready(self) -> str: ...
    def why_stuck(self) -> str: ...


def add_options(parser: argparse.ArgumentParser, options: tuple[Option, ...]) -> None:
    for option in options:
        flags = option.flags.split()
        shape: dict[str, Any] = {"metavar": "VALUE"}
        if option.parse is values.boolean:
            shape = {"nargs": "?", "const": "true", "metavar": "BOOL"}
        variables = "".join(f" [${name}]" for name in option.variables.split())
        parser.add_argument(*flags, dest=flags[0], action="append", help=option.help + variables, **shape)


def given_flags(arguments: argparse.Namespace, options: tuple[Option, ...]) -> dict[str, str]:
    return {
        flag: ",".join(given) if option.parse in LISTS else given[-1]
        for option in options
        if (given := getattr(arguments, flag := option.flags.split()[0]))
    }


def set_up(*modules: str) -> None:
    """Comes before the service is imported. `modules` are what it needs beyond gRPC and Prometheus."""
    for module in ("grpc", "google", "prometheus_client", *modules):
        if not importlib.util.find_spec(module):
            raise Refusal(f"the Python module {module} is missing. Install gpu-runtime[kubernetes].")
    # gRPC reads these as it is imported. Its own lines would break up the log, and no child of ours uses it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    log = service.start_logging()

    def log_failure(failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, Exception):
            log.error("error", message=str(as_refusal(failure.exc_value)))

    threading.excepthook = log_failure


def run(it: NodeService, listen: tuple[str, int] | None, metrics: Collector) -> None:
    stop = service.stop_on_signals(it.wake)
    signal.signal(signal.SIGQUIT, signal.getsignal(signal.SIGTERM))
    signal.signal(signal.SIGHUP, lambda *_: it.reload())
    if listen:
        from gpu_runtime.service.status import serve_status

        port = serve_status(listen, metrics, ready=it.why_unready, alive=it.why_stuck)
        structlog.get_logger().info("listening", host=listen[0], port=port)
    it.run(stop)
