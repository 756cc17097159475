"""`nvidia-ctk runtime configure`. It is recorded as `install` is, so `uninstall` undoes it."""

from __future__ import annotations

import os
import sys
from functools import partial

from gpu_runtime.base import flags
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.flags import Flag
from gpu_runtime.install import engines
from gpu_runtime.install.add import plan_engine
from gpu_runtime.install.launchers import WRAPPER
from gpu_runtime.install.record import default_bin_dir
from gpu_runtime.install.transaction import carry_out
from gpu_runtime.linux.programs import find_programs, is_ours
from gpu_runtime.nvidia_compat.ctk import Context

_OCI_HOOK = "use the hook definition in gpu-runtime's hooks/ directory"
_CONFIGURE = [
    Flag("runtime"),
    Flag("config"),
    Flag("dry-run", "switch"),
    Flag("config-source"),
    Flag("config-mode"),
    Flag("nvidia-runtime-name"),
    Flag("nvidia-runtime-path runtime-path"),
    Flag("nvidia-set-as-default set-as-default", "switch"),
    Flag("cdi.enabled cdi.enable enable-cdi", "switch"),
    Flag(
        "drop-in-config", refused="the entry goes into the file that the engine is sure to read; see --config"
    ),
    Flag("executable-path", refused="the engine is never run to read its configuration"),
    Flag("oci-hook-path", refused=_OCI_HOOK),
    Flag("nvidia-runtime-hook-path", refused=_OCI_HOOK),
]


def run(context: Context, arguments: list[str]) -> None:
    flags.dispatch("nvidia-ctk runtime", {"configure": partial(_configure, context)}, arguments)


def _configure(context: Context, arguments: list[str]) -> None:
    values, operands = flags.parse("nvidia-ctk runtime configure", _CONFIGURE, arguments)
    flags.no_operands("runtime configure", operands)
    for name, usual in (("config-source", "file"), ("config-mode", "config-file")):
        if values[name] not in (None, "", usual):
            raise Refusal(
                f"gpu-runtime cannot honour --{name}={quoted(values[name])}. Only {usual} is supported."
            )
    engine = values["runtime"] or "docker"
    path = os.path.abspath(values["config"]) if values["config"] else engines.default_path(engine)
    # All our names are the one wrapper, and under its own name `uninstall` recognises it after an edit by hand.
    named = values["nvidia-runtime-path"]
    program = (
        named
        if named and not any(map(is_ours, find_programs(named)))
        else os.path.join(context.bin_dir, WRAPPER)
    )
    wanted = engines.Wanted(
        program,
        values["nvidia-runtime-name"] or "nvidia",
        values["nvidia-set-as-default"],
        values["cdi.enabled"],
        True,
    )
    if values["dry-run"]:
        sys.stdout.buffer.write(engines.configure(engine, path, wanted, lambda _: False).after)
        return
    # A user who sets up a rootless engine cannot write to the record of root's installation.
    outcome = plan_engine(
        context.bin_dir if os.access(context.bin_dir, os.W_OK) else default_bin_dir(), engine, path, wanted
    )
    carry_out(outcome.steps, outcome.spare_directories)
    for each in outcome.engines:
        print(
            f"Wrote updated config to {each.file}"
            + (f". It takes effect after: {each.restart}" if each.restart else ""),
            file=sys.stderr,
        )
    for warning in outcome.warnings:
        print(f"warning: {warning}", file=sys.stderr)
