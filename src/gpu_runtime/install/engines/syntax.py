"""JSON and TOML: parsing with errors that name the line and the cause, and changing one key of a text."""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tomlkit
from tomlkit import items
from tomlkit.container import Container
from tomlkit.exceptions import ParseError, TOMLKitError

from gpu_runtime.install.engines import keypath
from gpu_runtime.install.engines.keypath import Key, Table


class Syntax(NamedTuple):
    name: str
    parse: Callable[[str], Table]
    """Raises ValueError."""
    with_value: Callable[[str, Key, Any], str]
    """Gives the text with that key set, or deleted for None. A table is set only where there is none."""


def newline_of(text: str) -> str:
    """Gives the line ending that most of the text has."""
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def _parse_json(text: str) -> Table:
    try:
        # dockerd takes an empty file for an empty object.
        data = json.loads(text if text.strip() else "{}", object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(_explain_json(text, error)) from error
    if not isinstance(data, dict):
        raise ValueError("the file must hold one object, in braces")
    return data


def _without_repeats(members: list[tuple[str, Any]]) -> Table:
    """Refuses a name that occurs twice, because writing the file again would drop one of its values."""
    table: Table = {}
    for name, value in members:
        if name in table:
            raise ValueError(f"{json.dumps(name)} is set twice in one object")
        table[name] = value
    return table


def _explain_json(text: str, error: json.JSONDecodeError) -> str:
    """Names the usual slips of a hand-edited file, which json reports only as "Expecting ..."."""
    before, rest, line = text[: error.pos].rstrip(), text[error.pos :], error.lineno
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        line, cause = before.count("\n") + 1, "a comma follows the last item"
    elif rest.startswith(("//", "/*", "#")):
        cause = "it has a comment, which JSON does not allow"
    elif rest.startswith(("'", "\u201c", "\u201d", "\u2018")):
        cause = 'strings need plain double quotes (")'
    elif rest[:1].isspace() and not rest[0].isascii():
        cause = f"it has the character U+{ord(rest[0]):04X} in place of a plain space"
    elif not rest:
        cause = "the file ends before its braces are closed"
    else:
        cause = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at column {error.colno}"
    return f"line {line}: {cause}"


def _json_with_value(text: str, key: Key, value: Any) -> str:
    """Writes the whole object again, in its own order, indentation and line endings."""
    data = _parse_json(text)
    first_member = re.match(r'\s*\{[^"]*\n([ \t]*)"', text)
    # An object on one line stays on one line.
    indent = first_member[1] if first_member else None if data and "\n" not in text.strip() else "    "
    written = json.dumps(keypath.with_value(data, key, value), indent=indent, ensure_ascii=False)
    ending = text[len(text.rstrip()) :] if text.strip() else newline_of(text)
    return written.replace("\n", newline_of(text)) + ending


def _parse_toml(text: str) -> Table:
    # tomlkit miscounts lines that end in CRLF.
    lines = text.replace("\r\n", "\n").split("\n")
    try:
        return tomlkit.parse("\n".join(lines)).unwrap()
    except TOMLKitError as error:
        cause = re.sub(r"\.?( at line \d+ col \d+)?$", "", str(error))
        if isinstance(error, ParseError) and "already exists" not in cause:
            line = error.line
        else:
            # It notices a repeated key only at the end of the table, so seek the shortest text that has it.
            line = bisect.bisect(range(len(lines)), False, key=lambda end: cause in _toml_error(lines[:end]))
        raise ValueError(f"line {line}: {cause[:1].lower()}{cause[1:]}") from error


def _toml_error(lines: list[str]) -> str:
    try:
        tomlkit.parse("\n".join(lines)).unwrap()
    except TOMLKitError as error:
        return str(error)
    return ""


class _Entry(NamedTuple):
    """A table or a value, where tomlkit holds it. A table that is spread over the file has several entries."""

    key: Key
    name: items.Key
    item: items.Item
    container: Container


def _entries(container: Container, prefix: Key = ()) -> Iterator[_Entry]:
    for name, item in container.body:
        if name is not None:
            yield _Entry((*prefix, name.key), name, item, container)
            if isinstance(item, items.Table):
                yield from _entries(item.value, (*prefix, name.key))


def _toml_with_value(text: str, key: Key, value: Any) -> str:
    """Changes one key, and leaves every other line as it is.

    tomlkit counts the comments above a header as the end of the table before. Assigning to its tables, or
    deleting from them, would therefore move or lose the operator's comments, so we place the lines ourselves.
    """
    newline = newline_of(text)
    lacks_newline = bool(text) and not text.endswith("\n")
    document = tomlkit.parse(text + newline * lacks_newline)
    entries = list(_entries(document))
    values = (entry for entry in entries if not isinstance(entry.item, items.Table))
    holder = next((entry for entry in values if keypath.starts_with(key, entry.key)), None)
    if holder and (value is not None or holder.key != key):
        _assign(holder, key[len(holder.key) :], value)
        text = document.as_string()
    elif value is None:
        text = _delete(document, entries, key)
    elif not isinstance(value, dict) and (table := _open_table(document, entries, key[:-1])) is not None:
        _insert(table, key[-1], value, newline)
        text = document.as_string()
    else:
        text = document.as_string() + (newline if text else "") + render_toml(key, value, newline)
    return text.removesuffix(newline) if lacks_newline else text


def render_toml(key: Key, value: Any, newline: str) -> str:
    """Spells one key as a document of its own, under the headers that it needs."""
    return tomlkit.dumps(keypath.with_value({}, key, value)).replace("\n", newline)


def _assign(holder: _Entry, inner_key: Key, value: Any) -> None:
    """Replaces the holder's value, or a key within it if it is an inline table."""
    if inner_key:
        inline = tomlkit.inline_table()
        inline.update(keypath.with_value(holder.item.unwrap(), inner_key, value))
        value = inline
    holder.container[holder.name] = value


def _open_table(document: Container, entries: list[_Entry], key: Key) -> Container | None:
    """Finds the part of a table that can take a value: under its header, or among its dotted keys."""
    for entry in entries:
        if entry.key != key or not isinstance(entry.item, items.Table):
            continue
        if entry.name.is_dotted() or not entry.item.is_super_table():
            return entry.item.value
    return None if key else document


def _insert(table: Container, name: str, value: Any, newline: str) -> None:
    """Adds a value after the table's last, with the same indentation."""
    item, position = tomlkit.item(value), 0
    item.trivia.trail = newline
    for after, (other_name, other) in enumerate(table.body, 1):
        if other_name is not None and not isinstance(other, items.Table | items.AoT):
            item.trivia.indent, position = other.trivia.indent, after
    table.body.insert(position, (tomlkit.key(name), item))


def _delete(document: Container, entries: list[_Entry], key: Key) -> str:
    """Deletes the lines of a value or a table, and the blank line above each header. Comment lines stay."""
    leaving = [entry for entry in entries if keypath.starts_with(entry.key, key)]
    # A header that only this value needed goes too, if the table's subtables still imply the table.
    if len(keypath.get(document.unwrap(), key[:-1])) > 1:
        leaving += [entry for entry in entries if entry.key == key[:-1] and _holds_only(entry.item, key[-1])]
    for entry in leaving:
        if isinstance(entry.item, items.Table):
            entry.item.trivia.indent = "\0"  # marks the header's line, since no TOML holds this character
        else:
            entry.container.remove(entry.name)
    return re.sub(r"(?m)(^\r?\n)?^\0.*\n", "", document.as_string())


def _holds_only(table: items.Item, name: str) -> bool:
    """Whether the header has no comment, and heads a paragraph with nothing but the value `name`."""
    if not isinstance(table, items.Table) or table.trivia.comment:
        return False
    body = table.value.body
    lines = [key and key.key for key, item in body if not isinstance(item, items.Whitespace | items.Table)]
    return lines == [name] and (len(body) == 1 or isinstance(body[1][1], items.Whitespace))


JSON = Syntax("JSON", _parse_json, _json_with_value)
TOML = Syntax("TOML", _parse_toml, _toml_with_value)
