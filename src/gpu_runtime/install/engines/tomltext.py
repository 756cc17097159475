"""Sets and deletes keys of a TOML document in its text, a statement at a time.

tomlkit reads the document and spells the values, but does not place them: it holds the comments above a
header as part of the table before, so that deleting our table would take the operator's words with it.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from gpu_runtime.install.engines import tree
from gpu_runtime.install.engines.tree import Key, Table

NAME = "TOML"
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*|[\w.-]+|\S|\n''',
    re.DOTALL,
)


class _Statement(NamedTuple):
    """A header, or a key with its value. `start` and `end` take in whole lines."""

    table: Key
    key: Key
    start: int
    end: int
    value: tuple[int, int] | None


def parse(text: str) -> Table:
    """Raises ValueError, with the line and the cause."""
    try:
        return tomlkit.parse(text).unwrap()
    except TOMLKitError as error:
        cause = re.sub(r" at line \d+ col \d+$", "", str(error)).rstrip(".")
        line = _faulty_line(text, error)
        raise ValueError(f"line {line}: {cause[:1].lower()}{cause[1:]}") from None


def _faulty_line(text: str, error: TOMLKitError) -> int:
    """tomlkit notices a repeated key only at the end of its table, and miscounts lines that end in CRLF."""
    lines = _logical_lines(text)
    low, high = 0, len(lines) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            tomlkit.parse(text[: lines[middle][1]]).unwrap()
            low = middle + 1
        except TOMLKitError:
            high = middle
    if lines:
        return text.count("\n", 0, lines[low][0]) + 1
    return error.line if isinstance(error, ParseError) else 1


def _logical_lines(text: str) -> list[tuple[int, int, list[re.Match[str]]]]:
    """The start, the end and the tokens of each statement."""
    lines = []
    tokens: list[re.Match[str]] = []
    start = depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] == "\n" and depth <= 0:
            if tokens:
                lines.append((start, token.end(), tokens))
            start, tokens = token.end(), []
        elif token[0][0] not in "#\n":
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            tokens.append(token)
    return [*lines, (start, len(text), tokens)] if tokens else lines


def _statements(text: str) -> list[_Statement]:
    statements = []
    table: Key = ()
    for start, end, tokens in _logical_lines(text):
        words = [token[0] for token in tokens]
        if words[0] == "[":
            table = _key([word for word in words if word not in ("[", "]")])
            statements.append(_Statement(table, table, start, end, None))
        else:
            equals = words.index("=")
            value = (tokens[equals + 1].start(), tokens[-1].end())
            statements.append(_Statement(table, table + _key(words[:equals]), start, end, value))
    return statements


def _key(words: list[str]) -> Key:
    parts: list[str] = []
    for word in words:
        parts += [tomlkit.value(word).unwrap()] if word[0] in "\"'" else filter(None, word.split("."))
    return tuple(parts)


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{tree.dotted((name,))} = {_spelled(inner)}" for name, inner in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return str(tomlkit.item(value).as_string())


def render_table(key: Key, table: Table, indent: str = "", step: str = "  ") -> list[str]:
    values = {name: value for name, value in table.items() if not isinstance(value, dict)}
    lines = [f"{indent}[{tree.dotted(key)}]"]
    lines += [f"{indent}{step}{tree.dotted((name,))} = {_spelled(value)}" for name, value in values.items()]
    for name, inner in table.items():
        if name not in values:
            lines += render_table((*key, name), inner, indent + step if indent else "", step)
    return lines


def _indent(text: str, statement: _Statement) -> str:
    line = text[statement.start : statement.end]
    return line[: len(line) - len(line.lstrip())]


def _insert(text: str, position: int, lines: list[str], newline: str) -> str:
    if position and text[position - 1] != "\n":
        return text + "".join(newline + line for line in lines)
    return text[:position] + "".join(line + newline for line in lines) + text[position:]


def _in_value(text: str, statements: list[_Statement], key: Key, value: Any) -> str | None:
    """The edited text, if one statement's value is `key` or an inline table around it."""
    for each in statements:
        if each.value and tree.starts_with(key, each.key) and (value is not None or key != each.key):
            start, end = each.value
            if key != each.key:
                value = tree.with_value(parse(f"v = {text[start:end]}")["v"], key[len(each.key) :], value)
            spelled = _spelled(value)
            if text[start] == "'" and re.fullmatch(r'"[^\'\\]*"', spelled):
                spelled = f"'{spelled[1:-1]}'"
            return text[:start] + spelled + text[end:]
    return None


def set_value(text: str, key: Key, value: Any, newline: str) -> str:
    """A table can be set only where there is none."""
    statements = _statements(text)
    edited = _in_value(text, statements, key, value)
    if edited is not None:
        return edited

    parent = key[:-1]
    # A table that dotted keys define cannot be opened again with a header.
    beside = [
        each
        for each in statements
        if each.table == parent or (len(each.table) < len(parent) and tree.starts_with(each.key, parent))
    ]
    has_header = any(each.table == parent for each in beside)
    if not parent or (beside and not (has_header and isinstance(value, dict))):
        last = beside[-1] if beside else None
        table = last.table if last else ()
        indent = _indent(text, last) if last else ""
        if last and not last.value:
            indent += _step(text, statements)
        line = f"{indent}{tree.dotted(key[len(table) :])} = {_spelled(value)}"
        return _insert(text, last.end if last else 0, [line], newline)

    key, table_value = (key, value) if isinstance(value, dict) else (parent, {key[-1]: value})
    position, indent = _place_for_table(text, statements, key)
    lines = render_table(key, table_value, indent, _step(text, statements))
    if position and any(tree.starts_with(each.table, key) for each in statements):
        return _insert(text, position, [*lines, ""], newline)
    return _insert(text, position, ["", *lines] if position else lines, newline)


def _step(text: str, statements: list[_Statement]) -> str:
    """How much further than its header the file indents a key."""
    for header, first in zip(statements, statements[1:], strict=False):  # noqa: RUF007
        if first.value and not header.value:
            return _indent(text, first).removeprefix(_indent(text, header))
    return "  "


def _place_for_table(text: str, statements: list[_Statement], key: Key) -> tuple[int, str]:
    """Before its own subtables, or else after its nearest relatives; and the indent that they have."""
    headers = [each for each in statements if not each.value]
    child = next((each for each in headers if tree.starts_with(each.table, key)), None)
    if child:
        return child.start, _indent(text, child)
    for length in range(len(key) - 1, 0, -1):
        family = [each for each in headers if tree.starts_with(each.table, key[:length])]
        if family:
            end = max(each.end for each in statements if each.table == family[-1].table)
            # Keys that are commented out must stay in their own table.
            comments = re.match(r"(?:[ \t]*#.*\n)+(?=[ \t\r]*(?:\n|\Z))", text[end:])
            end += comments.end() if comments else 0
            model = next((each for each in family if len(each.table) == len(key)), family[0])
            indent = _indent(text, model)
            return end, indent + _step(text, statements) if indent and len(model.table) < len(key) else indent
    return len(text), ""


def delete(text: str, key: Key) -> str:
    """Comments on lines of their own stay."""
    statements = _statements(text)
    edited = _in_value(text, statements, key, None)
    if edited is not None:
        return edited
    for header, only, child in zip(statements, statements[1:], statements[2:], strict=False):
        if only.key == key and _opens_only_for(text, header, only, child):
            return text[: header.start] + text[child.start :]
    ends_in_newline = text.endswith("\n")
    for each in reversed(statements):
        if tree.starts_with(each.key, key):
            before, after = text[: each.start], text[each.end :]
            if not each.value:
                before = re.sub(r"(?<=\n)\r?\n\Z", "", before)
            text = before + after
    return text if ends_in_newline else re.sub(r"\r?\n\Z", "", text)


def _opens_only_for(text: str, header: _Statement, only: _Statement, child: _Statement) -> bool:
    """The shape that `set_value` gives to a table which was merely implied by its subtables."""
    return (
        (bool(header.value), bool(only.value), bool(child.value)) == (False, True, False)
        and tree.starts_with(child.table, header.table)
        and header.end == only.start
        and text[header.start : header.end].rstrip().endswith("]")
        and text[only.end : child.start] in ("\n", "\r\n")
    )
