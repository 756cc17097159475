"""Warnings about conditions that last."""

# TRANSITIONAL: this file. Use service.process.Notices.
from __future__ import annotations

from collections.abc import Iterable

import structlog


class Notices:
    """Logs each once, for as long as it lasts."""

    def __init__(self) -> None:
        self._said: list[str] = []

    def say(self, messages: Iterable[str]) -> None:
        current = list(dict.fromkeys(filter(None, messages)))
        for message in current:
            if message not in self._said:
                structlog.get_logger().warning("warning", message=message)
        self._said = current
