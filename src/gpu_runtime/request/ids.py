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
    if any(word.partition(":")[0] == "any" for word in lowered):
        return (_parse_any(lowered, source),)
    ids: dict[str, DeviceId] = {}
    for item in items:
        key = id_key(item)
        if key is None:
            raise Refusal(
                f"{source} asks for {quoted(item)}, which is not a GPU's name",
                cure="Use all, any, none, an index (0), a MIG index (0:1), a full UUID (GPU-... or MIG-...) or a PCI "
                "address. See `gpu-runtime-ctl list`.",
                code="request.bad-id",
            )
        ids.setdefault(key, DeviceId(item, key))
    return tuple(ids.values())


def any_of(count: int) -> DeviceId:
    return DeviceId("any" if count == 1 else f"any:{count}", "any")


def cannot_choose(asked: str) -> Refusal:
    """Words the refusal of `any` where a fixed set of GPUs is needed."""
    return Refusal(
        f"{asked}, but a CDI spec or a listing is static, and cannot choose a free GPU",
        cure="Name a GPU, or start the container with NVIDIA_VISIBLE_DEVICES=any or `--gpus device=any`.",
        code="devices.cannot-choose",
    )


def _parse_any(words: list[str], source: str) -> DeviceId:
    """Reads `any` and `any:N`. Several add up, as in Compose's `device_ids: [any, any]`."""
    counts = ["1" if word == "any" else word[4:] if word.startswith("any:") else "" for word in words]
    if not all(is_number(count) and 0 < int(count) <= limits.REQUEST_ITEMS for count in counts):
        raise Refusal(
            f"{source} asks for {quoted(','.join(words))}, but `any` takes only a count, from 1 to "
            f"{limits.REQUEST_ITEMS}, and goes with no GPU's name",
            cure="Use any, or any:2 for two GPUs.",
            code="request.bad-any",
        )
    return any_of(sum(map(int, counts)))


def id_key(text: str) -> str | None:
    """Gives the canonical spelling of a UUID, an index or a PCI address, and None for any other text."""
    if not text.isascii() or not text.isprintable() or len(text) > 128:
        return None
    text = text.lower()
    if text.startswith(("gpu-", "mig-")):
        return None if ":" in text else text
    if list(map(len, text.split("-"))) == [8, 4, 4, 4, 12] and _HEX.issuperset(text.replace("-", "")):
        return text  # Orin's UUID has no prefix.
    parts = text.split(":")
    if len(parts) <= 2 and all(is_number(part) for part in parts):
        return ":".join(str(int(part)) for part in parts)
    if len(parts) == 3:
        device, _, function = parts[2].partition(".")
        fields = [parts[0], parts[1], device, function or "0"]
        if all(field and _HEX.issuperset(field) for field in fields):
            return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(field, 16) for field in fields))
    return None
