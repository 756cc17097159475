"""The settings in force. `keys` names them for users, and `config/config.yaml` explains them."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple

CAPABILITIES = ("compute", "utility", "video", "graphics", "display", "ngx", "compat32")


class Settings(NamedTuple):
    runtimes: tuple[str, ...] = ("runc", "crun")
    driver_root: str = "/"
    dev_root: str = ""
    host_root: str = "/"
    state_dir: str = ""
    log_file: str = ""
    library_dirs: tuple[str, ...] = ()
    load_kernel_modules: bool = True
    create_device_nodes: bool = True
    create_imex_channels: bool = True
    device_groups: bool = True
    nvml_timeout: float = 20
    keep_driver: bool = False
    keep_driver_dir: str = "/var/lib/gpu-runtime/drivers"
    linker_cache: str = "ldconfig"
    ldconfig: str = ""
    ldconfig_timeout: float = 30
    cuda_compat: bool = True
    cdi_spec_dirs: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")
    cdi_annotation_prefixes: tuple[str, ...] = ("cdi.k8s.io/",)
    cdi_allowed_kinds: tuple[str, ...] = ("nvidia.com/gpu",)

    accept_env_when_unprivileged: bool = True
    accept_volume_mounts: bool = False
    swarm_variables: tuple[str, ...] = ()
    allowed_capabilities: tuple[str, ...] = CAPABILITIES
    grant_all_capabilities: bool = False
    check_requirements: bool = True

    mig_config: str = "allow"
    mig_monitor: str = "allow"
    imex: str = "allow"
    gds: str = "allow"
    mofed: str = "allow"
    nvswitch: str = "allow"
    gdrcopy: str = "allow"

    allocation_policy: str = "warn"
    exempt_namespaces: tuple[str, ...] = ()
    kubelet_checkpoint: str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    kubelet_root_dir: str = "/var/lib/kubelet"
