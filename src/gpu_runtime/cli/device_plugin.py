"""`gpu-device-plugin`: reads its options, and runs `kubernetes.device_plugin.plugin`.

The image also has it under the names of the three programs in NVIDIA's, so that NVIDIA's manifests work with it.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from gpu_runtime.kubernetes.common import command
from gpu_runtime.kubernetes.common.labeller import remove_labels
from gpu_runtime.kubernetes.common.names import DEVICE_PLUGIN as NAME
from gpu_runtime.kubernetes.common.options import read_options
from gpu_runtime.kubernetes.device_plugin import config_manager, feature_discovery
from gpu_runtime.kubernetes.device_plugin.config import OPTIONS, check_sources, load_config
from gpu_runtime.kubernetes.device_plugin.config_source import choose_file, keys_in


def _check_config(overrides: dict[str, Any]) -> int:
    """Reads the settings, with each file of a directory, prints the verdict, and gives the exit status."""
    check_sources(overrides)
    paths = [overrides.get("config_file", "")]
    if directory := overrides.get("config_dir"):
        choose_file(directory, overrides.get("default_config", ""))
        paths = [os.path.join(directory, key) for key in keys_in(directory)]
    status = 0
    for path in paths:
        warnings: list[str] = []
        try:
            load_config(overrides | {"config_file": path, "config_dir": ""}, warnings)
        finally:
            for warning in warnings:
                status = 1
                print(f"{NAME}: warning: {f'{path}: ' if directory else ''}{warning}", file=sys.stderr)
    if not status:
        print("The configuration is valid.")
    return status


def _device_plugin(name: str) -> None:
    parser = command.make_parser(name, "Offers this node's NVIDIA GPUs to the kubelet.", OPTIONS)
    parser.add_argument(
        "--check-config",
        action="store_true",
        help="Check the settings and exit: 1 for an error or a warning.",
    )
    parser.add_argument(
        "--remove-labels",
        action="store_true",
        help="Remove the labels that the plugin or the DRA driver has published, and exit.",
    )
    arguments = parser.parse_args()
    overrides = read_options(name, OPTIONS, vars(arguments), os.environ)
    if arguments.check_config:
        sys.exit(_check_config(overrides))
    command.set_up_process(*(["lightkube"] if overrides.get("node_name") else []))
    if arguments.remove_labels:
        remove_labels(load_config(overrides | {"config_file": ""}, []))
        return
    from gpu_runtime.kubernetes.device_plugin.plugin import DevicePlugin

    DevicePlugin(overrides).run()


def _config_manager(name: str) -> None:
    description = "Links one path to the configuration that the Node's label names."
    arguments = command.make_parser(name, description, config_manager.OPTIONS).parse_args()
    given = read_options(name, config_manager.OPTIONS, vars(arguments), os.environ)
    config = config_manager.Config(**{field: value for field, value in given.items() if field})
    command.set_up_process("lightkube")
    config_manager.run(config)


def _feature_discovery(name: str) -> None:
    description = "Publishes this node's labels through Node Feature Discovery."
    arguments = command.make_parser(name, description, feature_discovery.OPTIONS).parse_args()
    given = read_options(name, feature_discovery.OPTIONS, vars(arguments), os.environ)
    command.set_up_process("lightkube")
    feature_discovery.run(given)


NVIDIA_PROGRAMS = {
    "nvidia-device-plugin": _device_plugin,
    "config-manager": _config_manager,
    "gpu-feature-discovery": _feature_discovery,
}


def main() -> None:
    called = os.path.basename(sys.argv[0])
    name = called if called in NVIDIA_PROGRAMS else NAME
    with command.exit_on_failure(name):
        NVIDIA_PROGRAMS.get(name, _device_plugin)(name)
