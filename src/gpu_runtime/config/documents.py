"""The one reader of text and of YAML, within limits. Not for a warm start: it imports PyYAML."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any

import yaml

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted


class LineError(ValueError):
    """A fault at a known line of a document, counted from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


def decode(data: bytes) -> str:
    """Reads UTF-8, with or without a byte order mark, and leaves line endings alone. Raises ValueError."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text


def decode_configuration(data: bytes) -> str:
    """Reads a configuration file of ours as text whose lines end in LF. Raises ValueError.

    Version 1 of that format allows UTF-16 too, where a byte order mark declares it. No other input does.
    """
    declares_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = decode(data.decode("utf-16").encode() if declares_utf16 else data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's safe loader, without YAML 1.1's numbers in base 60: `1:0` is a MIG device, and not 60."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](self, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
# No format that we read has dates, and Go's reader leaves these two kinds of scalar as text.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":timestamp", ":value"))]
    for first, resolvers in _Loader.yaml_implicit_resolvers.items()
}


def load_yaml(source: bytes | str) -> Any:
    """Parses one YAML document. Raises ValueError, with the line and the cause."""
    text = decode(source) if isinstance(source, bytes) else source
    try:
        events = yaml.parse(text, _Loader)
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                _measure(event, events, anchors={}, depth=0)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from error
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from error
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML's constructors trust an explicit tag, as in `!!bool maybe`.
        raise ValueError("a value does not fit the type that its !! tag names") from error


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    """Words PyYAML's error, at the line that caused it."""
    lines = [*text.splitlines(), "", ""]
    mark = error.problem_mark or error.context_mark
    line, column = (mark.line, mark.column) if mark else (0, 0)
    if lines[line].lstrip(" ").startswith("\t") or lines[line][column:].startswith("\t"):
        return LineError(line + 1, "it has a tab, which YAML does not allow there; use spaces")
    if isinstance(error, yaml.scanner.ScannerError) and error.context_mark:
        line = error.context_mark.line  # The scanner reads on past a missing colon or an open quote.
    problem = ", ".join(filter(None, [error.context, error.problem]))
    problem += in_line(text, line + 1)
    if line and not error.context:
        # A line that is no `key: value` is read as plain text, and the parser stumbles only on the next.
        problem += f", after {quoted(lines[line - 1])}"
    return LineError(line + 1, problem)


def in_line(text: str, number: int) -> str:
    """Gives ", in 'LINE'" to end a parser's message. Its escapes show characters that cannot be seen."""
    line = "".join(text.splitlines()[number - 1 : number])
    return f", in {quoted(line)}" if line else ""


_Size = tuple[int, int, int]
"""A node's values, characters and levels, as they would be with aliases expanded."""


def _measure(start: Any, events: Iterator[Any], anchors: dict[str | None, _Size | None], depth: int) -> _Size:
    """Reads the events of one node, and refuses it if it is too large or too deep, before anything is built.

    It also refuses a repeated key, of which PyYAML would silently keep the last. `anchors` has None for a
    node whose end has not been reached.
    """
    if isinstance(start, yaml.AliasEvent):
        if (size := anchors.get(start.anchor, (1, 0, 0))) is None:
            raise LineError(_line_of(start), "an alias refers to something that contains it")
        return size
    if isinstance(start, yaml.ScalarEvent):
        size = _within_limits((1, len(start.value), 0), depth, start)
    else:
        anchors[start.anchor] = None
        size, key_lines = _within_limits((1, 0, 1), depth, start), dict[str, int]()
        for position, child in enumerate(events):
            if isinstance(child, yaml.CollectionEndEvent):
                break
            is_key = isinstance(start, yaml.MappingStartEvent) and position % 2 == 0
            if is_key and isinstance(child, yaml.ScalarEvent):
                if earlier := key_lines.get(child.value):
                    raise LineError(_line_of(child), f"{child.value} is already set on line {earlier}")
                key_lines[child.value] = _line_of(child)
            values, characters, levels = _measure(child, events, anchors, depth + 1)
            size = _within_limits(
                (size[0] + values, size[1] + characters, max(size[2], levels + 1)), depth, child
            )
    anchors[start.anchor] = size
    return size


def _within_limits(size: _Size, depth: int, event: Any) -> _Size:
    values, characters, levels = size
    if values > limits.YAML_VALUES:
        raise _too_much(event, f"{limits.YAML_VALUES} values")
    if characters > limits.YAML_CHARACTERS:
        raise _too_much(event, f"{limits.YAML_CHARACTERS} characters")
    if depth + levels > limits.NESTING:
        raise LineError(_line_of(event), f"it is nested more than {limits.NESTING} levels deep")
    return size


def _too_much(event: Any, amount: str) -> LineError:
    return LineError(_line_of(event), f"it holds more than {amount}, with aliases expanded")


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
