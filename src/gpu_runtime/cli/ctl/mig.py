"""`gpu-runtime-ctl mig`: apply, assert and export, with the file and the flags of NVIDIA's mig-parted."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from enum import Enum
from typing import Annotated

import typer
import yaml

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, listed, quoted, reason
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_warnings
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps.holders import find_holders
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.mig import layouts
from gpu_runtime.node.mig.apply import Change, Holders, apply_layout, find_targets, plan_change
from gpu_runtime.node.mig.control import MigControl
from gpu_runtime.node.model import Node

app = typer.Typer(help="Partition GPUs with MIG, from a file of layouts.", no_args_is_help=True)

File = Annotated[
    str,
    typer.Option(
        *("-f", "--config-file"),
        metavar="FILE",
        envvar="MIG_PARTED_CONFIG_FILE",
        help="A file of layouts in mig-parted's format, or - for stdin. Without one, -c names a stock layout.",
        show_default=False,
    ),
]
Name = Annotated[
    str,
    typer.Option(
        *("-c", "--selected-config"),
        metavar="NAME",
        envvar="MIG_PARTED_SELECTED_CONFIG",
        help="The layout. It can be left out if the file has only one.",
        show_default=False,
    ),
]
ModeOnly = Annotated[
    bool,
    typer.Option("-m", "--mode-only", envvar="MIG_PARTED_MODE_CHANGE_ONLY", help="Heed only mig-enabled."),
]


class Format(str, Enum):
    yaml = "yaml"
    json = "json"


@app.command("apply")
def apply(
    file: File = "",
    name: Name = "",
    mode_only: ModeOnly = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the steps, and change nothing.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Also take devices from containers that are not computing on them."),
    ] = False,
    save: Annotated[bool, typer.Option(help="Have the node service restore the layout at each boot.")] = True,
    _skip_reset: Annotated[
        bool, typer.Option("-s", "--skip-reset", help="Has no effect: no GPU is ever reset.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Give the GPUs a layout.

    Only the GPUs that differ are touched, and they keep the MIG devices that fit. A layout that does not fit,
    or that would take away a device which is in use, is refused before anything changes.

    \b
    Examples:
      sudo gpu-runtime-ctl mig apply -c all-1g.10gb --dry-run
      sudo gpu-runtime-ctl mig apply -f layouts.yaml -c inference
    """
    from gpu_runtime.node.mig.restore import save_layout

    layout, settings = _read_layout(file, name), load_settings(find_config())
    node = _look(settings)
    _warn_of_absent_gpus(layout, node)
    control, changes = MigControl(settings, node.driver), list[Change]()

    def holders() -> Holders:
        return {} if force else _containers(settings)

    def finish(change: Change) -> None:
        changes.append(change)
        if not as_json:
            _print_change(change, dry_run)
        if not (dry_run or mode_only):
            save_layout(settings, change.target.gpu, change.target.wanted if save else None)

    if dry_run:
        targets, held = find_targets(control, node.gpus, layout), holders()
        for change in [plan_change(control, target, held, mode_only=mode_only) for target in targets]:
            finish(change)
    else:
        try:
            apply_layout(control, node.gpus, layout, holders, finish, mode_only=mode_only)
        finally:
            with contextlib.suppress(Refusal):
                _look(settings)  # the cache of GPUs holds their modes
    if as_json:
        print_json({"layout": layout.name, "dry_run": dry_run, "gpus": list(map(_as_json, changes))})
    elif not dry_run:
        print("MIG configuration applied successfully")


@app.command("assert")
def assert_layout(
    file: File = "",
    name: Name = "",
    mode_only: ModeOnly = False,
    valid_config: Annotated[
        bool,
        typer.Option(
            "-a", "--valid-config", envvar="MIG_PARTED_VALID_CONFIG", help="Check only the file, and no GPU."
        ),
    ] = False,
) -> None:
    """Exit 1 unless the GPUs have a layout.

    \b
    Example:
      sudo gpu-runtime-ctl mig assert -f layouts.yaml -c inference
    """
    layout = _read_layout(file, name)
    if valid_config:
        print("Selected MIG configuration is valid")
        return
    settings = load_settings(find_config())
    node = _look(settings)
    _warn_of_absent_gpus(layout, node)
    targets = find_targets(MigControl(settings, node.driver), node.gpus, layout)
    if differences := [text for target in targets if (text := target.difference(mode_only=mode_only))]:
        raise Refusal(
            f"the layout {quoted(layout.name)} is not applied: {'; '.join(differences)}",
            cure="See `gpu-runtime-ctl mig apply --dry-run`.",
            code="devices.mig-differs",
        )
    print("Selected MIG configuration currently applied")


@app.command("export")
def export(
    output_format: Annotated[
        Format, typer.Option("-o", "--output-format", envvar="MIG_PARTED_OUTPUT_FORMAT", help="The syntax.")
    ] = Format.yaml,
    name: Annotated[
        str, typer.Option("-l", "--config-label", envvar="MIG_PARTED_CONFIG_LABEL", help="The layout's name.")
    ] = "current",
    as_json: JsonFlag = False,
) -> None:
    """Print the GPUs' present layout as a file for apply.

    \b
    Example:
      sudo gpu-runtime-ctl mig export >layouts.yaml
    """
    settings = load_settings(find_config())
    node = _look(settings)
    print_warnings(f"{gpu.outage}. It is left out." for gpu in node.gpus if gpu.fault)
    working = [gpu for gpu in node.gpus if not gpu.fault]
    found, present = MigControl(settings, node.driver).read_each(working), {}
    for gpu in working:
        if isinstance(now := found[gpu.uuid], Refusal):
            raise now
        present[gpu.index] = now
    document = layouts.export_layout(name, present, is_whole_node=len(working) == len(node.gpus))
    if as_json or output_format is Format.json:
        print_json(document)
    else:
        print(yaml.safe_dump(document, sort_keys=False), end="")


def _look(settings: Settings) -> Node:
    return load_node(settings, Scope(mig=True, health=False), [], fresh=True)


def _warn_of_absent_gpus(layout: layouts.Layout, node: Node) -> None:
    """One file may serve nodes of several sizes, so this is no error. But it may be a typo, or a GPU that has gone."""
    named = {index for entry in layout.entries for index in entry.indices or ()}
    present = {gpu.index for gpu in node.gpus}
    if absent := listed(map(str, sorted(named - present))):
        print_warnings([f"the layout {quoted(layout.name)} lists GPUs that this node lacks: {absent}."])


def _read_layout(file: str, name: str) -> layouts.Layout:
    if not file and not name:
        cure = "Give a file with -f, or a stock layout such as `-c all-balanced`."
        raise Refusal("no layout is named", cure=cure, code="command.bad-flag")
    if not file:
        return layouts.stock_layout(name)
    source = "stdin" if file == "-" else file
    try:
        # Not only a regular file: a shell's <(...) is a pipe.
        with open(sys.stdin.fileno() if file == "-" else file, "rb") as stream:
            data = stream.read(limits.MIG_FILE_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read {reason(error)}", cure="Check -f.", code="command.bad-flag") from error
    return layouts.choose_layout(layouts.parse_layouts(data, source), name, source)


def _containers(settings: Settings) -> Holders:
    """Finds the containers that were given devices. NVML knows only of those that are computing at this moment.

    A privileged container can open every device, as can a monitor, and so neither holds any.
    """
    holders = defaultdict(list)
    for holding in find_holders(settings).holdings:
        container, uuid = holding.container, holding.device.uuid
        if uuid and holding.confined is not False and not (holding.monitor or holding.exempt):
            pod = container.pod
            name = f"{pod.namespace}/{pod.name}" if pod else container.name or container.id[:12]
            holders[uuid.lower()].append(
                f"the {'pod' if pod else 'container'} {quoted(name)} (pid {container.pid})"
            )
    return holders


def _print_change(change: Change, dry_run: bool) -> None:
    target, steps = change.target, change.describe()
    if dry_run and target.lacks_profiles:
        steps.append("plan the devices then, since this driver lists no profiles while MIG is off")
    print(f"GPU {target.gpu.index}: {target.wanted}{'' if steps else ' (unchanged)'}")
    for step in steps:
        print(f"  {'would ' * dry_run}{step}")


def _as_json(change: Change) -> dict[str, object]:
    gpu, wanted = change.target.gpu, change.target.wanted
    steps = [
        {
            "action": step.action,
            "profile": step.placement.profile.name,
            "start": step.placement.start,
            "compute_slices": step.compute and step.compute.slices,
            "uuid": (step.compute and step.compute.uuid) or None,
        }
        for step in change.steps
    ]
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "mig_enabled": wanted.enabled,
        "mig_devices": wanted.devices,
        "sets_mode": change.sets_mode,
        "steps": steps,
    }
