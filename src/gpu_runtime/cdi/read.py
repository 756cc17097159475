"""Reads one CDI spec file."""

from __future__ import annotations

from typing import Any

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import reason
from gpu_runtime.cdi.schema import check_spec
from gpu_runtime.config import documents
from gpu_runtime.linux.files import read_bytes


def read_spec(path: str) -> dict[str, Any]:
    """Gives the checked spec in a file. Raises ValueError, whatever is wrong."""
    try:
        text = documents.decode(read_bytes(path, limits.CDI_SPEC_BYTES))
    except OSError as error:
        raise ValueError(error.strerror or reason(error)) from error
    # Engines read both kinds of file as YAML, of which JSON is a part. JSON's own parser is far faster.
    try:
        document = fastjson.loads(text.encode())
    except ValueError as json_error:
        try:
            document = documents.load_yaml(text)
        except ValueError:
            if path.endswith(".json"):
                place = documents.in_line(text, getattr(json_error, "lineno", 0))
                raise ValueError(f"it is not valid JSON: {json_error}{place}") from json_error
            raise
    return check_spec(document)
