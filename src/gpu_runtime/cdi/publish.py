"""Writes this node's CDI specs, and builds the command of the one hook that they name."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, cure_for_writing, reason
from gpu_runtime.cdi.generate import Document, encode_spec
from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.config.load import VARIABLE
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import LAUNCHER_MARK, find_programs
from gpu_runtime.linux.python import python_command
from gpu_runtime.node.devices import create_nodes
from gpu_runtime.node.load import load_node, scope_of
from gpu_runtime.node.model import Node, outages_of
from gpu_runtime.node.view import warn_if_confined
from gpu_runtime.request.model import NVIDIA, Vendor
from gpu_runtime.request.read import request_for_everything

DEFAULT_OUTPUT = "/var/run/cdi/gpu-runtime.yaml"
# The hook's arguments stand in stored specs, so they are a format, and this is its version.
HOOK_VERB = "cdi-1"


def service_output(settings: Settings) -> str:
    """Gives the path of the node service's spec, or "" if cdi-spec-dirs is empty."""
    directories = settings.cdi_spec_dirs
    return os.path.join(directories[-1], os.path.basename(DEFAULT_OUTPUT)) if directories else ""


def hook_program(launcher: str = "") -> list[str]:
    """Chooses what runs the hook: `launcher`, or else an installed launcher, or else this very Python.

    A launcher is preferred because it survives a reinstall.
    """
    if launcher and not os.access(launcher, os.X_OK):
        raise Refusal(
            f"the hook {launcher} is not an executable file",
            cure="`gpu-runtime-ctl install` writes one.",
            code="cdi.no-hook",
        )
    installed = (
        path for path in find_programs("gpu-runtime-hook") if LAUNCHER_MARK in files.read_bytes(path)
    )
    launcher = os.path.abspath(launcher) if launcher else next(installed, "")
    return [launcher] if launcher else python_command("gpu_runtime.cli.hook")


def config_to_name(config: str) -> str:
    """Gives `config` if the hook would not find it alone, because only our environment names it."""
    return config if os.environ.get(VARIABLE) else ""


def hook_command(
    program: list[str], settings: Settings, configured: Settings | None, config: str = ""
) -> list[str]:
    """Builds the hook's command for a spec that is made with `settings`.

    The hook plans again, from the host's configuration, and must find the driver that the spec mounts. So
    it is told the roots unless `configured`, the settings that it will load, are known to have the same.
    """
    options = ["--config", os.path.abspath(config)] if config else []
    if configured is None or _root_options(configured) != _root_options(settings):
        options += _root_options(settings)
    if _csv_options(configured or Settings()) != _csv_options(settings):
        options += _csv_options(settings)
    return [*program, *options, HOOK_VERB]


def _csv_options(settings: Settings) -> list[str]:
    return [
        *(f"--csv-file={path}" for path in settings.csv_files),
        *(f"--csv-ignore-pattern={pattern}" for pattern in settings.csv_ignore_patterns),
        f"--csv-compat-dir={settings.csv_compat_dir}",
    ]


def _root_options(settings: Settings) -> list[str]:
    options = ["--driver-root", settings.driver_root, "--dev-root", settings.dev_root]
    return options + (["--library-dirs", ":".join(settings.library_dirs)] if settings.library_dirs else [])


def load_whole_node(
    settings: Settings,
    warnings: list[str],
    *,
    load_modules: bool,
    health: bool = True,
    vendor: Vendor = NVIDIA,
) -> Node:
    """Loads all that a spec describes, and makes the host's missing nodes, which rootless engines can only mount."""
    scope = scope_of(request_for_everything("CDI", settings))._replace(health=health, vendor=vendor)
    node = load_node(settings, scope, warnings, change_host=load_modules, fresh=True)
    create_nodes(settings, list(node.devices.nodes.values()), warnings)
    warn_if_confined(settings, warnings)
    if health:
        warnings += [f"{outage}. It is left out." for outage in outages_of(node.gpus)]
    return node


def encoding_of(path: str) -> str:
    """Gives json or yaml, by the file's name."""
    if not path.endswith((".json", ".yaml")):
        raise Refusal(
            f"engines read only specs named *.yaml or *.json, which {path} is not",
            cure="Choose another name.",
            code="cdi.bad-file-name",
        )
    return path.rpartition(".")[2]


def write_spec(path: str, spec: Document, cure: str = "Run as root, or choose another --output.") -> bool:
    """Replaces the file atomically, so that no engine sees a part of it, and says whether it changed."""
    data = encode_spec(spec, encoding_of(path))
    try:
        if os.path.isfile(path) and files.read_bytes(path) == data:
            return False
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        files.replace_file(path, data, durable=True)
    except OSError as error:
        cure = cure_for_writing(error, cure)
        raise Refusal(f"cannot write {reason(error)}", cure=cure, code="cdi.unwritable") from error
    return True


def conflicting_specs(path: str, spec: Document) -> list[str]:
    """Lists the other files beside `path` that define the same devices. Engines would accept neither."""
    names = {device["name"] for device in spec["devices"]}
    return [
        other
        for other, theirs in load_registry((os.path.dirname(path),)).specs.items()
        if other != path
        and theirs["kind"] == spec["kind"]
        and any(device["name"] in names for device in theirs["devices"])
    ]
