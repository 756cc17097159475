"""`gpu-runtime-ctl labels`: the labels that the Kubernetes services would give this node."""

from __future__ import annotations

from typing import Annotated

import typer

from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_warnings
from gpu_runtime.diagnostics.settings import settings_despite_errors
from gpu_runtime.node.load import Scope, load_node


def labels(
    mig_strategy: Annotated[
        str | None, typer.Option(metavar="NAME", help="none, single or mixed. Default: the file's, or none.")
    ] = None,
    config_file: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The device plugin's file, for its sharing and MIG strategy."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print this node's Kubernetes labels.

    They have the names and values of NVIDIA's gpu-feature-discovery, one key=value to a line.

    \b
    Examples:
      gpu-runtime-ctl labels --mig-strategy mixed
      kubectl label --overwrite node "$(hostname)" $(gpu-runtime-ctl labels)
    """
    from gpu_runtime.kubernetes.common.features import read_features
    from gpu_runtime.kubernetes.common.labels import as_lines, make_labels
    from gpu_runtime.kubernetes.common.options import read_options
    from gpu_runtime.kubernetes.device_plugin.config import OPTIONS, load_config
    from gpu_runtime.kubernetes.device_plugin.offering import offering_of

    given = {"--mig-strategy": mig_strategy, "--config-file": config_file}
    flags = {flag: [value] for flag, value in given.items() if value is not None}
    warnings: list[str] = []
    try:
        config = load_config(read_options("gpu-runtime-ctl labels", OPTIONS, flags, {}), warnings)
        settings = settings_despite_errors(warnings)
        node = load_node(settings, Scope(mig=True, health=False), [], fresh=True)
        found = make_labels(read_features(settings, node), offering_of(config, node.gpus), warnings)
    finally:
        print_warnings(warnings)
    if as_json:
        print_json({"labels": found})
    else:
        print(as_lines(found), end="")
