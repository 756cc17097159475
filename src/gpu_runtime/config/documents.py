"""Text and YAML as people save them, read within limits. Not for the start path: it imports PyYAML."""

from __future__ import annotations

import codecs
from typing import Any

import yaml

from gpu_runtime.base import limits

_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte order mark, as Windows editors write. Raises ValueError."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def pasting_damage(data: bytes) -> str | None:
    """What copying from a web page leaves behind. Parsers blame it on something else, often on another line."""
    for number, line in enumerate(data.decode("utf-8", "replace").split("\n"), 1):
        if line.startswith("```"):
            return f"line {number} is a Markdown code fence"
        if "\xa0" in line.partition("#")[0]:
            return f"line {number} has a no-break space, which looks like a space but is not one"
    return None


def load_yaml(data: bytes) -> Any:
    """One YAML document. Raises ValueError, with the line and the cause."""
    text = decode(data)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_events(yaml.parse(text, loader))
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        problem = ", ".join(filter(None, [error.context, error.problem]))
        content = "".join(text.split("\n")[line : line + 1])
        if content.lstrip(" ").startswith("\t") or content[column:].startswith("\t"):
            problem = "it has a tab, which YAML does not allow there; use spaces"
        raise ValueError(f"line {line + 1}: {problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    except (LookupError, AttributeError, TypeError, OverflowError):
        # PyYAML's constructors trust an explicit tag, as in `!!bool maybe`.
        raise ValueError("a value does not fit the type that its !! tag names") from None


def _check_events(events: Any) -> None:
    """Bounds depth and size as they would be with aliases expanded, and finds repeated keys."""
    anchors: dict[str, tuple[int, int, int]] = {}
    open_: list[_Collection] = []
    nodes = characters = 0
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionEndEvent):
            done = open_.pop()
            if done.anchor:
                anchors[done.anchor] = (
                    nodes - done.nodes_before,
                    characters - done.characters_before,
                    done.height,
                )
            if open_:
                open_[-1].height = max(open_[-1].height, done.height + 1)
            continue
        if not isinstance(event, yaml.NodeEvent):
            continue
        size, length, height = 1, 0, 0
        if isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in open_):
                raise ValueError(f"line {line}: an alias refers to something that contains it")
            size, length, height = anchors.get(event.anchor or "", (1, 0, 0))
        elif isinstance(event, yaml.ScalarEvent):
            _check_number(event, line)
            length = len(event.value)
            if event.anchor:
                anchors[event.anchor] = (1, length, 0)
        if open_:
            open_[-1].add(event, line, height)
        if isinstance(event, yaml.CollectionStartEvent):
            open_.append(_Collection(event, nodes, characters))
        nodes += size
        characters += length
        if nodes > limits.YAML_VALUES:
            raise _too_much(line, f"{limits.YAML_VALUES} values")
        if characters > limits.YAML_CHARACTERS:
            raise _too_much(line, f"{limits.YAML_CHARACTERS} characters")
        if len(open_) + height > limits.NESTING:
            raise ValueError(f"line {line}: it is nested more than {limits.NESTING} levels deep")


def _too_much(line: int, amount: str) -> ValueError:
    return ValueError(f"line {line}: it holds more than {amount}, with aliases expanded")


def _check_number(event: yaml.ScalarEvent, line: int) -> None:
    """PyYAML takes quadratic time over a number in base 60, such as 1:30:00."""
    if len(event.value) > limits.YAML_NUMBER_CHARACTERS and (
        event.tag in _NUMBER_TAGS or (event.implicit[0] and not event.value.strip("0123456789+-_:"))
    ):
        raise ValueError(f"line {line}: a number has more than {limits.YAML_NUMBER_CHARACTERS} characters")


class _Collection:
    def __init__(self, event: yaml.CollectionStartEvent, nodes_before: int, characters_before: int) -> None:
        self.anchor = event.anchor
        self.is_mapping = isinstance(event, yaml.MappingStartEvent)
        self.nodes_before = nodes_before
        self.characters_before = characters_before
        self.height = 1
        self.children = 0
        self.keys: dict[str, int] = {}

    def add(self, event: yaml.NodeEvent, line: int, height: int) -> None:
        # PyYAML would silently keep the last of two equal keys.
        if self.is_mapping and self.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:
                raise ValueError(
                    f"line {line}: {event.value} is already set on line {self.keys[event.value]}"
                )
            self.keys[event.value] = line
        self.children += 1
        self.height = max(self.height, height + 1)
