"""`gpu-dra-driver`."""

from __future__ import annotations

import argparse
import os
import sys

from gpu_runtime import __version__
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.kubernetes.common import command as node_service
from gpu_runtime.kubernetes.dra.config import Config
from gpu_runtime.kubernetes.dra.options import OPTIONS, read_config

NAME = "gpu-dra-driver"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        NAME,
        description="Offers this node's NVIDIA GPUs through Kubernetes' Dynamic Resource Allocation.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    node_service.add_options(parser, OPTIONS)
    return parser


def _serve(config: Config) -> None:
    node_service.set_up("lightkube")
    from gpu_runtime.kubernetes.dra.driver import Driver
    from gpu_runtime.kubernetes.dra.metrics import Metrics

    driver = Driver(config, lambda error: str(as_refusal(error)))
    node_service.run(driver, config.listen, Metrics(driver))


def main() -> None:
    arguments = _parser().parse_args()
    try:
        _serve(read_config(node_service.given_flags(arguments, OPTIONS), os.environ))
    except Exception as error:
        sys.exit(f"{NAME}: {as_refusal(error)}")
