"""Starts this installation's Python so that nothing in the environment or the working directory can steer it."""

from __future__ import annotations

import os
import sys

import gpu_runtime


def import_path() -> str:
    """Gives the directories of this package and its dependencies, which `-S` would leave out."""
    own = os.path.dirname(os.path.dirname(os.path.abspath(gpu_runtime.__file__)))
    inherited = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    return ":".join(dict.fromkeys([own, *inherited]))


def python_command(module: str) -> list[str]:
    """Gives the command that runs a module's `main`. Further arguments become its `sys.argv[1:]`."""
    code = f"import sys;sys.path+=sys.argv.pop(1).split(':');from {module} import main;main()"
    return [sys.executable, "-I", "-S", "-c", code, import_path()]
