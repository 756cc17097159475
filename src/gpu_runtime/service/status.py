"""Serves /metrics, /readyz and /healthz for a long-running service."""

from __future__ import annotations

import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from gpu_runtime.base.errors import Refusal, reason

Check = Callable[[], str]
"""A probe: it says what is wrong, or gives an empty string."""


def serve_status(address: tuple[str, int], metrics: Collector, *, ready: Check, alive: Check) -> int:
    """Serves the three paths from threads that last as long as the process, and gives the port."""
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    checks = {"/readyz": ready, "/healthz": alive}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path in checks:
                problem = checks[path]()
                self._answer(503 if problem else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._answer(404, b"Ask for /metrics, /readyz or /healthz.\n")

        def _answer(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would fill the log."""

    # Not HTTPServer, which waits for DNS to name the host.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            if not isinstance(sys.exc_info()[1], OSError):  # a client that hung up
                super().handle_error(request, client_address)

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise Refusal(
            f"cannot listen on {address[0]}:{address[1]}: {reason(error)}",
            cure="Give --listen another address.",
            code="command.cannot-listen",
        ) from error
    threading.Thread(target=server.serve_forever, args=(3600,), name="status", daemon=True).start()
    return server.server_address[1]
