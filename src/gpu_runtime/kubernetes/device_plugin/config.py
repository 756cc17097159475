"""The plugin's settings in force. `options` names them for users."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.service.roots import Roots
from gpu_runtime.service.watcher import Needs


class Share(NamedTuple):
    """One entry of sharing.timeSlicing.resources."""

    resource: str
    offered_as: str
    replicas: int
    devices: tuple[str, ...] | int | None
    """Their names, how many, or None for all."""


class Config(NamedTuple):
    config_file: str = ""
    plugin_dir: str = "/var/lib/kubelet/device-plugins"
    kubelet_socket: str | None = None
    """None for the one in `plugin_dir`. Empty: do not register."""
    listen: tuple[str, int] | None = None
    health_quiet_period: float = 60
    health_poll_interval: float = 1

    driver_root: str = ""
    dev_root: str = ""
    container_driver_root: str = ""

    mig_strategy: str = "none"
    selection: Selection = Selection()
    shares: tuple[Share, ...] = ()
    one_replica_each: bool = False
    replica_policy: str = "distributed"

    list_strategies: tuple[str, ...] = ("envvar",)
    id_strategy: str = "uuid"
    pass_device_specs: bool = False
    cdi_annotation_prefix: str = "cdi.k8s.io/"
    hook_path: str = ""
    gdrcopy: bool = False
    gds: bool = False
    mofed: bool = False
    imex_channels: tuple[int, ...] = ()
    imex_required: bool = False

    @property
    def uses_cdi(self) -> bool:
        return any(each.startswith("cdi-") for each in self.list_strategies)

    @property
    def passes_nodes(self) -> bool:
        return self.pass_device_specs and not all(each.startswith("cdi-") for each in self.list_strategies)

    @property
    def features(self) -> list[str]:
        return [name for name in ("gdrcopy", "gds", "mofed") if getattr(self, name)]

    @property
    def needs(self) -> Needs:
        return Needs(
            Roots(self.driver_root, self.dev_root, self.container_driver_root),
            self.uses_cdi or self.passes_nodes,
            frozenset(self.features),
            self.imex_channels,
        )
