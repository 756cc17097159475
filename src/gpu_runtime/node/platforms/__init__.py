"""The kinds of host, and which of them this one is. Nothing above `node` asks.

To support a platform, write one file here with a `model.Platform` called PLATFORM, and give it a line in
`choose_platform`. Only the usual one is imported here, so that its starts pay nothing for the others.
"""

from __future__ import annotations

import os

from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import read_text, under
from gpu_runtime.node import procfs
from gpu_runtime.node.model import Platform
from gpu_runtime.node.platforms import nvidia_linux
from gpu_runtime.request.model import AMD, NVIDIA, Vendor

USUAL = nvidia_linux.PLATFORM


def choose_platform(settings: Settings, vendor: Vendor = NVIDIA) -> Platform:
    """Gives this host's platform. With no sign of another it is the usual one, to load its driver or say why not."""
    if vendor == AMD:
        from gpu_runtime.node.platforms import amd

        return amd.PLATFORM
    # Tegra comes first, since it has a module called nvidia too.
    if _has_tegra_files(settings):
        from gpu_runtime.node.platforms import tegra

        if tegra.is_present(settings):
            return tegra.PLATFORM
    if _has_wsl2_files(settings) and not procfs.driver_version(settings.host_root):
        from gpu_runtime.node.platforms import wsl2

        return wsl2.PLATFORM
    return USUAL


def _has_tegra_files(settings: Settings) -> bool:
    family = read_text(under(settings.host_root, "/sys/devices/soc0/family")) or ""
    release = under(settings.driver_root, "/etc/nv_tegra_release")
    return family.lower().startswith("tegra") or os.path.lexists(release)


def _has_wsl2_files(settings: Settings) -> bool:
    library = under(settings.driver_root, "/usr/lib/wsl/lib/libdxcore.so")
    return os.path.exists(under(settings.dev_root, "/dev/dxg")) or os.path.exists(library)
