"""`gpu-runtime-ctl`: the operator's commands, one to a file. Each parses its arguments and reports.

The first sentence of a command's docstring is its summary in `--help`, which cuts off a long one.
`--help` imports every command's module. So a command that needs a slow library, such as those of the services,
imports it inside its function.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Annotated

import typer

from gpu_runtime import __version__
from gpu_runtime.base.failure import as_refusal

# Each command's module, and the function or the group of subcommands in it.
_COMMANDS = {
    "demo": ("demo", "demo"),
    "list": ("gpus", "list_gpus"),
    "explain": ("explain", "explain"),
    "doctor": ("doctor", "doctor"),
    "selftest": ("selftest", "selftest"),
    "ps": ("ps", "ps"),
    "labels": ("labels", "labels"),
    "drain": ("drain", "drain"),
    "undrain": ("drain", "undrain"),
    "mig": ("mig", "app"),
    "serve": ("serve", "serve"),
    "config": ("config", "config"),
    "install": ("install", "install"),
    "uninstall": ("uninstall", "uninstall"),
    "simulate": ("simulate", "simulate"),
    "cdi": ("cdi", "app"),
}


def make_app(called: str = "") -> typer.Typer:
    """Builds the command line. If `called` names a command, only that one is imported, which is faster."""
    app = typer.Typer(
        help="Set up gpu-runtime, and see what it does.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in [called] if called in _COMMANDS else _COMMANDS:
        module, attribute = _COMMANDS[name]
        command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpu-runtime-ctl version {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    os.umask(0o022)


def main() -> None:
    """Runs a command, and reports any exception in one line. GPU_RUNTIME_DEBUG=1 adds its traceback."""
    try:
        make_app("".join(sys.argv[1:2]))(prog_name="gpu-runtime-ctl")
    except Exception as error:
        sys.exit(f"gpu-runtime-ctl: {as_refusal(error)}")
