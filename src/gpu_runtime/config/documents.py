"""The one reader of text and of YAML, within limits. Not for a warm start: it imports PyYAML."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, field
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


def pasting_damage(data: bytes) -> str | None:  # TRANSITIONAL
    return None


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's safe loader, without YAML 1.1's numbers in base 60: `1:0` is a MIG device, and not 60."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](self, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def load_yaml(source: bytes | str) -> Any:
    """Parses one YAML document. Raises ValueError, with the line and the cause."""
    text = decode(source) if isinstance(source, bytes) else source
    try:
        _check_events(yaml.parse(text, _Loader))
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


@dataclass
class _Collection:
    """A list or a mapping whose end has not been reached."""

    start: yaml.CollectionStartEvent
    values_before: int
    characters_before: int
    height: int = 1
    children: int = 0
    key_lines: dict[str, int] = field(default_factory=dict)

    def add(self, event: yaml.NodeEvent, line: int, height: int) -> None:
        """Counts a child, and refuses a repeated key, of which PyYAML would silently keep the last."""
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        if is_key and isinstance(event, yaml.ScalarEvent):
            if earlier := self.key_lines.get(event.value):
                raise LineError(line, f"{event.value} is already set on line {earlier}")
            self.key_lines[event.value] = line
        self.children += 1
        self.height = max(self.height, height + 1)


def _check_events(events: Iterable[Any]) -> None:
    """Bounds a document's depth and size as they would be with aliases expanded, before any is built."""
    anchors: dict[str | None, tuple[int, int, int]] = {}  # the values, characters and height of each
    parents: list[_Collection] = []
    values = characters = 0
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionEndEvent):
            ended = parents.pop()
            size, length = values - ended.values_before, characters - ended.characters_before
            anchors[ended.start.anchor] = size, length, ended.height
            if parents:
                parents[-1].height = max(parents[-1].height, ended.height + 1)
        if not isinstance(event, yaml.NodeEvent):
            continue
        size, length, height = 1, 0, 0
        if isinstance(event, yaml.AliasEvent):
            if any(parent.start.anchor == event.anchor for parent in parents):
                raise LineError(line, "an alias refers to something that contains it")
            size, length, height = anchors.get(event.anchor, (1, 0, 0))
        elif isinstance(event, yaml.ScalarEvent):
            length = len(event.value)
            anchors[event.anchor] = 1, length, 0
        if parents:
            parents[-1].add(event, line, height)
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append(_Collection(event, values, characters))
        values += size
        characters += length
        if values > limits.YAML_VALUES:
            raise _too_much(line, f"{limits.YAML_VALUES} values")
        if characters > limits.YAML_CHARACTERS:
            raise _too_much(line, f"{limits.YAML_CHARACTERS} characters")
        if len(parents) + height > limits.NESTING:
            raise LineError(line, f"it is nested more than {limits.NESTING} levels deep")


def _too_much(line: int, amount: str) -> LineError:
    return LineError(line, f"it holds more than {amount}, with aliases expanded")
