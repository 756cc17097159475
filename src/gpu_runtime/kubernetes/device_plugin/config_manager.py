"""NVIDIA's `config-manager`: links one path to the key of a ConfigMap that the Node's label names.

NVIDIA's chart runs it before and beside the plugin. Our own has no need of it: see --config-dir.
The options are those of cmd/config-manager in NVIDIA/k8s-device-plugin v0.20.0.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.validation import one_of
from gpu_runtime.kubernetes.common.options import COMMON_OPTIONS, Option, boolean, items, path, text
from gpu_runtime.kubernetes.device_plugin.config import config_key
from gpu_runtime.kubernetes.device_plugin.config_source import (
    CONFIG_LABEL,
    DEFAULT_KEY,
    FALLBACKS,
    choose_file,
)
from gpu_runtime.linux import files
from gpu_runtime.service import process

_POLL_SECONDS = 1


@dataclass(frozen=True)
class Config:
    """The settings in force. `OPTIONS` says what each means."""

    node_name: str = ""
    kubeconfig: str = ""
    oneshot: bool = False
    node_label: str = CONFIG_LABEL
    directory: str = ""
    link: str = ""
    default_config: str = ""
    fallbacks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.node_name and self.directory and self.link):
            raise Refusal(
                "it needs --node-name, --config-file-srcdir and --config-file-dst",
                cure="Give all three, or their variables.",
                code="command.bad-option",
            )


def _fallbacks(value: object) -> tuple[str, ...]:
    return tuple(map(one_of(*FALLBACKS), items(value)))


_NO_SIGNAL = "Accepted, and has no effect: our programs notice the change by themselves."

# fmt: off
OPTIONS = (
    *(option for option in COMMON_OPTIONS if option.field in ("node_name", "kubeconfig")),
    Option("oneshot", "--oneshot", "ONESHOT", "", boolean, "Make the link, and exit."),
    Option("node_label", "--node-label", "NODE_LABEL", "", text, f"Default: {CONFIG_LABEL}."),
    Option("directory", "--config-file-srcdir", "CONFIG_FILE_SRCDIR", "", path, "Where the ConfigMap is mounted."),
    Option("link", "--config-file-dst", "CONFIG_FILE_DST", "", path, "The link to make."),
    Option("default_config", "--default-config", "DEFAULT_CONFIG", "", config_key, "The key for a node with no label."),
    Option("fallbacks", "--fallback-strategies", "FALLBACK_STRATEGIES", "", _fallbacks,
           "With neither, what to try in turn: named (the key default), single (the only key) or empty.", repeats=True),
    Option("", "--send-signal", "SEND_SIGNAL", "", boolean, _NO_SIGNAL),
    Option("", "--signal", "SIGNAL", "", text, _NO_SIGNAL),
    Option("", "--process-to-signal", "PROCESS_TO_SIGNAL", "", text, _NO_SIGNAL),
)
# fmt: on


def update_link(config: Config, node_labels: Mapping[str, str]) -> str:
    """Points the link at the node's key, and gives a warning if there is no such key.

    The link then dangles, so that the plugin starts, keeps its earlier settings, and says why.
    """
    key, warning = node_labels.get(config.node_label) or config.default_config, ""
    try:
        target = choose_file(config.directory, key, config.fallbacks) or os.devnull
    except Refusal as refusal:
        target, warning = os.path.join(config.directory, key or DEFAULT_KEY), str(refusal)
    if files.link_target(config.link) != target:
        try:
            files.replace_link(config.link, target)
        except OSError as error:
            raise Refusal(
                f"cannot make the link {config.link}: {reason(error)}",
                cure="Mount a writable volume on its directory.",
                code="kubernetes.cannot-link",
            ) from error
        structlog.get_logger().info("linked", file=target)
    return warning


def run(config: Config) -> None:
    """Keeps the link true until SIGTERM, or makes it once. It waits for an API server that does not answer."""
    from gpu_runtime.kubernetes.common.cluster import Cluster
    from gpu_runtime.kubernetes.common.own_node import OwnNode

    wake, notices = threading.Event(), process.Notices()
    stop = process.stop_on_signals(wake)
    own_node = OwnNode(Cluster(config.kubeconfig, config.node_name), wake.set)
    for thread in own_node.threads:
        thread.start()
    while not stop.is_set():
        wake.clear()
        if (labels := own_node.labels) is not None:
            notices.say([update_link(config, labels)])
            if config.oneshot:
                return
        wake.wait(_POLL_SECONDS)
