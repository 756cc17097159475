"""Layouts: the file of NVIDIA's mig-parted, and the names that its stock file has. Pure.

The format is that of api/spec/v1 in NVIDIA/mig-parted.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from voluptuous import Required

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, listed, quoted
from gpu_runtime.config.documents import load_yaml
from gpu_runtime.config.validation import (
    Fault,
    all_of,
    boolean,
    check,
    did_you_mean,
    integer,
    list_of,
    must_be,
    one_of,
    rule,
    table,
)
from gpu_runtime.node.mig.model import Partitioning, Profile, Wanted

_DEVICE_NAME = re.compile(r"(?:([1-9])c\.)?(([1-9])g\.[0-9]{1,4}gb(?:[+-][a-z0-9.,+-]{1,32})?)")
_STOCK_NAME = re.compile(r"all-([1-9]g\.[0-9]{1,4}gb)(?:([.-])([a-z0-9.]{1,32}))?")
_PCI_IDS = re.compile(r"0x[0-9a-f]{1,8}(:0x[0-9a-f]{1,8})?", re.IGNORECASE)

Devices = Mapping[str, int] | Callable[[Partitioning], Mapping[str, int]]
"""Counts by name. Those of a stock layout depend on the GPU's profiles."""


class Entry(NamedTuple):
    """What a layout says of some GPUs."""

    enabled: bool
    devices: Devices
    indices: tuple[int, ...] | None = None
    """None is all that have MIG."""
    pci_ids: tuple[tuple[int, ...], ...] = ()
    """If there are any, only GPUs whose ids begin with one of them."""

    def may_select(self, index: int) -> bool:
        return self.indices is None or index in self.indices

    def selects(self, index: int, gpu: Partitioning) -> bool:
        is_of_model = not self.pci_ids or any(gpu.pci_ids[: len(ids)] == ids for ids in self.pci_ids)
        return self.may_select(index) and is_of_model

    def wanted_of(self, gpu: Partitioning) -> Wanted:
        return Wanted(self.enabled, dict(self.devices(gpu) if callable(self.devices) else self.devices))


class Layout(NamedTuple):
    """One of `mig-configs`. Of the entries that select a GPU, the last counts."""

    name: str
    entries: tuple[Entry, ...]


def device_counts(value: object) -> dict[str, int]:
    """Validates `mig-devices`. 3c.3g.40gb is another spelling of 3g.40gb."""
    if not isinstance(value, dict):
        raise must_be('profiles with their counts, such as "1g.10gb": 7', value)
    counts = Counter[str]()
    for name, count in value.items():
        if not (found := _DEVICE_NAME.fullmatch(str(name))):
            raise Fault(f"has {quoted(str(name))}, which is not a profile such as 1g.10gb or 1c.3g.40gb")
        try:
            counts[found[2] if found[1] == found[3] else name] += integer(0, limits.MIG_DEVICE_COUNT)(count)
        except Fault as fault:
            raise Fault(f"has {name}, whose count {fault.msg}") from None
    return dict(+counts)


def _indices(value: object) -> tuple[int, ...] | None:
    if value == "all":
        return None
    if not isinstance(value, list) or not all(type(index) is int and index >= 0 for index in value):
        raise must_be("all, or a list of GPU indices such as [0, 1]", value)
    return tuple(value)


def _pci_ids(value: object) -> tuple[tuple[int, ...], ...]:
    items = value if isinstance(value, list) else [value] if value not in (None, "") else []
    # Without quotes, YAML reads 0x233010DE as a number.
    texts = [hex(item) if type(item) is int else str(item) for item in items]
    if not all(map(_PCI_IDS.fullmatch, texts)):
        raise must_be('PCI device and vendor ids such as "0x233010DE", or a list of them', value)
    return tuple(tuple(int(part, 16) for part in text.split(":")) for text in texts)


def _entry(fields: dict[str, Any]) -> Entry:
    enabled, devices = fields["mig-enabled"], fields.get("mig-devices")
    if enabled and devices is None:
        raise Fault("has mig-enabled: true, and so needs mig-devices; {} asks for none")
    if devices and not enabled:
        raise Fault("has mig-devices, but mig-enabled is false")
    return Entry(enabled, devices or {}, fields["devices"], fields.get("device-filter", ()))


_ENTRY = table(
    {
        Required("devices"): _indices,
        "device-filter": _pci_ids,
        Required("mig-enabled"): boolean,
        "mig-devices": lambda value: None if value is None else device_counts(value),
    }
)
_ENTRIES = all_of(list_of(all_of(_ENTRY, _entry)), rule("a list of one entry or more", bool))
_NAMED = rule("a section with one layout or more", lambda value: isinstance(value, dict) and value)
_FILE = table({Required("version"): one_of("v1"), Required("mig-configs"): _NAMED})


def parse_layouts(data: bytes, source: str) -> dict[str, Layout]:
    """Reads a whole file, in YAML or JSON. `source` is its name in a refusal."""
    try:
        if len(data) > limits.MIG_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {limits.MIG_FILE_BYTES} bytes")
        layouts = {}
        for key, entries in check(load_yaml(data), _FILE)["mig-configs"].items():
            name = str(key)
            if not name.isprintable():
                raise ValueError(f"the name {quoted(name)} has a control character")
            layouts[name] = Layout(name, tuple(check(entries, _ENTRIES, f"mig-configs.{name}")))
    except ValueError as error:
        cure = "Correct it. `gpu-runtime-ctl mig export` prints such a file."
        raise Refusal(f"{source}: {error}", cure=cure, code="configuration.bad-mig-file") from error
    return layouts


def choose_layout(layouts: Mapping[str, Layout], name: str, source: str) -> Layout:
    """Picks a layout from a file. With no name, the file must have only one."""
    if name in layouts or (not name and len(layouts) == 1):
        return layouts[name or next(iter(layouts))]
    cause = f"{source} has no layout {quoted(name)}" if name else f"{source} has several layouts"
    close = did_you_mean(name, layouts) if name else ""
    cure = f"Name one of: {listed(layouts, 12)}."
    raise Refusal(cause + close, cure=cure, code="configuration.unknown-mig-layout")


def stock_layout(name: str) -> Layout:
    """Makes one of the layouts that NVIDIA's stock file has, from its name alone. It suits any model of GPU."""
    if name in ("all-disabled", "all-enabled"):
        return Layout(name, (Entry(name == "all-enabled", {}),))
    if name == "all-balanced":
        return Layout(name, (Entry(True, _balanced),))
    if not (found := _STOCK_NAME.fullmatch(name)):
        raise Refusal(
            f"there is no stock MIG layout {quoted(name)}",
            cure="Name all-disabled, all-enabled, all-balanced or all-PROFILE, or give a file of layouts.",
            code="configuration.unknown-mig-layout",
        )
    # A label's value cannot hold a plus sign.
    profile = found[1] + (found[2] or "").replace(".", "+") + (found[3] or "")

    def as_many_as_fit(gpu: Partitioning) -> dict[str, int]:
        return {profile: next((known.most for known in gpu.profiles if known.name == profile), 1)}

    return Layout(name, (Entry(True, as_many_as_fit),))


def _balanced(gpu: Partitioning) -> dict[str, int]:
    """Gives two of the smallest 1g, a 2g and a 3g. A GPU of four slices has no 3g, and no room for one."""

    def plain(slices: int) -> list[Profile]:
        found = (one for one in gpu.profiles if one.slices == slices and one.name.endswith("gb"))
        return sorted(found, key=lambda profile: profile.memory)[:1]

    return {profile.name: count for slices, count in ((1, 2), (2, 1), (3, 1)) for profile in plain(slices)}


def export_layout(name: str, gpus: Mapping[int, Partitioning], *, is_whole_node: bool) -> dict[str, Any]:
    """Gives a file with one layout, which the GPUs now have. Those that are alike share an entry."""
    groups: dict[str, dict[str, Any]] = {}
    for index, gpu in gpus.items():
        if gpu.capable:
            devices = {"mig-devices": gpu.devices} if gpu.enabled else {}
            entry = {"devices": [], "mig-enabled": gpu.enabled, **devices}
            groups.setdefault(str(Wanted(gpu.enabled, gpu.devices)), entry)["devices"].append(index)
    entries = list(groups.values()) or [{"devices": "all", "mig-enabled": False}]
    if len(entries) == 1 and is_whole_node:
        entries[0]["devices"] = "all"
    return {"version": "v1", "mig-configs": {name: entries}}
