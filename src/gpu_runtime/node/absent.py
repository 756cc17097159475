"""Why there is no driver to use."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import link_target, read_text, under
from gpu_runtime.node import procfs


def unsupported_platform(settings: Settings) -> Refusal | None:
    family = read_text(under(settings.host_root, "/sys/devices/soc0/family")) or ""
    if family.lower().startswith("tegra") or os.path.exists(
        under(settings.driver_root, "/etc/nv_tegra_release")
    ):
        platform = "Tegra (Jetson)"
    elif os.path.exists(under(settings.dev_root, "/dev/dxg")) or os.path.exists(
        under(settings.driver_root, "/usr/lib/wsl/lib/libdxcore.so")
    ):
        platform = "WSL2"
    else:
        return None
    return Refusal(
        f"this host is {platform}, which is not supported yet. Use NVIDIA's container toolkit here."
    )


def pci_drivers(host_root: str) -> dict[str, str]:
    """The kernel driver that holds each NVIDIA GPU, if any, by bus id."""
    return {
        bus: os.path.basename(link_target(procfs.pci_path(host_root, bus) + "/driver") or "")
        for bus in procfs.pci_gpus(host_root)
    }


def no_driver(settings: Settings, not_loaded_because: str) -> Refusal:
    missing = (
        f"the NVIDIA driver is not loaded (there is no {under(settings.host_root, procfs.PROC_DIR)}/version)"
    )
    holders = pci_drivers(settings.host_root)
    if not holders:
        return Refusal(
            f"{missing}, and this host has no NVIDIA GPU on its PCI bus. "
            "Use a GPU host, or set NVIDIA_VISIBLE_DEVICES=void to start without a GPU."
        )
    if others := sorted(set(holders.values()) - {"", "nvidia"}):
        return Refusal(
            f"{missing}: the GPUs are held by {' and '.join(others)}. Release them, then run `modprobe nvidia`."
        )
    because = f": {not_loaded_because}" if not_loaded_because else ""
    return Refusal(f"{missing}{because}. Install the driver, or load it with `sudo modprobe nvidia`.")
