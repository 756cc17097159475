"""`gpu-device-plugin`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from gpu_runtime import __version__
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.kubernetes.common import command as node_service
from gpu_runtime.kubernetes.device_plugin.options import OPTIONS
from gpu_runtime.kubernetes.device_plugin.sources import load_config, read_overrides

NAME = "gpu-device-plugin"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        NAME, description="Offers this node's NVIDIA GPUs to the kubelet.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    parser.add_argument(
        "--check-config",
        action="store_true",
        help="Check the settings and exit: 1 for an error or a warning.",
    )
    node_service.add_options(parser, OPTIONS)
    return parser


def _check(overrides: dict[str, Any]) -> int:
    warnings: list[str] = []
    try:
        load_config(overrides, warnings)
    finally:
        for warning in warnings:
            print(f"{NAME}: warning: {warning}", file=sys.stderr)
    if not warnings:
        print("The configuration is valid.")
    return 1 if warnings else 0


def _serve(overrides: dict[str, Any]) -> int:
    node_service.set_up()
    from gpu_runtime.kubernetes.device_plugin.metrics import Metrics
    from gpu_runtime.kubernetes.device_plugin.plugin import Plugin

    plugin = Plugin(overrides)
    node_service.run(plugin, plugin.listen, Metrics(plugin))
    return 0


def main() -> None:
    arguments = _parser().parse_args()
    try:
        overrides = read_overrides(node_service.given_flags(arguments, OPTIONS), os.environ)
        sys.exit(_check(overrides) if arguments.check_config else _serve(overrides))
    except Exception as error:
        sys.exit(f"{NAME}: {as_refusal(error)}")
