"""Finds programs on the host, and tells our own launchers from other programs."""

from __future__ import annotations

import os

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
LAUNCHER_MARK = b"# gpu-runtime launcher"


def find_programs(name: str, directories: tuple[str, ...] = ()) -> list[str]:
    """Lists the executables of that name in `directories`, or else along PATH and then SYSTEM_PATH.

    A relative directory is skipped, because the working directory is often a bundle.
    """
    if "/" in name:
        candidates = [name]
    else:
        searched = directories or (*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH)
        candidates = [os.path.join(place, name) for place in dict.fromkeys(searched) if place.startswith("/")]
    return [path for path in candidates if os.access(path, os.X_OK) and os.path.isfile(path)]


def is_ours(path: str) -> bool:
    """Whether the file is one of our launchers or entry points, under any name, or a script that calls one."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(4096)
    except OSError:
        return False
    if not head.startswith(b"#!"):
        return False
    lines = [line for line in head.splitlines() if not line.lstrip().startswith(b"#")]
    words = (os.fsdecode(word.strip(b"\"'")) for line in lines for word in line.split())
    calls_us = any(os.path.basename(word) == "gpu-runtime" and not os.path.isdir(word) for word in words)
    return calls_us or LAUNCHER_MARK in head or b"gpu_runtime.cli" in head
