"""`gpu-device-plugin`: reads its options, and runs `kubernetes.device_plugin.plugin`."""

from __future__ import annotations

import os
import sys
from typing import Any

from gpu_runtime.kubernetes.common import command
from gpu_runtime.kubernetes.common.labeller import remove_labels
from gpu_runtime.kubernetes.common.names import DEVICE_PLUGIN as NAME
from gpu_runtime.kubernetes.common.options import read_options
from gpu_runtime.kubernetes.device_plugin.config import OPTIONS, load_config


def _check_config(overrides: dict[str, Any]) -> int:
    """Reads the settings, prints the verdict, and gives the exit status."""
    warnings: list[str] = []
    try:
        load_config(overrides, warnings)
    finally:
        for warning in warnings:
            print(f"{NAME}: warning: {warning}", file=sys.stderr)
    if not warnings:
        print("The configuration is valid.")
    return 1 if warnings else 0


def main() -> None:
    parser = command.make_parser(NAME, "Offers this node's NVIDIA GPUs to the kubelet.", OPTIONS)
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
    with command.exit_on_failure(NAME):
        overrides = read_options(NAME, OPTIONS, vars(arguments), os.environ)
        if arguments.check_config:
            sys.exit(_check_config(overrides))
        command.set_up_process(*(["lightkube"] if overrides.get("node_name") else []))
        if arguments.remove_labels:
            remove_labels(load_config(overrides | {"config_file": ""}, []))
            return
        from gpu_runtime.kubernetes.device_plugin.plugin import DevicePlugin

        DevicePlugin(overrides).run()
