"""The driver's settings in force."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.kubernetes.device_plugin.config import Config as PluginConfig
from gpu_runtime.service.roots import Roots
from gpu_runtime.service.watcher import Needs

_PLUGIN = PluginConfig()


class Config(NamedTuple):
    node_name: str = ""
    kubeconfig: str = ""
    """Empty for the pod's service account."""
    kubelet_root_dir: str = ""
    """Empty for gpu-runtime's kubernetes.root-dir."""
    plugin_dir: str = _PLUGIN.plugin_dir
    listen: tuple[str, int] | None = None
    health_quiet_period: float = _PLUGIN.health_quiet_period
    health_poll_interval: float = _PLUGIN.health_poll_interval
    reconcile_interval: float = 30

    driver_root: str = ""
    dev_root: str = ""
    container_driver_root: str = ""
    hook_path: str = ""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    @property
    def selection(self) -> Selection:
        return Selection(self.include, self.exclude)

    @property
    def needs(self) -> Needs:
        roots = Roots(self.driver_root, self.dev_root, self.container_driver_root)
        return Needs(roots, device_nodes=True, links=False)
