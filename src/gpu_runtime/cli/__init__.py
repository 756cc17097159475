"""The commands. Each only parses its arguments and reports; the work is done below."""

import sys


def hide_interrupts() -> None:
    """Lets SIGINT end the process without a traceback. It still cleans up, and still dies of that signal."""
    show = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else show(kind, *rest)
