"""Waiting for something to happen in another process. Tests never sleep for a fixed time."""

import time

from tests.harness import PATIENCE_SECONDS

_INTERVAL_SECONDS = 0.02


def wait_for(condition, explain=lambda: "the condition never held", *, interval=_INTERVAL_SECONDS):
    """Call `condition()` until it gives a true value, and return that. If none comes, fail with `explain()`.

    A condition that is costly, such as one that starts a process, should have a longer `interval`.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(interval)
    return value


def wait_for_value(look, expected):
    """Wait until `look()` equals `expected`. A failure shows both."""
    wait_for(lambda: look() == expected, lambda: f"it is {look()!r}, and never became {expected!r}")
