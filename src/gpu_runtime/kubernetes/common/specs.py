"""CDI specs as a service writes them: with the host's paths, though it may run in a container."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi import generate, publish
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import discard_abandoned, under
from gpu_runtime.node import health_store
from gpu_runtime.node.model import Accelerator
from gpu_runtime.plan.edits import Edits, MountEdit
from gpu_runtime.service import roots
from gpu_runtime.service.watcher import NodeState


def spec_dir(settings: Settings) -> str:
    """Gives the directory in which a service writes its specs."""
    if not settings.cdi_spec_dirs:
        raise Refusal(
            "a CDI spec needs a directory, but cdi-spec-dirs is empty",
            cure="Name one.",
            code="cdi.no-spec-dir",
        )
    return settings.cdi_spec_dirs[-1]


def host_spec(
    state: NodeState,
    kind: str,
    devices: Mapping[str, list[Accelerator]],
    hook: list[str],
    extra: Mapping[str, Edits] | None = None,
) -> generate.Document:
    """Makes a spec with the driver's paths as the host spells them. `hook` is from `host_hook`."""
    node = roots.on_host(state.node, state.settings, state.host_settings)
    return generate.make_spec(node, state.host_settings, devices, hook, kind=kind, extra=extra)


def watcher_edits(state: NodeState) -> Edits:
    """Gives a container the host's faults to read. The hook then lets it have a failed or a drained GPU."""
    seen = health_store.faults_dir(state.settings)
    if not os.path.isdir(seen):
        return Edits()
    is_on_host = state.settings.driver_root == state.host_settings.driver_root
    source = seen if is_on_host else health_store.FAULTS_DIR
    return Edits(
        mounts=(MountEdit(source, health_store.FAULTS_DIR, "bind", ("bind", "ro", "nosuid", "nodev")),)
    )


def write_spec(path: str, spec: generate.Document) -> None:
    discard_abandoned(os.path.dirname(path))
    publish.write_spec(path, spec, "Make the last of cdi-spec-dirs writable for this service.")


def host_hook(state: NodeState, launcher: str) -> list[str]:
    """Builds the command of a spec's hook, and refuses if this process cannot know the host's paths.

    `launcher` is the host's gpu-runtime-hook, or empty if the operator named none.
    """
    if roots.is_granted(state.node):
        raise Refusal(
            "a CDI spec needs the driver's paths on the host, which this container cannot see",
            cure="Mount the host's driver root on /driver-root and give --driver-root.",
            code="cdi.no-host-driver",
        )
    if state.settings.driver_root == state.host_settings.driver_root:
        config, program = find_config(), publish.hook_program(launcher)
        return publish.hook_command(
            program, state.host_settings, load_settings(config), publish.config_to_name(config)
        )
    if not launcher:
        raise Refusal(
            "a CDI spec names a hook on the host, which this container cannot look for",
            cure="Give the path of the host's gpu-runtime-hook in --nvidia-cdi-hook-path.",
            code="cdi.no-hook",
        )
    # The package and `install` have different places for it. With the host's root mounted, we can tell which.
    places = [os.path.abspath(launcher), "/usr/bin/gpu-runtime-hook", "/usr/local/bin/gpu-runtime-hook"]
    found = (place for place in places if os.path.lexists(under(state.settings.host_root, place)))
    return publish.hook_command([next(found, places[0])], state.host_settings, configured=None)
