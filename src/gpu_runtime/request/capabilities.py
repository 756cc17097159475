"""NVIDIA_DRIVER_CAPABILITIES: which parts of the driver a container gets."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config.settings import CAPABILITIES, Settings
from gpu_runtime.request.ids import split_list
from gpu_runtime.request.model import Request
from gpu_runtime.request.sources import is_legacy_image

VARIABLE = "NVIDIA_DRIVER_CAPABILITIES"
# Charts set this to cancel an image's value, as they do for NVIDIA_VISIBLE_DEVICES.
_UNSET = "void"


def is_only_utility(value: str) -> bool:
    """Whether the variable asks for no more than a monitor needs, whatever `grant-all-capabilities` adds."""
    return {name.strip() for name in value.lower().split(",")} - {"", _UNSET} == {"utility"}


def only_monitors(request: Request, env: dict[str, str]) -> bool:
    """Whether the container asks only to look at its GPUs. It then holds none of them."""
    return request.capabilities == {"utility"} or is_only_utility(env.get(VARIABLE, ""))


def read_capabilities(env: dict[str, str], settings: Settings) -> frozenset[str]:
    """Gives the capabilities that the container asks for. With none named, that is compute and utility."""
    allowed = frozenset(settings.allowed_capabilities)
    value = env.get(VARIABLE, _UNSET).lower()
    if settings.grant_all_capabilities or (value.strip() == _UNSET and is_legacy_image(env)):
        return allowed
    names = [name for name in split_list(value, VARIABLE) if name != _UNSET]
    if not names:
        return allowed & {"compute", "utility"}
    if "all" in names:
        return allowed
    for name in names:
        if name not in CAPABILITIES:
            raise Refusal(
                f"{VARIABLE} asks for {quoted(name)}, which is not a capability",
                cure=f"Use all, or any of {', '.join(CAPABILITIES)}.",
                code="request.unknown-capability",
            )
        if name not in allowed:
            raise Refusal(
                f"{VARIABLE} asks for {name}, but this node allows only {', '.join(sorted(allowed)) or 'none'}",
                cure="Leave it out, or add it to requests.allowed-capabilities.",
                code="request.capability-forbidden",
            )
    return frozenset(names)
