"""The commands of NVIDIA's toolkit, for the programs and scripts that call them. Each translates onto our own code."""

from __future__ import annotations

from gpu_runtime import __version__

# Scripts compare it, so it is the release whose command lines we take. The commit line says who we are.
COMPATIBLE_VERSION = "1.20.0"
COMMIT = f"gpu-runtime-{__version__}"


def banner(title: str) -> str:
    return f"{title} version {COMPATIBLE_VERSION}\ncommit: {COMMIT}"
