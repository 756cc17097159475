"""`gpu-runtime-hook`: what a runtime calls as it creates a container, with the container's state on stdin."""

from __future__ import annotations

import os
import sys

from gpu_runtime import __version__
from gpu_runtime.base import flags
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.flags import Flag, HelpWanted
from gpu_runtime.cli import hide_interrupts
from gpu_runtime.oci.state import bundle_directory, parse_state, state_bytes
from gpu_runtime.start.log import log_refusal, log_warnings, tell_runtimes_caller
from gpu_runtime.start.progress import Progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_USAGE = """\
usage: gpu-runtime-hook [--config FILE] prestart

An OCI hook, which gives a container under plain runc the GPUs that NVIDIA_VISIBLE_DEVICES
asks for. The runtime calls it, with the container's state on stdin. Our CDI specs call it too.
"""
_FLAGS = [
    Flag("config"),
    Flag("version", "switch"),
    Flag("debug", "switch"),  # NVIDIA's hook has it
    # These are for CDI specs that were generated with other roots than the configuration has.
    Flag("driver-root"),
    Flag("dev-root"),
    Flag("library-dirs"),
    Flag("csv-file", "list"),
    Flag("csv-ignore-pattern", "list"),
    Flag("csv-compat-dir"),
]
# How many operands follow each verb.
_VERBS = {"prestart": 0, "poststart": 0, "poststop": 0, "cdi-1": 0, "mount": 2}


def main() -> None:
    hide_interrupts()
    run(sys.argv[1:])


def run(arguments: list[str], remembered_config: str = "", *, as_nvidia: bool = False) -> None:
    """Runs the hook. All but the arguments come from a launcher."""
    options, (verb, *operands) = _parse(arguments, as_nvidia)
    if verb in ("poststart", "poststop"):
        state_bytes()
        return
    from gpu_runtime.config.load import find_config, settings_or_defaults

    config = os.path.abspath(options["config"]) if options["config"] else find_config(remembered_config)
    os.chdir("/")
    os.umask(0o022)
    progress = Progress("", "cdi" if verb == "cdi-1" else "hook")
    try:
        _run_verb(verb, operands, options, config, progress)
    except Exception as error:
        from gpu_runtime.base.failure import as_refusal

        refusal = as_refusal(error)
        progress.log_file = progress.log_file or settings_or_defaults(config).log_file
        log_refusal(progress, refusal)
        tell_runtimes_caller(f"gpu-runtime-hook: {refusal}")
        sys.exit(f"gpu-runtime-hook: {refusal}")
    log_warnings(progress)


def _run_verb(
    verb: str, operands: list[str], options: dict[str, Any], config: str, progress: Progress
) -> None:
    state = parse_state(state_bytes())
    progress.container_id = state.container_id
    if verb == "mount":
        from gpu_runtime.start.mount_hook import mount_proc_view

        mount_proc_view(state.pid, *operands)
        return
    from gpu_runtime.oci.bundle import load_bundle

    bundle = load_bundle(bundle_directory(state.bundle))
    if verb == "prestart":
        from gpu_runtime.start.prestart_hook import prestart

        prestart(bundle, state.pid, config, progress)
        return
    from gpu_runtime.config.load import load_settings, with_roots
    from gpu_runtime.start.cdi_hook import finish_cdi

    settings = with_roots(load_settings(config), options["driver-root"], options["dev-root"])
    if options["library-dirs"]:
        settings = settings._replace(library_dirs=tuple(options["library-dirs"].split(":")))
    if options["csv-compat-dir"]:
        settings = settings._replace(
            csv_files=tuple(options["csv-file"]),
            csv_ignore_patterns=tuple(options["csv-ignore-pattern"]),
            csv_compat_dir=options["csv-compat-dir"],
        )
    finish_cdi(bundle, state.pid, settings, progress)


def _parse(arguments: list[str], as_nvidia: bool) -> tuple[dict[str, Any], list[str]]:
    """Gives the flags, and the verb with its operands. Like NVIDIA's hook, it exits 2 on anything unknown."""
    try:
        options, words = flags.parse("gpu-runtime-hook", _FLAGS, arguments, stop=True)
    except HelpWanted:
        print(_USAGE, end="")
        sys.exit(0)
    except Refusal:
        options, words = {}, []
    if options.get("version"):
        from gpu_runtime.nvidia_compat import banner

        print(
            banner("NVIDIA Container Runtime Hook")
            if as_nvidia
            else f"gpu-runtime-hook version {__version__}"
        )
        sys.exit(0)
    if not words or _VERBS.get(words[0]) != len(words) - 1:
        print(_USAGE, end="", file=sys.stderr)
        sys.exit(2)
    return options, words
