"""Keeps the CDI spec true."""

from __future__ import annotations

import os
import threading
import time

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.cdi import generate, publish
from gpu_runtime.cdi.registry import spec_files
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import children, files
from gpu_runtime.node import changes, procfs
from gpu_runtime.node.driver.kept import keep_driver
from gpu_runtime.node.inventory import load_driver
from gpu_runtime.service import process as service

_LONGEST_RETRY_SECONDS = 60
_READY_SECONDS = 15


class Watcher:
    def __init__(self, output: str, hook_path: str, version: str) -> None:
        self.output, self.hook_path, self.version = output, hook_path, version
        self.log = service.start_logging()
        self._seen: object = ()
        self._retry_at: float | None = None
        self._retry_after = 1.0
        self._loaded_modules_for: str | None = None
        self._said: set[str] = set()

    def run(self, interval: float) -> None:
        wake = threading.Event()
        stop = service.stop_on_signals(wake)
        changes.wake_on_uevents(wake)
        self.log.info("watching", spec=self.output)
        # The engines wait for us at boot, and must not wait for an NVML that hangs.
        patience = threading.Timer(_READY_SECONDS, service.announce_ready)
        patience.daemon = True
        patience.start()
        while not stop.is_set():
            wake.clear()
            self.check()
            service.announce_ready()
            wake.wait(interval)

    def check(self) -> None:
        config = find_config()
        try:
            settings = load_settings(config)
        except Refusal as refusal:
            self._say([str(refusal)])
            self._seen = ()
            return
        state = settings, changes.fingerprint(settings)
        changed = (state, self._spec_stamps()) != self._seen
        due = self._retry_at is not None and time.monotonic() >= self._retry_at
        # While one query is stuck in the driver, another would only join it.
        if not changed and (children.any_stuck() or not due):
            return
        problems: list[str] = []
        try:
            settled = self._refresh(config, settings, problems)
        except (Refusal, OSError) as error:
            problems.append(reason(error))
            settled = False
            self._withdraw_if_false(settings)
        self._say(problems)
        self._seen = state, self._spec_stamps()
        self._retry_after = 1 if changed else min(2 * self._retry_after, _LONGEST_RETRY_SECONDS)
        self._retry_at = None if settled else time.monotonic() + self._retry_after

    def _spec_stamps(self) -> object:
        return [(path, files.stamp(path)) for path in spec_files(os.path.dirname(self.output))]

    def _refresh(self, config: str, settings: Settings, problems: list[str]) -> bool:
        """Whether there is no reason to look again until something changes."""
        kept = True
        try:
            if directory := keep_driver(settings):
                self.log.info("driver kept", directory=directory)
        except Refusal as refusal:
            problems.append(str(refusal))
            kept = False
        # Only once for each load of the driver: loading a module later would fight an operator's rmmod.
        version = procfs.driver_version(settings.host_root)
        load_modules = version is not None and version != self._loaded_modules_for
        self._loaded_modules_for = None if load_modules else version
        node = publish.load_whole_node(settings, problems, load_modules=load_modules)
        self._loaded_modules_for = version
        program = publish.hook_program(self.hook_path)
        hook = publish.hook_command(program, settings, settings, publish.config_to_name(config))
        spec = generate.make_spec(node, settings, generate.general_devices(node), hook, version=self.version)
        if rivals := publish.conflicting_specs(self.output, spec):
            problems.append(
                f"{rivals[0]} defines the same devices, and engines would accept neither spec, so ours is "
                "withheld. Remove that file, and stop what writes it (nvidia-cdi-refresh)."
            )
            self._withdraw()
        elif publish.write_spec(self.output, spec):
            self.log.info("spec written", spec=self.output, driver=node.driver.version, gpus=len(node.gpus))
        return kept and not any(gpu.fault for gpu in node.gpus)

    def _withdraw_if_false(self, settings: Settings) -> None:
        """A passing failure of NVML leaves the spec, but one for another driver would only break containers."""
        version = procfs.driver_version(settings.host_root)
        try:
            sources = [each.source for each in load_driver(settings, version).libraries] if version else []
        except Refusal:
            sources = []
        text = files.read_text(self.output) or ""
        if not sources or not all(source in text for source in sources if "/libcuda." in source):
            self._withdraw()

    def _withdraw(self) -> None:
        if os.path.lexists(self.output):
            files.discard(self.output)
            self.log.info("spec removed", spec=self.output)

    def _say(self, problems: list[str]) -> None:
        """Each once, for as long as it lasts."""
        for problem in problems:
            if problem not in self._said:
                self.log.warning("warning", message=problem)
        self._said = set(problems)
