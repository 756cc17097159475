"""Makes the probe container's rootfs from the host's own programs, so that it needs no image and no compiler."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics import cuda_probe
from gpu_runtime.linux import machine

_PROGRAMS = ("sh", "ls")
_MODULES = "usr/lib/python"
# The shell's words that run `cuda_probe.py` in a rootfs that has it.
CUDA_PROBE = f"PYTHONHOME=/usr PYTHONPATH=/{_MODULES} python3 -X utf8 -BS /{_MODULES}/cuda_probe.py"
# Prints the file of each module that the program imports. Some Pythons start with the two further codecs.
_LIST_MODULES = """
import sys, encodings.ascii, encodings.latin_1
exec(open(sys.argv[1]).read(), {"__name__": "listed"})
import json
print(json.dumps({name: getattr(module, "__file__", None) for name, module in sys.modules.items()}))
"""


def make_rootfs(rootfs: Path) -> Path:
    """Makes a rootfs with a shell and `ls`."""
    for name in _PROGRAMS:
        program = shutil.which(name)
        if program is None or shutil.which("ldd") is None:
            raise Refusal(
                f"the probe container is made from the host's {name} with ldd, which are not both on PATH",
                cure="Install them, or add their directory to PATH.",
                code="command.no-probe-programs",
            )
        copy_in(program, rootfs / "usr/bin" / name)
        _copy_libraries(rootfs, [program])
    return rootfs


def add_cuda_probe(rootfs: Path) -> None:
    """Adds `cuda_probe.py`, with this Python and just the modules that it needs."""
    python = os.path.realpath(sys.executable)
    command = [python, "-X", "utf8", "-IBS", "-c", _LIST_MODULES, cuda_probe.__file__]
    modules = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    files = {name: Path(file) for name, file in modules.items() if file and os.path.isfile(file)}
    for name, file in files.items():
        packages = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
        copy_in(file, rootfs.joinpath(_MODULES, *packages, file.name))
    copy_in(cuda_probe.__file__, rootfs / _MODULES / "cuda_probe.py")
    copy_in(python, rootfs / "usr/bin/python3")
    if os.path.exists(f"{python}.real"):
        # The node installer's Python is a script, which names the interpreter and its libraries by their paths.
        copy_in("/bin/sh", rootfs / "bin/sh")
        for file in (Path(f"{python}.real"), *Path(python).parents[1].glob("lib/system/*")):
            copy_in(file, rootfs / file.relative_to("/"))
        return
    _copy_libraries(rootfs, [python, *(str(file) for file in files.values() if file.suffix == ".so")])


def copy_in(source: str | Path, target: Path) -> None:
    """Copies a file, for every user of the container to read and run."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)


def _copy_libraries(rootfs: Path, programs: Iterable[str]) -> None:
    """Copies the libraries that ldd says the programs need.

    They go beside libc, since the container has none of the host's means of finding them anywhere else.
    """
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    by_name = {name: Path(path) for name, path in re.findall(r"(?m)^\t([^/\s]+) => (/.*) \(0x", listing)}
    libc_dir = by_name["libc.so.6"].parent if "libc.so.6" in by_name else Path("/lib")
    by_name |= {part: libc_dir / part for part in machine.GLIBC_PARTS}
    copies = {libc_dir / name: path for name, path in by_name.items()}
    # The loader is needed by its path. So is the libpython of some builds, as $ORIGIN/../lib/NAME.
    for path in map(Path, [*re.findall(r"(?m)^\t(/.*?)(?: => .*)? \(0x", listing), machine.GLIBC_LOADER]):
        copies[Path("/usr/lib", path.name) if ".." in path.parts else path] = path
    for target, source in copies.items():
        if source.exists():
            copy_in(source, rootfs / target.relative_to("/"))
