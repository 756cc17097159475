"""`gpu-runtime-ctl simulate`: builds a simulated node."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl.output import JsonFlag, print_json
from gpu_runtime.simulator import LAYOUTS, PROFILES, SimulatedNode, SimulatorError, build_node


def build(directory: Path, profile: str, layout: str = "ubuntu") -> SimulatedNode:
    """Builds a simulated node, and turns the simulator's error into a Refusal."""
    try:
        return build_node(directory.absolute(), profile, layout=layout)
    except SimulatorError as error:
        cause = str(error).rstrip(".")
        raise Refusal(
            cause, cure="See `gpu-runtime-ctl simulate --help`.", code="command.cannot-simulate"
        ) from error


def simulate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    profile: Annotated[str, typer.Option(help=f"The GPUs: {', '.join(PROFILES)}.")] = "rtx3050",
    layout: Annotated[
        str, typer.Option(help=f"Where the driver's files are: {', '.join(LAYOUTS)}.")
    ] = "ubuntu",
    as_json: JsonFlag = False,
) -> None:
    """Build a directory that looks like a GPU host.

    With it, gpu-runtime can be tried on a machine that has no GPU.

    \b
    Example:
      gpu-runtime-ctl simulate /tmp/node --profile dgx-a100
      GPU_RUNTIME_CONFIG=/tmp/node/config.yaml gpu-runtime-ctl list
    """
    node = build(directory, profile, layout)
    if as_json:
        print_json(
            {"root": str(node.root), "config": str(node.config), "device_nodes": node.has_device_nodes}
        )
        return
    driver = f", with driver {node.driver_version}" if node.gpus else ""
    print(f"Built a simulated {profile} node in {node.root}{driver}.")
    if not node.has_device_nodes:
        print("It has no device nodes, since making them takes root. Dry runs work without.")
    print(f"To use it:\n  export GPU_RUNTIME_CONFIG={shlex.quote(str(node.config))}")
