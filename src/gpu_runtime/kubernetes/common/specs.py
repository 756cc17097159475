"""CDI specs as a service writes them: with the host's paths, though it may run in a container."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi import generate, publish
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import under
from gpu_runtime.node.model import Accelerator
from gpu_runtime.service import roots
from gpu_runtime.service.watcher import Inventory


def spec_dir(settings: Settings) -> str:
    if not settings.cdi_spec_dirs:
        raise Refusal("a CDI spec needs a directory, but cdi-spec-dirs is empty. Name one.")
    return settings.cdi_spec_dirs[-1]


def host_spec(
    inventory: Inventory, kind: str, devices: dict[str, list[Accelerator]], launcher: str
) -> generate.Document:
    if roots.is_granted(inventory.node):
        raise Refusal(
            "a CDI spec needs the driver's paths on the host, which this container cannot see. Mount the "
            "host's driver root on /driver-root and give --driver-root."
        )
    node = roots.on_host(inventory.node, inventory.settings, inventory.host_settings)
    hook = _hook_command(inventory, launcher)
    return generate.make_spec(node, inventory.host_settings, devices, hook, kind=kind)


def write_spec(path: str, spec: generate.Document) -> bool:
    """Whether the file changed."""
    return publish.write_spec(path, spec, "Make the last of cdi-spec-dirs writable for this service.")


def _hook_command(inventory: Inventory, launcher: str) -> list[str]:
    if inventory.settings.driver_root == inventory.host_settings.driver_root:
        config, program = find_config(), publish.hook_program(launcher)
        return publish.hook_command(
            program, inventory.host_settings, load_settings(config), publish.config_to_name(config)
        )
    if not launcher:
        raise Refusal(
            "a CDI spec names a hook on the host, which this container cannot look for. Give the path of the "
            "host's gpu-runtime-hook in --nvidia-cdi-hook-path."
        )
    # The package and `install` have different places for it. With the host's root mounted, we can tell which.
    places = [os.path.abspath(launcher), "/usr/bin/gpu-runtime-hook", "/usr/local/bin/gpu-runtime-hook"]
    found = (each for each in places if os.path.lexists(under(inventory.settings.host_root, each)))
    return publish.hook_command([next(found, places[0])], inventory.host_settings, configured=None)
