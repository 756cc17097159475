"""The kinds of host, and which of them this one is. Nothing above `node` asks.

To support a platform, write one file here with a `build_node`, and name that in PLATFORMS.
"""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import read_text, under
from gpu_runtime.node.platforms import nvidia_linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from gpu_runtime.node.load import Scope
    from gpu_runtime.node.model import Node


class Platform(NamedTuple):
    name: str
    is_present: Callable[[Settings], bool]
    build_node: Callable[[Settings, Scope, list[str], bool, bool], Node] | None = None
    """Takes the arguments of `load.load_node`. It is None for a platform that we only know to refuse."""


def _is_tegra(settings: Settings) -> bool:
    family = read_text(under(settings.host_root, "/sys/devices/soc0/family")) or ""
    release = under(settings.driver_root, "/etc/nv_tegra_release")
    return family.lower().startswith("tegra") or os.path.exists(release)


def _is_wsl2(settings: Settings) -> bool:
    library = under(settings.driver_root, "/usr/lib/wsl/lib/libdxcore.so")
    return os.path.exists(under(settings.dev_root, "/dev/dxg")) or os.path.exists(library)


PLATFORMS = (
    Platform("NVIDIA on Linux", nvidia_linux.is_present, nvidia_linux.build_node),
    Platform("Tegra (Jetson)", _is_tegra),
    Platform("WSL2", _is_wsl2),
)


def choose_platform(settings: Settings) -> Platform:
    """Gives the first platform that is present, or else the very first, to load its driver or say why not."""
    return next((platform for platform in PLATFORMS if platform.is_present(settings)), PLATFORMS[0])


def unsupported_platform(settings: Settings) -> Refusal | None:
    """Gives the refusal for this host, if it is of a kind that we recognise and do not support."""
    for platform in PLATFORMS:
        if platform.build_node is None and platform.is_present(settings):
            return refusal_of(platform)
    return None


def refusal_of(platform: Platform) -> Refusal:
    return Refusal(
        f"this host is {platform.name}, which is not supported yet",
        cure="Use NVIDIA's container toolkit here.",
        code="node.unsupported-platform",
    )
