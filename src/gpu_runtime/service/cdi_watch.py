"""`gpu-runtime-ctl cdi watch`, which keeps the CDI spec and the driver's snapshot true."""

from __future__ import annotations

import os
import threading

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cdi import generate, publish
from gpu_runtime.cdi.registry import spec_files
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import children, files, uevents
from gpu_runtime.node.driver.snapshot import keep_driver
from gpu_runtime.node.model import Node
from gpu_runtime.service import process, watcher

_READY_SECONDS = 15


class SpecWatcher(watcher.Watcher):
    """Writes the spec `output` again whenever the node, or a spec beside it, has changed."""

    longest_retry_seconds = 60

    def __init__(self, output: str, hook_path: str, version: str) -> None:
        super().__init__()
        self._output, self._hook_path, self._version = output, hook_path, version
        self._log = process.start_logging()
        self._config_path = ""
        self._specs_as_left: object = ()

    def run(self, interval: float) -> None:
        """Checks every `interval` seconds, and on each event of the kernel, until a signal stops it."""
        stop = process.stop_on_signals(self.wake)
        uevents.wake_on_gpu_events(self.wake)
        self._log.info("watching", spec=self._output)
        # The engines wait for us at boot, and must not wait for an NVML that hangs.
        ready_anyway = threading.Timer(_READY_SECONDS, process.announce_ready)
        ready_anyway.daemon = True
        ready_anyway.start()
        while not stop.is_set():
            self.wake.clear()
            if self.check():
                self._specs_as_left = self._spec_stamps()
            process.announce_ready()
            self.wake.wait(interval)

    def _settings(self) -> Settings:
        self._config_path = find_config()
        return load_settings(self._config_path)

    def _has_own_reason(self) -> bool:
        return self._spec_stamps() != self._specs_as_left

    def _is_retry_due(self) -> bool:
        # While one query is stuck in the driver, another would only join it.
        return not children.any_stuck() and super()._is_retry_due()

    def _spec_stamps(self) -> object:
        return [(path, files.stamp(path)) for path in spec_files(os.path.dirname(self._output))]

    def _update(self, settings: Settings, warnings: list[str]) -> float:
        has_snapshot = self._take_snapshot(settings, warnings)
        with self._turn_to_load_modules(settings) as may_load:
            node = publish.load_whole_node(settings, warnings, load_modules=may_load)
        self._write_spec(node, settings, warnings)
        all_is_well = has_snapshot and not any(gpu.fault for gpu in node.gpus)
        return watcher.NEVER if all_is_well else self._back_off()

    def _take_snapshot(self, settings: Settings, warnings: list[str]) -> bool:
        """Keeps the driver if the settings ask for that, and says whether nothing went wrong."""
        try:
            if directory := keep_driver(settings):
                self._log.info("driver kept", directory=directory)
        except Refusal as refusal:
            warnings.append(str(as_refusal(refusal)))
            return False
        return True

    def _write_spec(self, node: Node, settings: Settings, warnings: list[str]) -> None:
        program = publish.hook_program(self._hook_path)
        hook = publish.hook_command(program, settings, settings, publish.config_to_name(self._config_path))
        spec = generate.make_spec(node, settings, generate.general_devices(node), hook, version=self._version)
        if conflicts := publish.conflicting_specs(self._output, spec):
            warnings.append(
                f"{conflicts[0]} defines the same devices, and engines would accept neither spec, so ours is "
                "withheld. Remove that file, and stop what writes it (nvidia-cdi-refresh)."
            )
            self._remove_spec()
        elif publish.write_spec(self._output, spec):
            self._log.info("spec written", spec=self._output, driver=node.driver.version, gpus=len(node.gpus))

    def _failed(self, refusal: Refusal, settings: Settings | None) -> None:
        """Removes a spec of another driver, which would only break containers. NVML's failure leaves it."""
        if settings is None:
            return
        driver = watcher.usable_driver(settings)
        text = files.read_text(self._output) or ""
        if driver is None or any(
            library.name.startswith("libcuda.") and library.source not in text for library in driver.libraries
        ):
            self._remove_spec()

    def _remove_spec(self) -> None:
        if os.path.lexists(self._output):
            files.discard(self._output)
            self._log.info("spec removed", spec=self._output)
