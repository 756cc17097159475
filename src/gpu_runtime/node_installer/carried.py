"""A copy of this program, its Python and its C library that runs on any host, whatever that has of its own.

    bin/python3            a script, which runs the next through the loader in lib/system
    bin/python3.real
    bin/gpu-runtime-ctl
    lib/python3.N/         the standard library, with our packages in site-packages
    lib/system/

The libraries are named on the loader's command line, and not in a variable, so runc and ldconfig inherit nothing.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from gpu_runtime import __version__
from gpu_runtime.linux import files, machine
from gpu_runtime.linux.python import import_path, python_command

PYTHON = "bin/python3"
CTL = "bin/gpu-runtime-ctl"
_STDLIB = f"lib/python{sysconfig.get_python_version()}"
_PACKAGES = f"{_STDLIB}/site-packages"
_SYSTEM = "lib/system"
_LOADER = f"{_SYSTEM}/{os.path.basename(machine.GLIBC_LOADER)}"
_UNUSED = {"site-packages", "dist-packages", "test", "ensurepip", "idlelib", "tkinter", "pydoc_data"}
_NAME = re.compile(r"gpu-runtime-[\w.]+-[0-9a-f]{16}")


class CarriedPython:
    """The files of the running Python. `name` changes with any of them, so an upgrade never edits a copy in use."""

    def __init__(self) -> None:
        self._sources = dict(_python_files())
        self._sources |= _system_libraries(self._sources.values())
        digest = hashlib.sha256()
        for target, source in sorted(self._sources.items()):
            digest.update(os.fsencode(target) + hashlib.sha256(source.read_bytes()).digest())
        self.name = f"gpu-runtime-{__version__}-{digest.hexdigest()[:16]}"

    def copy_to(self, root: str, directory: str) -> None:
        """Makes the copy at the host's path `directory`, which this process sees below `root`.

        It writes only the files that are missing or differ, so it also mends a copy after a power cut.
        """
        place = Path(files.under(root, directory))
        for target, source in self._sources.items():
            # Bytecode is valid only while its source keeps its time.
            status = source.stat()
            mode = 0o755 if status.st_mode & 0o100 else 0o644
            _put(place / target, source.read_bytes(), mode, status.st_mtime_ns)
        python = f"{directory}/{PYTHON}"
        loader = [f"{directory}/{_LOADER}", "--library-path", f"{directory}/{_SYSTEM}", "--argv0", python]
        ctl = command_in(directory, "gpu_runtime.cli.ctl")
        for target, words in ((PYTHON, [*loader, f"{python}.real"]), (CTL, ctl)):
            _put(place / target, os.fsencode(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'), 0o755)


def command_in(directory: str, module: str) -> list[str]:
    """Gives the command that runs a module's `main` under the copy in `directory`."""
    return [f"{directory}/{PYTHON}", *python_command(module)[1:-1], f"{directory}/{_PACKAGES}"]


def remove_copies(install_dir: str, keep: Collection[str] = ()) -> None:
    """Removes the copies in a directory, but for those that hold one of the paths in `keep`. Nothing else goes."""
    for name in filter(_NAME.fullmatch, files.list_names(install_dir)):
        copy = os.path.join(install_dir, name)
        if not any(files.is_within(path, copy) for path in keep):
            shutil.rmtree(copy)


def _python_files() -> Iterator[tuple[str, Path]]:
    yield f"{PYTHON}.real", Path(sys.executable)
    trees = {sysconfig.get_path("stdlib"): _STDLIB} | dict.fromkeys(import_path().split(":"), _PACKAGES)
    for top, target in trees.items():
        for directory, subdirectories, names in os.walk(top):
            if directory == top and target == _STDLIB:
                subdirectories[:] = set(subdirectories) - _UNUSED
            paths = (Path(directory, name) for name in names)
            yield from ((f"{target}/{path.relative_to(top)}", path) for path in paths if path.is_file())


def _system_libraries(sources: Collection[Path]) -> dict[str, Path]:
    """Asks the loader what the interpreter and its modules need, as ldd does."""
    found: dict[str, Path] = {}
    for program in (Path(sys.executable), *(path for path in sources if path.suffix == ".so")):
        listing = subprocess.run(
            [machine.GLIBC_LOADER, program.resolve()],
            env={"LD_TRACE_LOADED_OBJECTS": "1"},
            capture_output=True,
            text=True,
        ).stdout
        found |= {name: Path(path) for name, path in re.findall(r"(?m)^\t([^/\s]+) => (/.*) \(0x", listing)}
    # The host's NVML is loaded into this Python, and must not bring parts of another C library with it.
    found |= {name: found["libc.so.6"].with_name(name) for name in machine.GLIBC_PARTS}
    libraries = {f"{_SYSTEM}/{name}": path for name, path in found.items() if path.exists()}
    return libraries | {_LOADER: Path(machine.GLIBC_LOADER)}


def _put(path: Path, data: bytes, mode: int, mtime_ns: int | None = None) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace_file(str(path), data, mode, mtime_ns=mtime_ns)
