"""The table of settings. Each line gives a field, its type, its key in the file, and its default.

To add a setting, add a line here, and describe it in the sample `config/config.yaml`. The types are those
of `keys.py`, and say which values the key takes. A dot in a key stands for a section.

Python does not evaluate annotations, so a warm start gets the fields and the defaults without importing
any library. `keys.py` evaluates them when a file has to be parsed.
"""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Annotated

    from gpu_runtime.config import keys

CAPABILITIES = ("compute", "utility", "video", "graphics", "display", "ngx", "compat32")


class Settings(NamedTuple):
    """The settings in force. `load.py` fills in the empty defaults that depend on the caller or the host."""

    runtimes: Annotated[keys.Programs, "runtimes"] = ("runc", "crun")
    driver_root: Annotated[keys.Path, "driver-root"] = "/"
    dev_root: Annotated[keys.Path, "dev-root"] = ""
    host_root: Annotated[keys.Path, "host-root"] = "/"
    state_dir: Annotated[keys.Path, "state-dir"] = ""
    data_dir: Annotated[keys.Path, "data-dir"] = "/var/lib/gpu-runtime"
    log_file: Annotated[keys.PathOrNone, "log-file"] = ""
    library_dirs: Annotated[keys.Paths, "library-dirs"] = ()
    driver_ldcache: Annotated[keys.Path, "driver-ldcache"] = "/etc/ld.so.cache"
    load_kernel_modules: Annotated[keys.Switch, "load-kernel-modules"] = True
    create_device_nodes: Annotated[keys.Switch, "create-device-nodes"] = True
    create_imex_channels: Annotated[keys.Switch, "create-imex-channels"] = True
    device_groups: Annotated[keys.Switch, "device-groups"] = True
    nvml_timeout: Annotated[keys.Seconds, "nvml-timeout"] = 20
    keep_driver: Annotated[keys.Switch, "keep-driver"] = False
    keep_driver_dir: Annotated[keys.Path, "keep-driver-dir"] = "/var/lib/gpu-runtime/drivers"
    linker_cache: Annotated[keys.LinkerCache, "linker-cache"] = "auto"
    ldconfig: Annotated[keys.Path, "ldconfig"] = ""
    ldconfig_timeout: Annotated[keys.Seconds, "ldconfig-timeout"] = 30
    cuda_compat: Annotated[keys.Switch, "cuda-compat"] = True
    cdi_spec_dirs: Annotated[keys.Paths, "cdi-spec-dirs"] = ("/etc/cdi", "/var/run/cdi")
    cdi_annotation_prefixes: Annotated[keys.Names, "cdi-annotation-prefixes"] = ("cdi.k8s.io/",)
    cdi_allowed_kinds: Annotated[keys.Names, "cdi-allowed-kinds"] = ("nvidia.com/gpu",)

    csv_dir: Annotated[keys.Path, "csv.dir"] = "/etc/nvidia-container-runtime/host-files-for-container.d"
    csv_files: Annotated[keys.Paths, "csv.files"] = ()
    csv_ignore_patterns: Annotated[keys.Names, "csv.ignore-patterns"] = ()
    csv_compat_dir: Annotated[keys.Path, "csv.compat-dir"] = "/usr/local/cuda/compat_orin"

    accept_env_when_unprivileged: Annotated[keys.Switch, "requests.accept-env-when-unprivileged"] = True
    accept_engine_requests: Annotated[keys.Switch, "requests.accept-engine-requests"] = False
    accept_volume_mounts: Annotated[keys.Switch, "requests.accept-volume-mounts"] = False
    swarm_variables: Annotated[keys.Names, "requests.swarm-variables"] = ()
    allowed_capabilities: Annotated[keys.Capabilities, "requests.allowed-capabilities"] = CAPABILITIES
    grant_all_capabilities: Annotated[keys.Switch, "requests.grant-all-capabilities"] = False
    check_requirements: Annotated[keys.SwitchOrWarn, "requests.check-requirements"] = True

    sharing_policy: Annotated[keys.SharingPolicy, "sharing.policy"] = "shared"
    indices_as_counts: Annotated[keys.Switch, "sharing.indices-as-counts"] = False
    hide_names: Annotated[keys.Switch, "sharing.hide-names"] = False

    # One for each of request.features.FEATURES, named as it is, and one for IMEX.
    mig_config: Annotated[keys.FeaturePolicy, "features.mig-config"] = "allow"
    mig_monitor: Annotated[keys.FeaturePolicy, "features.mig-monitor"] = "allow"
    imex: Annotated[keys.FeaturePolicy, "features.imex"] = "allow"
    gds: Annotated[keys.FeaturePolicy, "features.gds"] = "allow"
    mofed: Annotated[keys.FeaturePolicy, "features.mofed"] = "allow"
    nvswitch: Annotated[keys.FeaturePolicy, "features.nvswitch"] = "allow"
    gdrcopy: Annotated[keys.FeaturePolicy, "features.gdrcopy"] = "allow"

    allocation_policy: Annotated[keys.AllocationPolicy, "kubernetes.allocation-policy"] = "warn"
    exempt_namespaces: Annotated[keys.Names, "kubernetes.exempt-namespaces"] = ()
    exempt_workloads: Annotated[keys.Workloads, "kubernetes.exempt-workloads"] = ()
    kubelet_checkpoint: Annotated[keys.Path, "kubernetes.checkpoint"] = (
        "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    )
    kubelet_root_dir: Annotated[keys.Path, "kubernetes.root-dir"] = "/var/lib/kubelet"
