"""Writing into the tree, with modes that do not depend on the caller's umask."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir()
        path.chmod(0o755)


def write_file(path: Path, content: bytes | str, mode: int = 0o644) -> None:
    """Replaces a file with a new one, making the directories above it."""
    with _replacing(path) as new:
        new.write_bytes(content.encode() if isinstance(content, str) else content)
        new.chmod(mode)


def write_symlink(path: Path, target: str) -> None:
    with _replacing(path) as new:
        new.symlink_to(target)


def write_hard_link(path: Path, original: Path) -> None:
    if not (path.exists() and path.samefile(original)):
        with _replacing(path) as new:
            os.link(original, new)


def remove(path: Path) -> None:
    """Removes a file, a link or a whole directory, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives `path` a new inode, so that whoever has the old file mapped or mounted keeps it."""
    make_directory(path.parent)
    new = path.with_name(f".{path.name}.new")
    yield new
    new.replace(path)
