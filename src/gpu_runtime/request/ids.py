"""The names that a request can give a GPU or a MIG device."""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.versions import is_number
from gpu_runtime.request.model import DeviceId

ALL = DeviceId("all", "all")

_HEX = frozenset("0123456789abcdef")


def split_list(text: str, source: str) -> list[str]:
    """Splits a list at its commas, dropping spaces and empty items."""
    if text.count(",") >= limits.REQUEST_ITEMS:
        raise Refusal(
            f"{source} has more than {limits.REQUEST_ITEMS} items, which is the limit",
            cure="Shorten it.",
            code="request.too-long",
        )
    return [item for item in map(str.strip, text.split(",")) if item]


def parse_ids(items: list[str], source: str) -> tuple[DeviceId, ...] | None:
    """Reads the items of a device list, dropping repeats. Gives None for no request at all, and no ids for `none`."""
    lowered = [item.lower() for item in items]
    if not items or "void" in lowered:
        return None
    for word in lowered:
        if word in ("all", "none"):
            return (ALL,) if word == "all" else ()
    ids: dict[str, DeviceId] = {}
    for item in items:
        key = id_key(item)
        if key is None:
            raise Refusal(
                f"{source} asks for {quoted(item)}, which is not a GPU's name",
                cure="Use all, none, an index (0), a MIG index (0:1), a full UUID (GPU-... or MIG-...) or a PCI "
                "address. See `gpu-runtime-ctl list`.",
                code="request.bad-id",
            )
        ids.setdefault(key, DeviceId(item, key))
    return tuple(ids.values())


def id_key(text: str) -> str | None:
    """Gives the canonical spelling of a UUID, an index or a PCI address, and None for any other text."""
    if not text.isascii() or not text.isprintable() or len(text) > 128:
        return None
    text = text.lower()
    if text.startswith(("gpu-", "mig-")):
        return None if ":" in text else text
    parts = text.split(":")
    if len(parts) <= 2 and all(is_number(part) for part in parts):
        return ":".join(str(int(part)) for part in parts)
    if len(parts) == 3:
        device, _, function = parts[2].partition(".")
        fields = [parts[0], parts[1], device, function or "0"]
        if all(field and _HEX.issuperset(field) for field in fields):
            return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(field, 16) for field in fields))
    return None
