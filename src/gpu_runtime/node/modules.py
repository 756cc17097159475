"""Loads the driver's kernel modules, and explains a host that has none loaded. A warm start needs neither."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import identity
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.files import under
from gpu_runtime.node import procfs

_MODPROBE = ("/sbin/modprobe", "/usr/sbin/modprobe", "/run/current-system/sw/bin/modprobe")
_MODPROBE_SECONDS = 60


def load_module(settings: Settings, module: str) -> str:
    """Runs modprobe, and gives the reason if the module was not loaded, or else nothing."""
    if not settings.load_kernel_modules:
        return "load-kernel-modules is false"
    if not identity.is_real_root():
        return "only root can load it"
    # A rootless start can come here each time, and should not pay for this.
    import subprocess

    # A driver container has its own modules, and its own modprobe to load them.
    for prefix in dict.fromkeys([settings.driver_root, settings.host_root]):
        try:
            with Root(prefix) as root:
                program = next(filter(root.status, _MODPROBE), None)
            if program is None:
                continue
            done = subprocess.run(
                [program, module],
                cwd=prefix,
                preexec_fn=lambda: os.chroot("."),
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MODPROBE_SECONDS,
            )
        except (OSError, subprocess.SubprocessError) as error:
            return f"modprobe failed: {reason(error)}"
        words = " ".join(done.stderr.decode("utf-8", "replace").split())
        return (words or f"modprobe exited with {done.returncode}") if done.returncode else ""
    return "there is no modprobe"


def no_driver(settings: Settings, not_loaded_because: str) -> Refusal:
    """Explains a host where the module `nvidia` is not loaded, by what is on its PCI bus."""
    version_file = under(settings.host_root, f"{procfs.PROC_DIR}/version")
    missing = f"the NVIDIA driver is not loaded (there is no {version_file})"
    holders = procfs.pci_drivers(settings.host_root)
    if not holders:
        return Refusal(
            f"{missing}, and this host has no NVIDIA GPU on its PCI bus",
            cure="Use a host that has one. To start a container without a GPU, set NVIDIA_VISIBLE_DEVICES=void.",
            code="node.no-hardware",
        )
    if others := sorted(set(holders.values()) - {"", "nvidia"}):
        return Refusal(
            f"{missing}: the GPUs are held by {' and '.join(others)}",
            cure="Release them, then run `modprobe nvidia`.",
            code="node.held-by-another-driver",
        )
    return Refusal(
        f"{missing}: {not_loaded_because}" if not_loaded_because else missing,
        cure="Install the driver, or load it with `sudo modprobe nvidia`.",
        code="node.no-driver",
    )
