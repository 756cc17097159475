"""Compiles the modules that a start may import into the one file that `launch.Archive` reads.

The file is a cache, like the others in `__pycache__`. It has a magic number, each module's code and then the
index in `marshal`'s format, and last the index's offset and the file's size in four bytes each.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import marshal
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from gpu_runtime.cli.launch import ARCHIVE, ARCHIVE_MAGIC, PACKAGE, Archive, Index
from gpu_runtime.linux import files

_PACKAGES = ("base", "linux", "config", "request", "node", "plan", "oci", "cdi", "container", "start")
_COMMANDS = ("cli/wrapper.py", "cli/hook.py")


def write_archive(path: str = ARCHIVE, package: str = PACKAGE) -> None:
    """Writes the archive, unless it is up to date. Without one a start is only slower, so nothing is raised."""
    sources = _sources(Path(package))
    with contextlib.suppress(OSError, SyntaxError):
        if all(map(Archive(path, package).is_current, sources)):
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.access(os.path.dirname(path), os.W_OK):
            files.replace_file(path, _encode(package, sources), durable=True)


def _sources(package: Path) -> dict[str, str]:
    """Gives the path in the package of each module, by its name."""
    found = (path.relative_to(package) for name in _PACKAGES for path in (package / name).rglob("*.py"))
    return {
        "gpu_runtime." + source.removesuffix(".py").removesuffix("/__init__").replace("/", "."): source
        for source in (*_COMMANDS, *sorted(map(str, found)))
    }


def _encode(package: str, sources: dict[str, str]) -> bytes:
    index: Index = {}
    data = bytearray(ARCHIVE_MAGIC)
    for name, source in sources.items():
        path = f"{package}/{source}"
        stamp = files.stamp(path) or (0, 0, 0)  # taken first, so that an edit meanwhile makes the entry stale
        tree = ast.parse(files.read_bytes(path), path)
        imports = tuple(dict.fromkeys(other for other in _imports(tree) if other in sources))
        code = marshal.dumps(_compile_lean(tree, path))
        index[name] = (source, stamp, len(data), len(code), imports)
        data += code
    body = bytes(data) + marshal.dumps(index)
    return body + struct.pack("<II", len(data), len(body) + 8)


def _imports(tree: ast.Module) -> Iterator[str]:
    """Names what the `from` statements at a module's head import, each after its packages. Some are no modules."""
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            return
        if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            parts = statement.module.split(".")
            yield from (".".join(parts[: depth + 1]) for depth in range(len(parts)))
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def _compile_lean(tree: ast.Module, path: str) -> CodeType:
    """Compiles a module without its docstrings and its functions' annotations, which a start would only load.

    The annotations of classes stay, since they declare the fields of values.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body[0] = ast.copy_location(ast.Pass(), node.body[0])
    # As a flag, this future statement costs no import.
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    tree.body = [node for node in tree.body if node not in futures]
    flags = __future__.annotations.compiler_flag if futures else 0
    code: CodeType = compile(tree, path, "exec", flags, dont_inherit=True, optimize=0)
    return code
