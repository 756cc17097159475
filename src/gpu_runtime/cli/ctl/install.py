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
from gpu_runtime.install import engines
from gpu_runtime.install.add import plan_install
from gpu_runtime.install.engines.read import find_engine
from gpu_runtime.install.launchers import WRAPPER
from gpu_runtime.install.outcome import Outcome, unified_diff
from gpu_runtime.install.record import default_bin_dir
from gpu_runtime.install.remove import plan_uninstall
from gpu_runtime.install.transaction import Link, Step, carry_out
from gpu_runtime.linux import identity
from gpu_runtime.node import host, procfs
from gpu_runtime.node.driver import kept

Engines = Annotated[
    list[str] | None,
    typer.Option("--engine", metavar="ENGINE", help=f"{', '.join(engines.ENGINES)}. Can be repeated."),
]
EngineConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The engine's configuration, if it is not in the usual place."),
]
BinDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The launchers' directory: /usr/local/bin, or ~/.local/bin if not root."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the changes as a diff, and make none.")]


def install(
    engine: Engines = None,
    engine_config: EngineConfig = None,
    bin_dir: BinDir = None,
    name: Annotated[str, typer.Option(help="What the engine calls the runtime.")] = "nvidia",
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
    """Write the launchers that an engine calls, and add them to each engine that is named.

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
            raise Refusal(f"{flag} changes an engine's configuration. Name the engine with --engine.")
    directory = os.path.abspath(bin_dir or default_bin_dir())
    wanted = engines.Wanted(
        os.path.join(directory, WRAPPER), name, set_as_default, enable_cdi, replace_nvidia
    )
    paths = {each: path or engines.default_path(each) for each, path in chosen.items()}
    config = find_config()
    settings = load_settings(config)
    outcome = plan_install(directory, config, settings, paths, wanted)
    for each in outcome.engines:
        if "--user" in each.restart and not engine_config and not identity.is_real_root():
            title = find_engine(each.engine).title
            outcome.warnings.append(
                f"only rootless {title} reads {each.file}. For the system's, run as root."
            )
    _finish(outcome, dry_run, as_json, "Nothing to change: it is installed already.")
    if not dry_run:
        _keep_driver(settings)


def _keep_driver(settings: Settings) -> None:
    try:
        if directory := kept.keep_driver(settings):
            print(f"Kept the loaded driver's files in {directory}", file=sys.stderr)
            # After an upgrade, modprobe would find only the new driver's module.
            if "nvidia-uvm" not in procfs.majors(settings.host_root):
                host.load_module(settings, "nvidia-uvm")
    except Refusal as refusal:
        print_warnings([str(refusal)])


def uninstall(
    engine: Engines = None,
    engine_config: EngineConfig = None,
    bin_dir: BinDir = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Undo install: for the engines that are named, or else for all of them and then the launchers.

    \b
    Examples:
      sudo gpu-runtime-ctl uninstall --engine docker
      sudo gpu-runtime-ctl uninstall --dry-run
    """
    outcome = plan_uninstall(
        os.path.abspath(bin_dir) if bin_dir else "", _engine_files(engine, engine_config)
    )
    settings = settings_or_defaults(find_config())
    gone = {step.path for step in outcome.steps if step.role == "program" and step.after is None}
    for path, spec in load_registry(settings.cdi_spec_dirs).specs.items():
        if gone.intersection(hook["path"] for hook in spec.get("containerEdits", {}).get("hooks", ())):
            outcome.warnings.append(
                f"the CDI spec {path} calls a hook that is now gone. Remove it, or write it again."
            )
    if not dry_run and not engine:
        kept.free_kept(settings)
    _finish(
        outcome,
        dry_run,
        as_json,
        "Nothing to undo. If install had --bin-dir or --engine-config, give them here.",
    )


def _engine_files(names: list[str] | None, config: Path | None) -> dict[str, str]:
    chosen = dict.fromkeys(names or (), os.path.abspath(config) if config else "")
    for name in chosen:
        find_engine(name)
    if config and len(chosen) != 1:
        raise Refusal("--engine-config is one engine's file. Give exactly one --engine with it.")
    return chosen


def _finish(outcome: Outcome, dry_run: bool, as_json: bool, if_nothing: str) -> None:
    if not dry_run:
        carry_out(outcome.steps, outcome.spare_directories)
    restarts = list(dict.fromkeys(each.restart for each in outcome.engines if each.changed and each.restart))
    if as_json:
        print_json(
            {
                "dry_run": dry_run,
                "changes": [_as_json(step) for step in outcome.steps],
                "engines": [
                    {"engine": each.engine, "file": each.file, "changed": each.changed}
                    for each in outcome.engines
                ],
                "restart": restarts,
                "warnings": outcome.warnings,
            }
        )
        return
    shown = [step for step in outcome.steps if step.role != "record"]
    for step in shown:
        print(_in_words(step, dry_run))
        if dry_run and step.role == "engine":
            print(unified_diff(step), end="")
    if not shown:
        print(if_nothing)
    for command in restarts:
        print(f"{'It would take' if dry_run else 'It takes'} effect after: {command}")
    print_warnings(outcome.warnings)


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
