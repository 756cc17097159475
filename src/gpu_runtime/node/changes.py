"""Noticing that the node has changed, without waking a GPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import files, uevents
from gpu_runtime.linux.files import list_names, under
from gpu_runtime.node import procfs
from gpu_runtime.node.inventory import load_driver


def fingerprint(settings: Settings) -> object:
    """Differs after the driver is loaded, unloaded or upgraded, a GPU comes or goes, or MIG changes."""
    version = procfs.driver_version(settings.host_root)
    if version is None:
        return None
    try:
        driver: object = load_driver(settings, version)
    except Refusal as refusal:
        driver = str(refusal)
    proc = under(settings.host_root, procfs.PROC_DIR)
    buses = list_names(f"{proc}/gpus")
    drm = [list_names(procfs.pci_path(settings.host_root, bus) + "/drm") for bus in buses]
    # The stamp tells an instance from an earlier one with the same id.
    instances = [
        (path, files.stamp(path), list_names(path))
        for gpu in list_names(f"{proc}/capabilities")
        for name in list_names(f"{proc}/capabilities/{gpu}/mig")
        if (path := f"{proc}/capabilities/{gpu}/mig/{name}")
    ]
    majors = {name: major for name, major in procfs.majors(settings.host_root).items() if "nvidia" in name}
    return driver, buses, drm, instances, majors


def wake_on_uevents(wake: threading.Event) -> None:
    """Only modules, PCI devices and DRM nodes send them. MIG and package upgrades have to be polled for."""

    def on_event(event: Mapping[str, str]) -> None:
        if "nvidia" in event.get("DEVPATH", "") or event.get("SUBSYSTEM") in ("pci", "drm"):
            wake.set()

    def on_failure(error: Exception) -> None:
        structlog.get_logger().warning(
            "no kernel events, so changes are found by polling alone", reason=str(error)
        )

    uevents.listen(on_event, on_failure)
