"""Trees: directories of hard links to a kept driver's files, each mounted in a container as a whole.

The runtime takes half a millisecond for each mount, and a driver has up to sixty files. There is one tree for
each choice of files that has been asked for. It is named for its contents and never changed, so containers
share it. Trees are inside the snapshot, and go only when `snapshot.free_snapshot` frees that.
"""

from __future__ import annotations

import binascii
import os

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.linux import files

_TREES = "trees"


class Layout(NamedTuple):
    """What a tree holds, by relative path."""

    sources: dict[str, str]
    """The kept file that each hard link is to."""
    links: dict[str, str]
    """The target of each symbolic link."""
    mount_points: dict[str, bool]
    """Whether each is for a directory. They are for what differs between containers, such as sockets."""


def provide_tree(snapshot: str, layout: Layout, *, dry_run: bool = False) -> str | None:
    """Gives the path of the tree with this layout, and makes it if need be. A dry run makes nothing.

    A tree is only a speed-up, so this gives None for one that is damaged, or that the caller cannot make.
    """
    try:
        # A kept file that has been replaced has a new inode, and so needs a new tree.
        inodes = [os.stat(source).st_ino for source in layout.sources.values()]
        path = f"{snapshot}/{_TREES}/{binascii.crc32(ascii((layout, inodes)).encode()):08x}"
        if not os.path.isdir(path):
            if not os.access(snapshot, os.W_OK):
                return None
            if dry_run:
                return path
            _write(snapshot, path, layout)
        return path if _is_sound(path, layout) else None
    except OSError:
        return None


def _is_sound(path: str, layout: Layout) -> bool:
    """Whether the tree is whole, and others cannot write to it."""
    if any(os.stat(directory).st_mode & 0o022 for directory in (path, os.path.dirname(path))):
        return False
    fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        names = (*layout.sources, *layout.links, *layout.mount_points)
        return all(os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False) for name in names)
    finally:
        os.close(fd)


def _write(snapshot: str, path: str, layout: Layout) -> None:
    """Builds a tree under another name, and renames it. Of several starts that do so at once, the first wins."""
    temporary = os.path.join(os.path.dirname(path), files.temporary_name())

    def make_directory(directory: str) -> None:
        # It stops at the snapshot, which must not come back if it has just been freed.
        if directory != snapshot and not os.path.isdir(directory):
            make_directory(os.path.dirname(directory))
            os.mkdir(directory, 0o755)
            os.chmod(directory, 0o755)  # whatever the umask is

    def place(name: str) -> str:
        make_directory(os.path.dirname(f"{temporary}/{name}"))
        return f"{temporary}/{name}"

    try:
        for name, source in layout.sources.items():
            os.link(source, place(name))
        for name, target in layout.links.items():
            os.symlink(target, place(name))
        for name, is_directory in layout.mount_points.items():
            if is_directory:
                make_directory(place(name))
            else:
                files.replace_file(place(name), b"", 0o444)
        os.rename(temporary, path)
    except OSError:
        import shutil

        shutil.rmtree(temporary, ignore_errors=True)
        if not os.path.isdir(path):
            raise
