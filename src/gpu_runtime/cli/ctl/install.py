"""`gpu-runtime-ctl install` and `uninstall`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_warnings
from gpu_runtime.config.load import find_config, load_settings, settings_or_defaults
from gpu_runtime.config.settings import Settings
from gpu_runtime.install.add import plan_install
from gpu_runtime.install.changeset import Changeset, unified_diff
from gpu_runtime.install.engines import ENGINES, find_engine
from gpu_runtime.install.engines.engine import Registration
from gpu_runtime.install.launchers import WRAPPER
from gpu_runtime.install.record import default_bin_dir
from gpu_runtime.install.remove import plan_uninstall
from gpu_runtime.install.transaction import Link, Step, carry_out
from gpu_runtime.node import modules, procfs
from gpu_runtime.node.driver import snapshot

Engines = Annotated[
    list[str] | None,
    typer.Option("--engine", metavar="ENGINE", help=f"{', '.join(ENGINES)}. Can be repeated."),
]
EngineConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The engine's configuration, if it is not in the usual place."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the changes as a diff, and make none.")]


def install(
    engine: Engines = None,
    engine_config: EngineConfig = None,
    bin_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The launchers' directory.", show_default=default_bin_dir()),
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="What the engine calls the runtime.")
    ] = "nvidia",
    set_as_default: Annotated[
        bool, typer.Option("--set-as-default", help="Use it for containers that name no runtime.")
    ] = False,
    replace_nvidia: Annotated[
        bool,
        typer.Option(
            "--replace-nvidia",
            help="Replace a runtime of that name, and provide NVIDIA's commands. uninstall brings both back.",
        ),
    ] = False,
    enable_cdi: Annotated[
        bool, typer.Option("--enable-cdi", help="Turn on the engine's CDI support.")
    ] = False,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the launchers, and add them to engines.

    A launcher is the script that an engine calls in place of runc. With no --engine, no engine is changed.

    \b
    Examples:
      sudo gpu-runtime-ctl install --engine docker
      sudo gpu-runtime-ctl install --engine containerd --set-as-default --dry-run
      sudo gpu-runtime-ctl install --engine docker --engine podman --replace-nvidia
    """
    chosen = _engine_files(engine, engine_config)
    for flag, given in (
        ("--set-as-default", set_as_default),
        ("--enable-cdi", enable_cdi),
        ("--name", name != "nvidia"),
    ):
        if given and not chosen:
            cause = f"{flag} changes an engine's configuration"
            raise Refusal(cause, cure="Name the engine with --engine.", code="command.usage")
    directory = os.path.abspath(bin_dir or default_bin_dir())
    ours = Registration(os.path.join(directory, WRAPPER), name, set_as_default, enable_cdi, replace_nvidia)
    paths = {kind: path or ENGINES[kind].default_path() for kind, path in chosen.items()}
    config = find_config()
    settings = load_settings(config)
    changeset = plan_install(directory, config, settings, paths, ours)
    for report in changeset.engines:
        kind = ENGINES[report.engine]
        # An engine with no daemon is rootless for this user in any case.
        if kind.service and not engine_config and kind.is_rootless(paths[report.engine]):
            changeset.warnings.append(
                f"only rootless {kind.title} reads {report.file}. For the system's, run as root."
            )
    _finish(changeset, dry_run, as_json, "Nothing to change: it is installed already.")
    if not dry_run:
        _keep_driver(settings)


def _keep_driver(settings: Settings) -> None:
    """Copies the loaded driver's files, if `keep-driver` is on. A failure does not undo the installation."""
    try:
        if directory := snapshot.keep_driver(settings):
            print(f"Kept the loaded driver's files in {directory}", file=sys.stderr)
            # After an upgrade, modprobe would find only the new driver's module.
            if "nvidia-uvm" not in procfs.majors(settings.host_root):
                modules.load_module(settings, "nvidia-uvm")
    except Refusal as refusal:
        print_warnings([str(refusal)])


def uninstall(
    engine: Engines = None,
    engine_config: EngineConfig = None,
    bin_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The launchers' directory, if not all that can be found."),
    ] = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Undo install.

    It does so for the engines that are named, or else for all of them and then the launchers.

    \b
    Examples:
      sudo gpu-runtime-ctl uninstall --engine docker
      sudo gpu-runtime-ctl uninstall --dry-run
    """
    changeset = plan_uninstall(
        os.path.abspath(bin_dir) if bin_dir else "", _engine_files(engine, engine_config)
    )
    settings = settings_or_defaults(find_config())
    gone = {step.path for step in changeset.steps if step.role == "program" and step.after is None}
    for path, spec in load_registry(settings.cdi_spec_dirs).specs.items():
        if gone.intersection(hook["path"] for hook in spec.get("containerEdits", {}).get("hooks", ())):
            changeset.warnings.append(
                f"the CDI spec {path} calls a hook that is now gone. Remove it, or write it again."
            )
    if not dry_run and not engine:
        snapshot.free_snapshots(settings)
    _finish(
        changeset,
        dry_run,
        as_json,
        "Nothing to undo. If install had --bin-dir or --engine-config, give them here.",
    )


def _engine_files(names: list[str] | None, config: Path | None) -> dict[str, str]:
    """Maps each engine that is named to its --engine-config, or to ""."""
    chosen = dict.fromkeys(names or (), os.path.abspath(config) if config else "")
    for name in chosen:
        find_engine(name)
    if config and len(chosen) != 1:
        cause = "--engine-config is one engine's file"
        raise Refusal(cause, cure="Give exactly one --engine with it.", code="command.usage")
    return chosen


def _finish(changeset: Changeset, dry_run: bool, as_json: bool, if_nothing: str) -> None:
    """Carries the changes out, unless this is a dry run, and reports them."""
    if not dry_run:
        carry_out(changeset.steps, changeset.spare_directories)
    restarts = list(
        dict.fromkeys(report.restart for report in changeset.engines if report.changed and report.restart)
    )
    if as_json:
        print_json(
            {
                "dry_run": dry_run,
                "changes": [_as_json(step) for step in changeset.steps],
                "engines": [
                    {"engine": report.engine, "file": report.file, "changed": report.changed}
                    for report in changeset.engines
                ],
                "restart": restarts,
                "warnings": changeset.warnings,
            }
        )
        return
    visible = [step for step in changeset.steps if step.role != "record"]
    for step in visible:
        print(_in_words(step, dry_run))
        if dry_run and step.role == "engine":
            print(unified_diff(step), end="")
    if not visible:
        print(if_nothing)
    for command in restarts:
        print(f"{'It would take' if dry_run else 'It takes'} effect after: {command}")
    print_warnings(changeset.warnings)


def _action(step: Step) -> str:
    return "remove" if step.after is None else "create" if step.before is None else "change"


def _as_json(step: Step) -> dict[str, object]:
    diff = unified_diff(step) if step.role == "engine" else None
    return {"path": step.path, "action": _action(step), "role": step.role, "diff": diff}


def _in_words(step: Step, dry_run: bool) -> str:
    if step.after is None:
        return f"{'Would remove' if dry_run else 'Removed'} {step.path}"
    if isinstance(step.after, Link):
        return f"{'Would link' if dry_run else 'Linked'} {step.path} to {step.after.target}"
    return f"{'Would write' if dry_run else 'Wrote'} {step.path}"
