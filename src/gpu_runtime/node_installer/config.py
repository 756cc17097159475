"""The node installer's settings, which come from flags and variables."""

from __future__ import annotations

from dataclasses import dataclass

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.validation import one_of
from gpu_runtime.kubernetes.common.options import COMMON_OPTIONS, Option, boolean, items, path, text

NAME = "gpu-node-installer"
"""Of the command, and of its DaemonSet."""


@dataclass(frozen=True)
class Config:
    """The settings in force. `OPTIONS` says what each means."""

    node_name: str = ""
    namespace: str = ""
    kubeconfig: str = ""
    listen: tuple[str, int] | None = None
    config_file: str = ""
    name: str = "nvidia"
    set_as_default: bool = False
    enable_cdi: bool = False
    replace_nvidia: bool = False
    bin_dir: str = "/usr/local/bin"
    install_dir: str = "/opt/gpu-runtime-node"
    engine_config: str = ""
    engine_socket: str = ""
    restart: str = "auto"
    host_root: str = "/"
    daemon_sets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.node_name and self.namespace):
            raise Refusal(
                "its node's name or its namespace is not known",
                cure="Run it from the chart, or set NODE_NAME and POD_NAMESPACE.",
                code="command.no-node-name",
            )
        if not (self.bin_dir and self.install_dir):
            raise Refusal(
                "--bin-dir or --install-dir is empty", cure="Name a directory.", code="command.bad-option"
            )


# fmt: off
OPTIONS = (
    *(option for option in COMMON_OPTIONS if option.field in ("node_name", "kubeconfig", "listen")),
    Option("namespace", "--namespace", "POD_NAMESPACE", "", text, "The namespace of the chart's release."),
    Option("config_file", "--config-file", "", "", path, "What the host's /etc/gpu-runtime/config.yaml is to hold."),
    Option("name", "--name", "", "", text, "What the engine calls the runtime. Default: nvidia."),
    Option("set_as_default", "--set-as-default", "", "", boolean, "Use it for pods that name no runtime."),
    Option("enable_cdi", "--enable-cdi", "", "", boolean, "Turn on the engine's CDI support."),
    Option("replace_nvidia", "--replace-nvidia", "", "", boolean,
           "Replace a runtime of that name, and provide NVIDIA's commands."),
    Option("bin_dir", "--bin-dir", "", "", path, "The launchers' directory on the host. Default: /usr/local/bin."),
    Option("install_dir", "--install-dir", "", "", path,
           "Where the host gets the program and its Python. Default: /opt/gpu-runtime-node."),
    Option("engine_config", "--engine-config", "", "", path, "Default: the file that the running engine reads."),
    Option("engine_socket", "--engine-socket", "", "", path, "Default: the socket that the running engine serves."),
    Option("restart", "--restart", "", "", one_of("auto", "systemd", "signal"),
           "How the engine is restarted: by systemd, or by its supervisor after a signal. Default: auto."),
    Option("host_root", "--host-root", "", "", path, "For detect: the prefix of the /sys that lists the GPUs."),
    Option("daemon_sets", "--daemon-sets", "", "", lambda value: tuple(items(value)),
           "For remove: the DaemonSets that go before the installer's.", repeats=True),
)
# fmt: on
