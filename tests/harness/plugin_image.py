"""A stand-in for the image of packaging/Containerfile, made from this Python, since the tests have no registry."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import tomlkit
from packaging.requirements import Requirement

from tests.harness import REPOSITORY, images

_PREFIX = "/opt/gpu-runtime"
# Most of a Python installation's size.
_UNUSED = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "test", "config-3*", "ensurepip", "idlelib", "lib2to3", "pydoc_data"),
    *("tkinter", "_tkinter*", "_test*", "*.opt-?.pyc"),
)


def build_plugin_image(image, root):
    """`image` with Python, gpu-runtime[kubernetes], and its commands on PATH."""
    images.copy_image(image, root)
    interpreter = os.path.realpath(sys.executable)
    _copy(interpreter, root / interpreter[1:])
    stdlib = os.path.realpath(sysconfig.get_path("stdlib"))
    shutil.copytree(stdlib, root / stdlib[1:], ignore=_UNUSED, ignore_dangling_symlinks=True)

    prefix = root / _PREFIX[1:]
    venv.create(prefix, symlinks=True)
    (prefix / "bin/interpreter").symlink_to(interpreter)
    (packages,) = prefix.glob("lib/python*/site-packages")
    shutil.copytree(REPOSITORY / "src/gpu_runtime", packages / "gpu_runtime")
    shutil.copytree(REPOSITORY / "hooks", packages / "gpu_runtime/_hooks")
    for distribution in _dependencies("gpu-runtime", "kubernetes"):
        for file in distribution.files:
            if ".." not in file.parts and file.locate().exists():
                _copy(file.locate(), packages / file)

    _add_libraries(root, [interpreter, *root.glob(f"{stdlib[1:]}/lib-dynload/*.so"), *packages.rglob("*.so")])
    for name, value in tomlkit.parse((REPOSITORY / "pyproject.toml").read_text())["project"][
        "scripts"
    ].items():
        entry = importlib.metadata.EntryPoint(name, value, "console_scripts")
        script = root / "usr/bin" / name
        script.write_text(
            f"#!{_PREFIX}/bin/interpreter\nfrom {entry.module} import {entry.attr}\nraise SystemExit({entry.attr}())\n"
        )
        script.chmod(0o755)
    return root


def _dependencies(name, extra=""):
    """Only what is declared, so that the plugin fails here if it imports anything else."""
    for needed in map(Requirement, importlib.metadata.requires(name) or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            yield importlib.metadata.distribution(needed.name)
            yield from _dependencies(needed.name)


def _add_libraries(root, programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for library in map(Path, set(re.findall(r"=> (/\S+)", listing))):
        _copy(library, root / images.LIBRARY_DIRECTORY[1:] / library.name)
    images.update_linker_cache(root)


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)
