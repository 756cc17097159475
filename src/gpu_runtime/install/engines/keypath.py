"""Reaches into parsed JSON or TOML by a path of keys. None stands for a key that is absent."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

Key = tuple[str, ...]
Table = dict[str, Any]


def get(value: Any, key: Key) -> Any:
    for part in key:
        value = value.get(part) if isinstance(value, dict) else None
    return value


def with_value(table: Table | None, key: Key, value: Any) -> Table:
    """Copies the table with one key set, or deleted for None. Missing tables above it are made."""
    result = dict(table or {})
    if len(key) > 1:
        result[key[0]] = with_value(result.get(key[0]), key[1:], value)
    elif value is None:
        result.pop(key[0], None)
    else:
        result[key[0]] = value
    return result


def merged(tables: Iterable[Table]) -> Table:
    """Merges tables at every depth. Where two have the same key, the later value wins."""
    result: Table = {}
    for table in tables:
        for name, value in table.items():
            both = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = merged([result[name], value]) if both else value
    return result


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields every value that is not a table. Empty tables mean nothing to an engine, and yield nothing."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, (*key, name))
    elif value is not None:
        yield key, value


def starts_with(key: Key, prefix: Key) -> bool:
    return key[: len(prefix)] == prefix


def dotted(key: Key) -> str:
    """Spells a key as TOML does, for a message."""
    return ".".join(
        part if re.fullmatch("[A-Za-z0-9_-]+", part) else json.dumps(part, ensure_ascii=False) for part in key
    )
