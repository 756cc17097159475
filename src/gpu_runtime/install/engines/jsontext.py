"""Sets and deletes members of a JSON object in its text, so that the rest keeps its layout."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from gpu_runtime.install.engines import tree
from gpu_runtime.install.engines.tree import Key, Table

NAME = "JSON"
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    name: str
    start: int
    value: int
    end: int


def parse(text: str) -> Table:
    """Raises ValueError, with the line and the cause. dockerd takes an empty file for an empty object."""
    start = _skip(text, 0)
    if start == len(text):
        return {}
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(_explain(text, error)) from None
    if not isinstance(data, dict):
        raise ValueError(f"line {_line(text, start)}: the file must hold one object, in braces")
    _check_object(text, start)
    return data


def _explain(text: str, error: json.JSONDecodeError) -> str:
    before, rest = text[: error.pos].rstrip(), text[error.pos :]
    if before.endswith(",") and rest.startswith(("}", "]")):
        return f"line {_line(text, len(before))}: a comma follows the last item"
    if "trailing comma" in error.msg:
        cause = "a comma follows the last item"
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
    return f"line {error.lineno}: {cause}"


def _check_object(text: str, start: int) -> None:
    """Of two equal names we would edit one, and the engine might heed the other."""
    seen: dict[str, int] = {}
    for member in _members(text, start)[0]:
        if member.name in seen:
            raise ValueError(
                f"line {_line(text, member.start)}: {json.dumps(member.name)} "
                f"is already set on line {_line(text, seen[member.name])}"
            )
        seen[member.name] = member.start
        if text[member.value] == "{":
            _check_object(text, member.value)


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _skip(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _members(text: str, start: int) -> tuple[list[_Member], int]:
    """Those of the object that opens at `start`, and where it closes."""
    members = []
    position = _skip(text, start + 1)
    while text[position] != "}":
        name, after_name = _DECODER.raw_decode(text, position)
        value = _skip(text, _skip(text, after_name) + 1)
        end = _DECODER.raw_decode(text, value)[1]
        members.append(_Member(name, position, value, end))
        position = _skip(text, end)
        if text[position] == ",":
            position = _skip(text, position + 1)
    return members, position


def _indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]


def set_value(text: str, key: Key, value: Any, newline: str) -> str:
    if not text.strip():
        text = "{}" + newline
    start = _skip(text, 0)
    top = _members(text, start)[0]
    one_line = bool(top) and "\n" not in text.strip()
    step = (_indent_at(text, top[0].start) if top else "") or "    "

    def render(rest: Key, indent: str) -> str:
        rendered = json.dumps(tree.nested(rest, value), indent=None if one_line else step)
        return rendered.replace("\n", newline + indent)

    while True:
        members, close = _members(text, start)
        name, key = key[0], key[1:]
        found = next((each for each in members if each.name == name), None)
        if found is None:
            break
        if not key or text[found.value] != "{":
            return text[: found.value] + render(key, _indent_at(text, found.start)) + text[found.end :]
        start = found.value

    if members:
        last = members[-1]
        gap = text[len(text[: last.start].rstrip()) : last.start]
        addition = f",{gap or ' '}{json.dumps(name)}: {render(key, _indent_at(text, last.start))}"
        return text[: last.end] + addition + text[last.end :]
    outer = _indent_at(text, start)
    member = f"{json.dumps(name)}: {render(key, outer + step)}"
    body = member if one_line else f"{newline}{outer}{step}{member}{newline}{outer}"
    return text[: start + 1] + body + text[close:]


def delete(text: str, key: Key) -> str:
    """`key` must be there."""
    inner = _skip(text, 0)
    for name in key:
        start = inner
        members, close = _members(text, start)
        index = [each.name for each in members].index(name)
        inner = members[index].value
    if index:
        return text[: members[index - 1].end] + text[members[index].end :]
    if len(members) > 1:
        return text[: members[0].start] + text[members[1].start :]
    return text[: start + 1] + text[close:]
