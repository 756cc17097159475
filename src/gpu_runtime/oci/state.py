"""The state of a container, which a runtime writes to the stdin of each hook."""

from __future__ import annotations

import os
import sys

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.values import NamedTuple


class State(NamedTuple):
    container_id: str
    pid: int
    bundle: str
    """As the runtime gave it. `bundle_directory` corrects it."""
    root: str = ""
    """The rootfs, which only crun tells."""


def state_bytes() -> bytes:
    """Reads stdin to its end, or to just past the limit.

    Even a hook with no use for the state must call this: crun before 1.17 fails a container whose hook ends
    before the state has been written.
    """
    return sys.stdin.buffer.read(limits.SPEC_BYTES + 1) if sys.stdin and not os.isatty(0) else b""


def parse_state(data: bytes, *, needs_pid: bool = True) -> State:
    """Parses a state. Runtimes from before OCI 1.0 say `bundlePath` for `bundle`."""
    if len(data) > limits.SPEC_BYTES or fastjson.has_too_many_values(data):
        raise Refusal(
            f"the container's state is past the limit of {limits.SPEC_BYTES} bytes or {limits.JSON_VALUES} values",
            cure="Give the container fewer or shorter annotations.",
            code="request.no-state",
        )
    try:
        state = fastjson.loads(data)
    except ValueError:
        state = None
    if isinstance(state, dict):
        pid, bundle = state.get("pid") if needs_pid else 0, state.get("bundle", state.get("bundlePath"))
        if isinstance(pid, int) and isinstance(bundle, str):
            return State(str(state.get("id", "")), pid, bundle, str(state.get("root") or ""))
    raise Refusal(
        "stdin does not hold an OCI state, with `pid` and `bundle`",
        cure="This command is for a runtime to call.",
        code="request.no-state",
    )


def bundle_directory(reported: str) -> str:
    """Gives the bundle's directory, from the one that the state reports.

    crun reports its working directory, which becomes / as it makes the device nodes of a user namespace.
    Its command line still has the real one.
    """
    if reported != "/":
        return reported
    from gpu_runtime.linux.files import read_bytes
    from gpu_runtime.oci.cmdline import parse_call

    command = os.fsdecode(read_bytes(f"/proc/{os.getppid()}/cmdline")).split("\0")
    named = parse_call(command[1:]).bundle
    if not os.path.isabs(named):
        raise Refusal(
            "the runtime says that the container's bundle is /, as crun does for a user namespace with devices",
            cure="Give it --bundle with an absolute path.",
            code="request.bundle-unknown",
        )
    return named
