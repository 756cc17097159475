"""Requests for CDI devices, which have names of the form vendor/class=name."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.ids import id_key, split_list
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.sources import DeviceList

# NVIDIA's toolkit makes devices of this kind up on the spot, so such a name is just an id.
_ID_PREFIX = "runtime.nvidia.com/gpu="
_GPU_PREFIX = "nvidia.com/gpu="


def is_nvidias(name: str) -> bool:
    """Whether the name's vendor is nvidia.com or a domain below it."""
    return ("." + name.partition("/")[0]).endswith(".nvidia.com")


def annotated_names(given: RequestInput, settings: Settings) -> list[str]:
    """Lists the CDI names in the annotations that `cdi-annotation-prefixes` selects."""
    keys = sorted(key for key in given.annotations if key.startswith(settings.cdi_annotation_prefixes))
    return [
        name for key in keys for name in split_list(given.annotations[key], f"the annotation {quoted(key)}")
    ]


def split_cdi_names(device_list: DeviceList, settings: Settings) -> tuple[list[str], list[str]]:
    """Splits a device list into plain ids and CDI names.

    An image can set its own environment, so that may name only the kinds in `cdi-allowed-kinds`. A mount
    can come only from the engine, and may name any.
    """
    items = list(map(_mounted_name, device_list.items)) if device_list.from_mounts else device_list.items
    items = [item.removeprefix(_ID_PREFIX) for item in items]
    names = [item for item in items if "=" in item]
    if not names:
        return items, []
    if mistyped := next((name for name in names if name.lower().startswith("any=")), None):
        cause = f"{device_list.source} asks for {quoted(mistyped)}, but `any` takes its count after a colon"
        raise Refusal(cause, cure="Use any, or any:2 for two GPUs.", code="request.bad-any")
    allowed = settings.cdi_allowed_kinds
    forbidden = [kind for name in names if (kind := name.partition("=")[0]) not in allowed]
    if forbidden and not device_list.from_mounts and "*" not in allowed:
        raise Refusal(
            f"{device_list.source} names a CDI device of the kind {quoted(forbidden[0])}, but a container's "
            f"environment may name only {', '.join(allowed) or 'plain ids'}",
            cure="Ask the engine for the device (--device), or add the kind to cdi-allowed-kinds.",
            code="request.cdi-kind-forbidden",
        )
    if len(names) < len(items):
        # Beside plain ids, a GPU's CDI name is read as its id, so that the container gets one grant and one driver.
        items = [_as_id(item) for item in items if item != f"{_GPU_PREFIX}none"]
    return [item for item in items if "=" not in item], [item for item in items if "=" in item]


def _as_id(name: str) -> str:
    """Reads nvidia.com/gpu=0 as 0, and leaves any other name as it is."""
    device = name.removeprefix(_GPU_PREFIX)
    return device if "=" not in device and (device == "all" or id_key(device)) else name


def _mounted_name(path: str) -> str:
    """Reads both cdi/vendor/class/name and cdi/vendor/class=name as vendor/class=name."""
    if not path.startswith("cdi/"):
        return path
    name = path.removeprefix("cdi/")
    return name if "=" in name else "=".join(name.rsplit("/", 1))
