"""Where a container's device list comes from. The first source with anything in it wins; they never merge."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.ids import split_list
from gpu_runtime.request.model import AMD, NVIDIA, RequestInput

VISIBLE_DEVICES = NVIDIA.variable
MOUNT_DIR = "/var/run/nvidia-container-devices"
# Swarm names a variable after each kind of generic resource that a task has reserved.
_SWARM_PREFIX = "DOCKER_RESOURCE_"


class DeviceList(NamedTuple):
    """The devices that a container names, before they are told apart into ids and CDI names."""

    source: str
    """Where they came from, in words that can start a sentence."""
    items: list[str]
    from_mounts: bool = False
    was_withheld: bool = False
    """Whether the list is empty only because the container may not ask by its environment."""


def is_legacy_image(env: dict[str, str]) -> bool:
    """Whether the image is older than the NVIDIA_* variables. In those, CUDA_VERSION alone asks for every GPU."""
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def trusts_environment(given: RequestInput, settings: Settings) -> bool:
    """Whether this container may ask by its variables, which its image can set as well as its engine."""
    return given.privileged or settings.accept_env_when_unprivileged


def mounted_names(given: RequestInput, settings: Settings) -> list[str]:
    """Lists the names that are asked for by mounting /dev/null under MOUNT_DIR, which an image cannot do."""
    if not settings.accept_volume_mounts:
        return []
    paths = [
        os.path.normpath(path) for source, path in given.mounts if os.path.normpath(source) == "/dev/null"
    ]
    return [path.removeprefix(MOUNT_DIR + "/") for path in paths if path.startswith(MOUNT_DIR + "/")]


def find_device_list(given: RequestInput, settings: Settings, warnings: list[str]) -> DeviceList:
    """Takes the list from the container's mounts, or else from its environment."""
    mounted = [name for name in mounted_names(given, settings) if not name.startswith("imex/")]
    if mounted:
        return DeviceList(f"a mount under {MOUNT_DIR}", mounted, from_mounts=True)

    is_trusted = trusts_environment(given, settings)
    # --gpus vouches only for its own variable. An image could set one of Swarm's, which would come first.
    swarm_variables = settings.swarm_variables if is_trusted or not given.has_gpus_flag else ()
    swarm_variables = tuple(name for name in swarm_variables if not _is_amds(name))
    source, items = _from_environment(given.env, swarm_variables)
    if not items or "void" in map(str.lower, items):
        return DeviceList(source, [])
    if not is_trusted and given.has_gpus_flag and not settings.accept_engine_requests:
        raise Refusal(
            f"--gpus asks for {quoted(','.join(items))}, but requests.accept-env-when-unprivileged is false, and "
            "the container lacks CAP_SYS_ADMIN",
            cure="Set requests.accept-engine-requests to true, or ask with --device nvidia.com/gpu=ID.",
            code="request.engine-request-not-accepted",
        )
    if not is_trusted and not given.has_gpus_flag:
        warnings.append(
            f"{source} is ignored, and the container gets no GPU: it lacks CAP_SYS_ADMIN, "
            "and requests.accept-env-when-unprivileged is false."
        )
        return DeviceList(source, [], was_withheld=True)
    if MOUNT_DIR in items and not settings.accept_volume_mounts:
        raise Refusal(
            f"{source} says that the GPUs are named by volume mounts, which this node does not accept",
            cure="Set requests.accept-volume-mounts to true, or the device plugin's deviceListStrategy to envvar.",
            code="request.mounts-not-accepted",
        )
    if not any(name in given.env for name in swarm_variables):
        warnings += _unheeded_swarm_variables(given.env, source, settings)
    return DeviceList(source, [item for item in items if item != MOUNT_DIR])


def _unheeded_swarm_variables(env: dict[str, str], source: str, settings: Settings) -> list[str]:
    """Warns that Swarm has chosen a task's GPUs in a variable that we were not told to read."""
    return [
        f"{quoted(name)} is ignored, so the task gets what {source} asks for, and not what Swarm reserved. "
        "Add that name to requests.swarm-variables."
        for name in env
        if name.startswith(_SWARM_PREFIX)
        and name not in settings.swarm_variables
        and ("GPU" in name or env[name].startswith(("GPU-", "MIG-")))
    ][:1]


def _from_environment(env: dict[str, str], swarm_variables: tuple[str, ...]) -> tuple[str, list[str]]:
    """Gives the variable that counts, and its items. Swarm's variables come before NVIDIA_VISIBLE_DEVICES."""
    present = [name for name in swarm_variables if name in env]
    if present:
        return " and ".join(present), [item for name in present for item in split_list(env[name], name)]
    if VISIBLE_DEVICES not in env and is_legacy_image(env):
        return f"CUDA_VERSION, with no {VISIBLE_DEVICES},", ["all"]
    return VISIBLE_DEVICES, split_list(env.get(VISIBLE_DEVICES, ""), VISIBLE_DEVICES)


def _is_amds(variable: str) -> bool:
    return AMD.name in variable.replace("-", "_").split("_")


def amd_variables(env: dict[str, str], settings: Settings) -> list[str]:
    """Lists the variables that ask for AMD's GPUs. Swarm's, which have AMD in their names, come before the usual."""
    from_swarm = [name for name in settings.swarm_variables if _is_amds(name) and name in env]
    return from_swarm or ([AMD.variable] if AMD.variable in env else [])


def request_markers(settings: Settings) -> list[str]:
    """Lists the words that, under these settings, also mark a request. The launcher greps a spec for them.

    The launcher knows AMD's variable by itself. It is here for those that an older release wrote.
    """
    return [*settings.swarm_variables, *settings.cdi_annotation_prefixes, AMD.variable]
