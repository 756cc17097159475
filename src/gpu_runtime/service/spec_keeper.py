"""The node service's job of keeping the CDI spec true."""

from __future__ import annotations

import math
import os
import time

import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cdi import generate, publish
from gpu_runtime.cdi.registry import spec_files
from gpu_runtime.linux import files
from gpu_runtime.node.model import Driver, Node
from gpu_runtime.service.host_watcher import HostState
from gpu_runtime.service.job import Round

_RETRY_SECONDS = 10


class SpecKeeper:
    """Writes the spec again whenever the node, its health, or a spec beside it has changed.

    Without an `output`, the spec goes into the last of cdi-spec-dirs.
    """

    def __init__(self, output: str, hook_path: str, version: str) -> None:
        self._output, self._hook_path, self._version = output, hook_path, version
        self._path = ""
        self._done_for: object = None
        self._warning, self._retry_at = "", math.inf

    def reconcile(self, now: Round, warnings: list[str]) -> None:
        state = now.state
        if not state.is_settled:
            return
        path = self._output or publish.service_output(state.settings)
        if path != self._path:
            self._remove_spec()
            self._path = path
        inputs = (state.settings, state.driver, now.node)
        if path and ((inputs, self._stamps()) != self._done_for or time.monotonic() >= self._retry_at):
            self._warning, self._retry_at = "", math.inf
            try:
                if now.node:
                    self._write_spec(now.node, state)
                else:
                    self._remove_unless_of(state.driver)
            except (Refusal, OSError) as error:
                self._warning, self._retry_at = str(as_refusal(error)), time.monotonic() + _RETRY_SECONDS
            self._done_for = inputs, self._stamps()
        warnings.append(self._warning)

    def close(self) -> None:
        """The spec stays, since containers can start from it without the service."""

    def _stamps(self) -> object:
        return [(path, files.stamp(path)) for path in spec_files(os.path.dirname(self._path))]

    def _write_spec(self, node: Node, state: HostState) -> None:
        settings, program = state.settings, publish.hook_program(self._hook_path)
        hook = publish.hook_command(program, settings, settings, publish.config_to_name(state.config_path))
        spec = generate.make_spec(node, settings, generate.general_devices(node), hook, version=self._version)
        files.discard_abandoned(os.path.dirname(self._path))
        if conflicts := publish.conflicting_specs(self._path, spec):
            self._warning = (
                f"{conflicts[0]} defines the same devices, and engines would accept neither spec, so ours is "
                "withheld. Remove that file, and stop what writes it (nvidia-cdi-refresh)."
            )
            self._remove_spec()
        elif publish.write_spec(self._path, spec, "Run the service as root."):
            log = structlog.get_logger()
            log.info("spec written", spec=self._path, driver=node.driver.version, gpus=len(node.gpus))

    def _remove_unless_of(self, driver: Driver | None) -> None:
        """Removes a spec of another driver, which would only break containers. NVML's failure leaves it."""
        text = files.read_text(self._path) or ""
        if driver is None or any(
            library.name.startswith("libcuda.") and library.source not in text for library in driver.libraries
        ):
            self._remove_spec()

    def _remove_spec(self) -> None:
        if os.path.lexists(self._path):
            files.discard(self._path)
            structlog.get_logger().info("spec removed", spec=self._path)
