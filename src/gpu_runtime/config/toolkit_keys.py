"""The keys of NVIDIA's config.toml, with its defaults, which also give their types."""

CAPABILITY_LIST = "compat32,compute,display,graphics,ngx,utility,video"

# Those that NVIDIA's stock file spells out.
STOCK: dict[str, object] = {
    "disable-require": False,
    "supported-driver-capabilities": CAPABILITY_LIST,
    "nvidia-container-cli.environment": [],
    "nvidia-container-cli.ldconfig": "@/sbin/ldconfig",
    "nvidia-container-cli.load-kmods": True,
    "nvidia-container-runtime.log-level": "info",
    "nvidia-container-runtime.mode": "auto",
    "nvidia-container-runtime.runtimes": ["runc", "crun"],
    "nvidia-container-runtime.modes.cdi.annotation-prefixes": ["cdi.k8s.io/"],
    "nvidia-container-runtime.modes.cdi.default-kind": "nvidia.com/gpu",
    "nvidia-container-runtime.modes.cdi.spec-dirs": ["/etc/cdi", "/var/run/cdi"],
    "nvidia-container-runtime.modes.csv.mount-spec-path": "/etc/nvidia-container-runtime/host-files-for-container.d",
    "nvidia-container-runtime.modes.legacy.cuda-compat-mode": "ldconfig",
    "nvidia-container-runtime-hook.path": "nvidia-container-runtime-hook",
    "nvidia-container-runtime-hook.skip-mode-detection": False,
    "nvidia-ctk.path": "nvidia-ctk",
}
_FEATURES = (
    "allow-ldconfig-from-container",
    "allow-cuda-compat-libs-from-container",
    "disable-cuda-compat-lib-hook",
    "allow-unknown-oci-spec-fields",
    "disable-imex-channel-creation",
    "ignore-imex-channel-requests",
    "no-additional-gids-for-device-nodes",
)
DEFAULTS: dict[str, object] = {
    **STOCK,
    "accept-nvidia-visible-devices-envvar-when-unprivileged": True,
    "accept-nvidia-visible-devices-as-volume-mounts": False,
    "swarm-resource": "",
    **{f"nvidia-container-cli.{name}": "" for name in ("root", "path", "debug", "ldcache", "user")},
    **{f"nvidia-container-cli.{name}": False for name in ("no-pivot", "no-cgroups")},
    "nvidia-container-runtime.debug": "/dev/null",
    "nvidia-container-runtime.modes.csv.compat-container-root": "",
    "nvidia-container-runtime.modes.jit-cdi.nvcdi-feature-flags": [],
    "nvidia-container-runtime.modes.jit-cdi.nvcdi-disable-hooks": [],
    **{f"features.{name}": False for name in _FEATURES},
}
