"""Reads one spec file."""

from __future__ import annotations

from typing import Any

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import reason
from gpu_runtime.cdi.schema import check_spec
from gpu_runtime.config import documents
from gpu_runtime.linux.files import read_bytes


def read_spec(path: str) -> dict[str, Any]:
    """Raises ValueError, whatever is wrong."""
    try:
        data = read_bytes(path, limits.CDI_SPEC_BYTES)
    except OSError as error:
        raise ValueError(error.strerror or reason(error)) from None
    # Engines read both kinds of file as YAML, of which JSON is a part.
    try:
        document = fastjson.loads(documents.decode(data).encode())
    except ValueError as error:
        try:
            document = documents.load_yaml(data)
        except ValueError:
            if path.endswith(".json"):
                raise ValueError(f"it is not valid JSON: {error}") from None
            raise
    return check_spec(document)
