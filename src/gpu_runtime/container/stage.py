"""The directories that a container gets mounted whole: the driver's, and its view of /proc/driver/nvidia.

They are built in the bundle, which lasts exactly as long as the container and which no image can reach.
Each is named for its contents and never changed, so containers can share a bundle.
"""

from __future__ import annotations

import binascii
import os

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.container.proc_view import make_fstab, read_view
from gpu_runtime.linux import files
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.model import DriverDirectory, Mount, Plan


class Stage(NamedTuple):
    """One such directory, with the mounts that show it to the container."""

    path: str
    contents: dict[str, bytes | str | None]
    """By relative path: a file's bytes, a link's target, or None for a directory."""
    driver_mounts: tuple[Mount, ...]
    """The driver's directory, and then the directories in it that are this container's own."""
    proc_mounts: tuple[Mount, ...]

    @property
    def fstab(self) -> str:
        return self.path + "/fstab"


def plan_stage(bundle_dir: str, rootfs: str, plan: Plan, image: Image) -> Stage:
    """Works out a container's stage. It reads the host's procfs, and writes nothing."""
    contents = {f"driver/{name}": content for name, content in _driver_contents(plan.driver_dir).items()}
    contents["driver"] = None
    view = read_view(plan.proc, image)
    if view:
        contents.update({f"proc/{name}": content for name, content in view.contents.items()})

    identity = repr((contents, rootfs, bundle_dir, plan.proc.source)).encode("utf-8", "backslashreplace")
    path = f"{bundle_dir}/.gpu-runtime/{binascii.crc32(identity):08x}"
    mounts: tuple[Mount, ...] = ()
    if view:
        mounts = (Mount(f"{path}/proc", view.covered, "shows only its GPUs", is_directory=True), *view.binds)
        contents["fstab"] = make_fstab(mounts, rootfs)
    return Stage(path, contents, _driver_mounts(plan.driver_dir, f"{path}/driver"), mounts)


def _driver_contents(directory: DriverDirectory) -> dict[str, bytes | str | None]:
    """Gives the driver directory's texts, and unless a tree has them, its mount points and links."""
    contents: dict[str, bytes | str | None] = {text.path: text.content.encode() for text in directory.texts}
    if not directory.tree:
        contents |= {mount.destination: None if mount.is_directory else b"" for mount in directory.mounts}
        contents |= {link.path: link.target for link in directory.links}
    return {directory.relative(path): content for path, content in contents.items()}


def _driver_mounts(directory: DriverDirectory, staged: str) -> tuple[Mount, ...]:
    """Mounts the directory `staged` whole, or else a tree with the staged texts on it."""
    if not directory.tree:
        return (Mount(staged, directory.path, "holds the driver's files", is_directory=True),)
    texts = (
        Mount(f"{staged}/{directory.relative(path)}", path, "is this container's own", is_directory=True)
        for path in directory.text_dirs
    )
    return (directory.tree, *texts)


def write_stage(stage: Stage, label: str = "") -> None:
    """Puts a stage into the bundle in one step, with the SELinux `label` of the container's mounts if any."""
    if os.path.isdir(stage.path):
        return
    temporary = os.path.join(os.path.dirname(stage.path), files.temporary_name())
    try:
        os.makedirs(temporary)
        made = _fill(temporary, stage.contents)
        for name in made if label else ():
            try:
                os.setxattr(f"{temporary}/{name}", "security.selinux", label.encode(), follow_symlinks=False)
            except OSError:
                break  # the filesystem has no labels
        os.rename(temporary, stage.path)
    except OSError as error:
        import shutil

        shutil.rmtree(temporary, ignore_errors=True)
        if not os.path.isdir(stage.path):
            cause = f"cannot write to the bundle: {reason(error)}"
            raise Refusal(cause, cure="It must be writable, and not full.", code="apply.stage") from error


def _fill(directory: str, contents: dict[str, bytes | str | None]) -> set[str]:
    """Writes `contents` below `directory`, and gives the relative path of everything that it made."""
    made = {""}

    def make_directory(name: str) -> None:
        if name not in made:
            make_directory(os.path.dirname(name))
            os.mkdir(f"{directory}/{name}")
            made.add(name)

    for name, content in contents.items():
        make_directory(name if content is None else os.path.dirname(name))
        if isinstance(content, str):
            os.symlink(content, f"{directory}/{name}")
        elif content is not None:
            fd = os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
            try:
                files.write_all(fd, content)
            finally:
                os.close(fd)
    return made.union(contents)
