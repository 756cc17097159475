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
from gpu_runtime.plan.model import Mount, Plan


class Stage(NamedTuple):
    """One such directory, with the mounts that show it to the container."""

    path: str
    contents: dict[str, bytes | str | None]
    """By relative path: a file's bytes, a link's target, or None for a directory."""
    driver_dir: Mount
    proc_mounts: tuple[Mount, ...]

    @property
    def fstab(self) -> str:
        return self.path + "/fstab"


def plan_stage(bundle_dir: str, rootfs: str, plan: Plan, image: Image) -> Stage:
    """Works out a container's stage. It reads the host's procfs, and writes nothing."""
    contents: dict[str, bytes | str | None] = {"driver": None}
    start = len(plan.driver_dir.path)
    for mount in plan.driver_dir.mounts:
        contents["driver" + mount.destination[start:]] = None if mount.is_directory else b""
    for link in plan.driver_dir.links:
        contents["driver" + link.path[start:]] = link.target
    for text in plan.driver_dir.texts:
        contents["driver" + text.path[start:]] = text.content.encode()
    view = read_view(plan.proc, image)
    if view:
        contents.update({f"proc/{name}": content for name, content in view.contents.items()})

    identity = repr((contents, rootfs, bundle_dir, plan.proc.source)).encode("utf-8", "backslashreplace")
    path = f"{bundle_dir}/.gpu-runtime/{binascii.crc32(identity):08x}"
    mounts: tuple[Mount, ...] = ()
    if view:
        mounts = (Mount(f"{path}/proc", view.covered, "shows only its GPUs", is_directory=True), *view.binds)
        contents["fstab"] = make_fstab(mounts, rootfs)
    driver_dir = Mount(f"{path}/driver", plan.driver_dir.path, "holds the driver's files", is_directory=True)
    return Stage(path, contents, driver_dir, mounts)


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
