"""`gpu-runtime-ctl uninstall`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.cli.ctl.changes import DryRun, EngineConfig, Engines, engine_files, finish
from gpu_runtime.cli.ctl.output import JsonFlag
from gpu_runtime.config.load import find_config, settings_or_defaults
from gpu_runtime.install.remove import plan_uninstall
from gpu_runtime.node.driver import snapshot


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
        os.path.abspath(bin_dir) if bin_dir else "", engine_files(engine, engine_config)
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
    finish(
        changeset,
        dry_run,
        as_json,
        "Nothing to undo. If install had --bin-dir or --engine-config, give them here.",
    )
