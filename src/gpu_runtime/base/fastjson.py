"""JSON for the start path: the standard library's C parser and encoder, without its `json` package.

Importing `json` compiles regular expressions, which takes longer than parsing any real spec. `json`
itself words every error. It also stands in where Python lacks the private `_json`, or has changed it; a
test fails on such a Python, because starts would be slower.
"""

from __future__ import annotations

from gpu_runtime.base import limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SPACE = " \t\r\n"


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


class _Options:
    """What the C scanner reads from a json.JSONDecoder."""

    strict = True
    object_hook = object_pairs_hook = None
    parse_float = float
    parse_int = int
    parse_constant = staticmethod(_no_constant)


def has_too_many_values(data: bytes) -> bool:
    """Counts without parsing, because a parsed value can take fifty times the memory of its text."""
    return len(data) > limits.JSON_VALUES and sum(map(data.count, b",[{")) > limits.JSON_VALUES


def loads(data: bytes) -> Any:
    """Parses one JSON value of bounded depth, or raises ValueError.

    Bytes that are not UTF-8 pass through, since a container's environment may hold any.
    """
    if has_too_many_values(data):
        raise ValueError(f"it holds more than {limits.JSON_VALUES} values")
    text = data.decode("utf-8", "surrogateescape").removeprefix("\ufeff").rstrip(_SPACE)
    if not text:
        raise ValueError("it is empty")
    too_deep = ValueError(f"it is nested more than {limits.NESTING} levels deep")
    try:
        value = _parse(text)
    except RecursionError as error:
        raise too_deep from error
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(limits.NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return value
    raise too_deep


def _parse(text: str) -> Any:
    # Skipped and not stripped, so that an error names the right line.
    start = len(text) - len(text.lstrip(_SPACE))
    try:
        from _json import make_scanner

        value, end = make_scanner(_Options)(text, start)  # type: ignore[arg-type]
        if end == len(text):
            return value
    except (ImportError, TypeError, AttributeError):
        pass  # This Python has no such scanner.
    except (ValueError, StopIteration, SystemError):
        pass  # The text is not JSON. Some Pythons raise SystemError for that until `json` is imported.
    import json

    return json.loads(text, parse_constant=_no_constant)


def dumps(value: Any) -> bytes:
    """Writes a value as compact JSON in ASCII."""
    try:
        from _json import encode_basestring_ascii, make_encoder

        encode = make_encoder(None, str, encode_basestring_ascii, None, ":", ",", False, False, False)
    except (ImportError, TypeError):
        import json

        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    return "".join(encode(value, 0)).encode()
