"""`gpu-runtime-ctl`: the operator's commands, one to a file. Each parses its arguments and reports.

The first sentence of a command's docstring is its summary in `--help`, which cuts off a long one.
"""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from gpu_runtime import __version__
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cli.ctl import cdi, config, demo, doctor, explain, gpus, install, ps, simulate, uninstall

app = typer.Typer(
    help="Set up gpu-runtime, and see what it does.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("list")(gpus.list_gpus)
app.command("explain")(explain.explain)
app.command("doctor")(doctor.doctor)
app.command("ps")(ps.ps)
app.command("config")(config.config)
app.command("install")(install.install)
app.command("uninstall")(uninstall.uninstall)
app.command("simulate")(simulate.simulate)
app.add_typer(cdi.app, name="cdi")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpu-runtime-ctl version {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    os.umask(0o022)


def main() -> None:
    """Runs a command, and reports any exception in one line. GPU_RUNTIME_DEBUG=1 adds its traceback."""
    try:
        app(prog_name="gpu-runtime-ctl")
    except Exception as error:
        sys.exit(f"gpu-runtime-ctl: {as_refusal(error)}")
