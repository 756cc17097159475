"""Whether the libraries on disk, or a kept copy, are those of the loaded module."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor.finding import (
    Finding,
    ok,
    refused,
    warning,
)
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.linux import files
from gpu_runtime.node import procfs
from gpu_runtime.node.driver.discover import discover_driver
from gpu_runtime.node.inventory import load_driver


def check(host: Host) -> Iterator[Finding]:
    settings = host.uncached
    version = procfs.driver_version(settings.host_root) or ""
    try:
        driver = host.driver = load_driver(settings, version)
    except Refusal as refusal:
        if "was upgraded" in str(refusal):
            yield refused("libraries.mismatch", refusal, "sudo reboot")
        else:
            yield refused("libraries.missing", refusal, "ldconfig -p | grep -e libnvidia-ml -e libcuda")
        return

    kept = any(files.is_within(each.source, settings.keep_driver_dir) for each in driver.libraries)
    if kept and not _is_installed(host, version):
        yield warning(
            "libraries.kept",
            f"driver {version} is no longer installed, so containers get the copy in {settings.keep_driver_dir}",
            "Reboot when it suits you, to load the installed driver.",
            "sudo reboot",
        )
    else:
        cause = f"{len(driver.libraries)} libraries match the module"
        yield ok("libraries.ok", cause + (", and a copy is kept" if kept else ""))
    if settings.keep_driver and not kept:
        yield warning(
            "libraries.not-kept",
            f"keep-driver is on, but {settings.keep_driver_dir} has no usable copy of {version}",
            "Make one before the next upgrade.",
            "sudo gpu-runtime-ctl install",
        )
    if not any(each.bits == 64 and each.name.startswith("libcuda.") for each in driver.libraries):
        yield warning(
            "libraries.no-cuda",
            f"there is no libcuda.so.{version}, so nvidia-smi will work in containers and CUDA will not",
            "Install the driver's package that holds it, such as libcuda1 or libnvidia-compute.",
        )


def _is_installed(host: Host, version: str) -> bool:
    try:
        discover_driver(host.settings, version)
    except Refusal:
        return False
    return True
