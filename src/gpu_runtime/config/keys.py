"""The types that a setting can have, and KEYS, which is the table in `settings.py` as a parser needs it."""

from __future__ import annotations

import os
import sys
from typing import Annotated, NamedTuple, get_args, get_type_hints

from gpu_runtime.base import limits
from gpu_runtime.config.settings import CAPABILITIES, Settings
from gpu_runtime.config.validation import (
    Validator,
    all_of,
    boolean,
    list_of,
    matching,
    must_be,
    name,
    one_of,
    rule,
)

FORMAT_VERSION = 1
# RFC 1123's label, as Kubernetes asks of a namespace and a container. A DaemonSet's name may have several.
DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def _path(value: object, wanted: str = "an absolute path") -> str:
    if not isinstance(value, str) or not value.startswith("/") or not value.isprintable():
        raise must_be(wanted, value)
    return "/" + os.path.normpath(value).lstrip("/")


def _path_or_none(value: object) -> str:
    is_off = value is False or value in (None, "", "none", "/dev/null")
    return "" if is_off else _path(value, "an absolute path, or none")


def _program(value: str) -> str:
    return _path(value) if "/" in name(value) else value


def _tuple_of(item: Validator) -> Validator:
    """Accepts a list, or one item by itself."""
    items = list_of(item, limits.REQUEST_ITEMS)
    return lambda value: (item(value),) if isinstance(value, str) else tuple(items(value))


_seconds = rule(
    "a number of seconds, above 0 and at most 3600",
    lambda value: type(value) in (int, float) and 0 < value <= 3600,
)

_workload = matching(
    rf"{DNS_LABEL}/[a-z0-9]([-.a-z0-9]{{0,251}}[a-z0-9])?(/{DNS_LABEL})?",
    "NAMESPACE/DAEMONSET or NAMESPACE/DAEMONSET/CONTAINER, in lower case and with no wildcard",
)

# Each is the type that Settings holds, with the validator that makes it from what the file says.
Switch = Annotated[bool, boolean]
SwitchOrWarn = Annotated[
    bool | str, rule("true, false or warn", lambda value: type(value) is bool or value == "warn")
]
Seconds = Annotated[float, _seconds]
Path = Annotated[str, _path]
PathOrNone = Annotated[str, _path_or_none]
Paths = Annotated[tuple[str, ...], _tuple_of(_path)]
Names = Annotated[tuple[str, ...], _tuple_of(name)]
Workloads = Annotated[tuple[str, ...], _tuple_of(_workload)]
Programs = Annotated[tuple[str, ...], all_of(rule("a list of at least one item", bool), _tuple_of(_program))]
Capabilities = Annotated[tuple[str, ...], _tuple_of(one_of(*CAPABILITIES))]
LinkerCache = Annotated[str, one_of("auto", "ldconfig", "merge")]
FeaturePolicy = Annotated[str, one_of("allow", "ignore", "refuse")]
SharingPolicy = Annotated[str, one_of("shared", "exclusive")]
AllocationPolicy = Annotated[str, one_of("warn", "enforce", "ignore")]


class Key(NamedTuple):
    """The field of Settings that a key sets, and the validator of its value."""

    field: str
    validator: Validator


def _read_table() -> dict[str, Key]:
    """Evaluates the annotations of Settings. Each flattens to `Annotated[type, validator, key]`."""
    names = {"Annotated": Annotated, "keys": sys.modules[__name__]}
    table = {}
    for field, annotation in get_type_hints(Settings, names, names, include_extras=True).items():
        _, validator, key = get_args(annotation)
        table[key] = Key(field, validator)
    return table


KEYS = _read_table()
