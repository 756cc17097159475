"""What a command or a service does with an exception that has reached it."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, reason

DEBUG_VARIABLE = "GPU_RUNTIME_DEBUG"


def wants_tracebacks() -> bool:
    """Whether GPU_RUNTIME_DEBUG=1 is in our own environment. A container's has no say."""
    return os.environ.get(DEBUG_VARIABLE) == "1"


def as_refusal(error: Exception) -> Refusal:
    """Turns any exception into a Refusal to show, after printing its traceback if that is wanted.

    Whatever is neither a Refusal nor an error of the operating system is reported as our own fault.
    """
    if wants_tracebacks():
        import traceback

        traceback.print_exception(error)
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OSError):
        cure = f"If the cause is not plain, run it again with {DEBUG_VARIABLE}=1."
        return Refusal(reason(error), cure=cure, code="internal.system-error")
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else ""
    cause = f"internal error{place}: {type(error).__name__}: {reason(error)}"
    if isinstance(error, ImportError):
        return Refusal(cause, cure="Reinstall gpu-runtime.", code="internal.broken-installation")
    cure = f"Please report this as a bug, with the traceback that {DEBUG_VARIABLE}=1 prints."
    return Refusal(cause, cure=cure, code="internal.bug")
