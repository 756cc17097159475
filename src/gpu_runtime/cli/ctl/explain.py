from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.cli.ctl.output import JsonFlag, print_json
from gpu_runtime.config.load import find_config
from gpu_runtime.diagnostics import explain as explaining
from gpu_runtime.diagnostics.explain import Explanation
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.bundle import load_bundle


def explain(
    directory: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]", help="An OCI bundle.")] = None,
    bundle: Annotated[
        Path | None, typer.Option("--bundle", "-b", help="The same, as runc spells it.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="VAR=VALUE", help="Set a variable. Can be repeated."),
    ] = None,
    privileged: Annotated[
        bool, typer.Option("--privileged", help="With no bundle: it has CAP_SYS_ADMIN.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what a container would get and why, or which step refuses it. Changes nothing; exits 1 on a refusal.

    \b
    Examples:
      gpu-runtime-ctl explain -e NVIDIA_VISIBLE_DEVICES=0 -e 'NVIDIA_REQUIRE_CUDA=cuda>=12.4'
      gpu-runtime-ctl explain /run/containerd/io.containerd.runtime.v2.task/moby/ID
    """
    for entry in env or ():
        if entry.find("=") < 1:
            raise Refusal(f"-e takes VAR=VALUE, but was given {quoted(entry)}.")
    place = directory or bundle
    if place or not env:
        if not place and not os.path.exists("config.json"):
            raise Refusal(
                "there is nothing to explain. Name a bundle, or give -e NVIDIA_VISIBLE_DEVICES=all."
            )
        subject = load_bundle(str(place or "."))
        if env:
            process = specs.get(subject.spec, "process", dict)
            subject.spec["process"] = process | {
                "env": [*specs.items(subject.spec, "process.env", str), *env]
            }
    else:
        subject = explaining.bundle_of(env, privileged)

    result = explaining.explain(subject, find_config())
    if not place and env:
        result.warnings = [each for each in result.warnings if subject.directory not in each]
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        _print(result)
    raise typer.Exit(result.refusal is not None)


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    # Much of this comes from an image, and must not steer the terminal.
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 64) for column in zip(*rows, strict=True)]
    typer.secho(title, bold=True)
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)]
        typer.echo("  " + "  ".join([*cells, typer.style(row[-1], dim=sys.stdout.isatty() and len(row) > 1)]))


def _print(result: Explanation) -> None:
    if result.request:
        request = result.request
        rows = [
            ("from", request["source"]),
            ("ids", ", ".join(request["ids"]) or ("" if request["cdi_devices"] else "none")),
        ]
        rows += [(name.replace("_", " "), ", ".join(map(str, request[name]))) for name in list(request)[2:]]
        _section("Request", [row for row in rows if row[1]])
    elif not result.refusal:
        typer.echo("The container asks for no GPU, or for none that it may have, so it gets nothing.")
    if result.node:
        _section(
            "Node", [("{gpus} GPU(s), driver {driver_version}, CUDA {cuda_version}".format(**result.node),)]
        )
    _section(
        "GPUs", [(each["asked"], "->", each["index"], each["uuid"], each["name"]) for each in result.gpus]
    )
    _section("Requirements", [row for each in result.requirements for row in _requirement_rows(each)])
    _section(
        "Device nodes",
        [(each["path"], "{major}:{minor}".format(**each), each["reason"]) for each in result.devices],
    )
    _section("Groups", [(str(gid), "opens a granted node") for gid in result.groups])
    _section(
        "Mounts",
        [(each["destination"], f"{each['reason']}, from {each['source']}") for each in result.mounts],
    )
    _section("Links", [(each["path"], f"{each['reason']}, to {each['target']}") for each in result.links])
    _section("Files written", [(each["path"], each["reason"]) for each in result.files])
    _section("Environment", [(f"{each['name']}={each['value']}", each["reason"]) for each in result.env])
    _section("Hooks", [(each["stage"], each["path"], each["reason"]) for each in result.hooks])
    _section("Warnings", [(each,) for each in result.warnings])
    if result.refusal:
        _section(f"Refused at the step: {result.refusal['step']}", [(result.refusal["message"],)])


def _requirement_rows(check: explaining.Row) -> list[tuple[str, str]]:
    has = ", ".join(f"{name} {value}" for name, value in check["has"].items() if value is not None)
    outcome = "not met" if check["met_by"] is None else f"met by {check['met_by']}"
    return [
        (check["variable"], f"{quoted(check['expression'], 100)}: {outcome}"),
        ("", f"{check['subject']} has {has}"),
    ]
