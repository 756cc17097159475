"""`gpu-runtime-ctl uninstall`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.cli.ctl.changes import DryRun, EngineConfig, Engines, engine_files, finish
from gpu_runtime.cli.ctl.output import JsonFlag
from gpu_runtime.config.load import find_config, settings_or_defaults
from gpu_runtime.config.settings import Settings
from gpu_runtime.install import leftovers
from gpu_runtime.install.changeset import Changeset
from gpu_runtime.install.packages import PACKAGED_BIN_DIR
from gpu_runtime.install.record import default_bin_dir, system_bin_dir
from gpu_runtime.install.remove import plan_uninstall
from gpu_runtime.install.stand_ins import is_stand_in
from gpu_runtime.linux.programs import SYSTEM_PATH


def uninstall(
    engine: Engines = None,
    engine_config: EngineConfig = None,
    bin_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The launchers' directory, if not all that can be found."),
    ] = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
    package_removal: Annotated[bool, typer.Option("--package-removal", hidden=True)] = False,
) -> None:
    """Undo install.

    It does so for the engines that are named, or else for all of them and then the launchers,
    our services, their CDI spec and the kept driver. Running containers keep working.

    \b
    Examples:
      sudo gpu-runtime-ctl uninstall --engine docker
      sudo gpu-runtime-ctl uninstall --dry-run
    """
    settings = settings_or_defaults(find_config())
    directory = os.path.abspath(bin_dir) if bin_dir else ""
    hooks = leftovers.hooks_by_spec(settings.cdi_spec_dirs)
    changeset = plan_uninstall(directory, engine_files(engine, engine_config), set().union(*hooks.values()))
    if not engine:
        # The services belong to the system's installation, and not to a private one.
        if os.geteuid() == 0 and os.path.realpath(directory or default_bin_dir()) in SYSTEM_PATH:
            _leave_system(changeset, settings, package_removal)
        leftovers.free_driver(changeset, settings)
    _warn_of_specs(changeset, hooks)
    if_nothing = "Nothing to undo. If install had --bin-dir or --engine-config, give them here."
    if os.geteuid() != 0:
        if_nothing += " If it was run as root, run this as root."
    finish(changeset, dry_run, as_json, if_nothing)


def _leave_system(changeset: Changeset, settings: Settings, package_removal: bool) -> None:
    """Stops the services and removes their spec. A package leaves its unit enabled, for when it is back."""
    units = leftovers.NODE_UNITS if package_removal else leftovers.UNITS
    leftovers.stop_services(changeset, units, for_good=not package_removal)
    leftovers.remove_specs(changeset, settings)
    if system_bin_dir() == PACKAGED_BIN_DIR and not package_removal:
        leftovers.note_uninstalled(changeset)


def _warn_of_specs(changeset: Changeset, hooks: dict[str, set[str]]) -> None:
    programs = (step for step in changeset.steps if step.role == "program")
    gone = {step.path for step in programs if step.after is None or is_stand_in(step.after)}
    removed = {cleanup.path for cleanup in changeset.cleanups}
    changeset.warnings += [
        f"the CDI spec {path} calls a hook of ours that goes. Unless NVIDIA's nvidia-cdi-refresh keeps that spec, "
        f"write it again with the toolkit's `nvidia-ctk cdi generate --output {shlex.quote(path)}`, or remove it."
        for path, called in hooks.items()
        if gone & called and path not in removed
    ]
