"""`gpu-runtime`: takes runc's command line, gives the container its GPUs, and becomes runc."""

from __future__ import annotations

import os
import sys

from gpu_runtime import __version__
from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli import hide_interrupts
from gpu_runtime.config.load import default_settings, find_config, settings_or_defaults
from gpu_runtime.oci.cmdline import Call, parse_call
from gpu_runtime.oci.runtime import become_runtime, find_runtime
from gpu_runtime.start.log import log_refusal, log_warnings, write_engine_log
from gpu_runtime.start.progress import Progress

_HELP = """\
gpu-runtime gives containers NVIDIA GPUs. It takes the command line of runc, which it
then runs. On create, run and restore it first adds what NVIDIA_VISIBLE_DEVICES and
NVIDIA_DRIVER_CAPABILITIES ask for to the bundle.

It has one flag of its own:
   --dry-run   print the edited spec and change nothing: gpu-runtime --dry-run -b DIR

To set it up or see the GPUs, use gpu-runtime-ctl.
"""


def main() -> None:
    hide_interrupts()
    run(sys.argv[1:])


def run(
    arguments: list[str], remembered_config: str = "", runtime: str = "", *, as_nvidia: bool = False
) -> None:
    """Grants GPUs if the call creates a container, and execs runc. All but the arguments come from a launcher."""
    call = parse_call(arguments)
    progress = Progress(call.container, "wrapper")
    config = find_config(remembered_config)
    try:
        if call.mistake and (call.creates or call.dry_run):
            raise Refusal(call.mistake, cure="See `gpu-runtime --help`.", code="command.usage")
        if call.dry_run and not call.wants_help:
            _dry_run(call, config, progress)
            return
        if call.wants_version or (not call.verb and (call.wants_help or not arguments)):
            print(_version(as_nvidia) if call.wants_version else _HELP, flush=True)
        runtime = runtime or _runtime_for(call, config)
        if call.creates and call.container:
            _grant(call, config, progress)
        become_runtime(runtime, arguments)
    except Exception as error:
        from gpu_runtime.base.failure import as_refusal

        refusal = as_refusal(error)
        if call.creates and not call.dry_run:
            progress.log_file = progress.log_file or settings_or_defaults(config).log_file
            log_refusal(progress, refusal)
        write_engine_log(call.log, call.log_format, "error", f"gpu-runtime: {refusal}")
        sys.exit(f"gpu-runtime: {refusal}")


def _runtime_for(call: Call, config: str) -> str:
    """Finds the low-level runtime, when no launcher has named it."""
    try:
        return find_runtime(settings_or_defaults(config).runtimes)
    except Refusal:
        if call.verb not in ("kill", "delete"):
            raise
        # A mistake in `runtimes` must not leave containers that cannot be stopped.
        return find_runtime(default_settings().runtimes)


def _version(as_nvidia: bool) -> str:
    from gpu_runtime.nvidia_compat import banner

    return (
        banner("NVIDIA Container Runtime") + "\nspec: 1.3.0\n"
        if as_nvidia
        else f"gpu-runtime version {__version__}\n"
    )


def _grant(call: Call, config: str, progress: Progress) -> None:
    from gpu_runtime.oci.bundle import load_bundle
    from gpu_runtime.start.wrapper import grant_gpus

    umask = os.umask(0o022)
    grant_gpus(load_bundle(call.bundle, call.spec_name), config, progress)
    os.umask(umask)
    # Warnings do not go to stderr, which is about to become the container's.
    log_warnings(progress)
    for warning in progress.warnings:
        write_engine_log(call.log, call.log_format, "warning", f"gpu-runtime: {warning}")


def _dry_run(call: Call, config: str, progress: Progress) -> None:
    from gpu_runtime.linux.files import write_all
    from gpu_runtime.oci.bundle import load_bundle
    from gpu_runtime.start.dry_run import dry_run

    if call.verb and not call.creates:
        raise Refusal(
            f"--dry-run goes with create, run, restore or no verb, not with {call.verb}",
            cure="Try --dry-run -b DIR.",
            code="command.usage",
        )
    spec, lines = dry_run(load_bundle(call.bundle, call.spec_name), config, progress)
    for line in lines:
        print(f"gpu-runtime: {line}", file=sys.stderr)
    try:
        write_all(1, spec)
    except BrokenPipeError:
        pass
