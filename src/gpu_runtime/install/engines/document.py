"""One configuration file: its bytes as they were saved, its data, and checked edits."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config import documents
from gpu_runtime.install.engines import tree
from gpu_runtime.install.engines.tree import Key, Table
from gpu_runtime.linux import files

MAX_BYTES = limits.MIB
_CODECS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_KINDS = {dict: "a table of keys", list: "a list", str: "a string", bool: "true or false", int: "a number"}


def read_file(path: str) -> bytes | None:
    try:
        return files.read_bytes(path, MAX_BYTES)
    except FileNotFoundError:
        return None
    except OSError as error:
        cure = "Run as root" if isinstance(error, PermissionError) else "Name the engine's configuration file"
        raise Refusal(f"cannot read {reason(error)}. {cure}.") from None


def newline_of(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def _encoding(saved: bytes) -> tuple[bytes, str]:
    return next((each for each in _CODECS.items() if saved.startswith(each[0])), (b"", "utf-8"))


def decode(saved: bytes) -> str:
    """Exactly, line endings and all, so that `encode_like` gives the same bytes. Raises ValueError."""
    mark, codec = _encoding(saved)
    try:
        return saved[len(mark) :].decode(codec)
    except UnicodeDecodeError as error:
        line = saved.count(b"\n", 0, len(mark) + error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text") from None


def encode_like(saved: bytes | None, text: str) -> bytes:
    mark, codec = _encoding(saved or b"")
    return mark + text.encode(codec)


class Document(NamedTuple):
    path: str
    syntax: ModuleType
    """`jsontext` or `tomltext`."""
    saved: bytes | None
    text: str
    data: Table

    def encoded(self) -> bytes:
        return encode_like(self.saved, self.text)

    def get(self, key: Key) -> Any:
        return tree.get(self.data, key)

    def expect(self, key: Key, kind: type) -> Any:
        """The value, or None. Refuses if it, or a table above it, is of another kind."""
        for length in range(1, len(key) + 1):
            value, wanted = self.get(key[:length]), kind if length == len(key) else dict
            if value is not None and type(value) is not wanted:
                raise Refusal(
                    f"in {self.path}, {tree.dotted(key[:length])} must be {_KINDS[wanted]}, but is "
                    f"{_KINDS.get(type(value), 'something else')}. Correct it, and try again."
                )
        return self.get(key)

    def with_value(self, key: Key, value: Any) -> Document:
        """None deletes. A table that is there already changes key by key, and so keeps its comments."""
        current = self.get(key)
        if current == value:
            return self
        if isinstance(current, dict) and isinstance(value, dict):
            document = self
            for name in {**value, **current}:
                document = document.with_value((*key, name), value.get(name))
            return document
        if value is None:
            text = self.syntax.delete(self.text, key)
        else:
            text = self.syntax.set_value(self.text, key, value, newline_of(self.text))
        try:
            data = self.syntax.parse(text)
        except ValueError:
            data = None
        if data is None or _meaning(data) != _meaning(tree.with_value(self.data, key, value)):
            raise Refusal(
                f"cannot change {tree.dotted(key)} in {self.path} without disturbing the rest, so the file "
                "was left alone. Edit it by hand, after the examples in gpu-runtime's config/ directory."
            )
        return self._replace(text=text, data=data)


def _meaning(data: Table) -> dict[Key, str]:
    return {key: repr(value) for key, value in tree.leaves(data)}


def parse_document(path: str, syntax: ModuleType, saved: bytes | None) -> Document:
    try:
        text = decode(saved or b"")
        return Document(path, syntax, saved, text, syntax.parse(text))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        cause = documents.pasting_damage(saved or b"") or cause
        raise Refusal(
            f"{path} is not valid {syntax.NAME}: {cause}. It was left alone. Correct it, and try again."
        ) from None


def load_document(path: str, syntax: ModuleType) -> Document:
    """A missing file is an empty document."""
    return parse_document(path, syntax, read_file(path))


def merged_data(layers: Iterable[Document]) -> Table:
    return tree.merged(layer.data for layer in layers)
