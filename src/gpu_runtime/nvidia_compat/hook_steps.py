"""The separate steps that CDI specs written by NVIDIA's toolkit ask for, one hook each.

They run inside the container's mount namespace, before it changes its root, so the driver is already mounted.
"""

from __future__ import annotations

import contextlib
import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.container import live
from gpu_runtime.container.compat import find_compat_library
from gpu_runtime.container.inspect import inspect_image
from gpu_runtime.container.linker.ldconfig import Ldconfig, find_ldconfig
from gpu_runtime.container.linker.library_dirs import make_soname_links
from gpu_runtime.linux import files
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.syscalls import fd_path
from gpu_runtime.node import procfs
from gpu_runtime.node.driver.catalog import CONSUMER_BRANDS
from gpu_runtime.plan.image import COMPAT_DIR, EGL_PROFILE, LINKER_CACHE, LINKER_CONF
from gpu_runtime.plan.loader import is_newer, plan_loader
from gpu_runtime.plan.make import egl_profile
from gpu_runtime.plan.model import DriverDirectory

# It sorts before our usual drop-in.
_COMPAT_DROP_IN = "/etc/ld.so.conf.d/00-0-cuda-compat.conf"


def create_links(root: Root, links: list[tuple[str, str]]) -> None:
    for target, path in links:
        root.link(path, target)


def _minors(root: Root) -> list[int]:
    return [
        int(name[6:]) for name in root.names("/dev") if name.startswith("nvidia") and name[6:].isdecimal()
    ]


def _has_consumer_gpu(root: Root, settings: Settings) -> bool:
    """By the model's name, since procfs has no brand and a hook should not start NVML."""
    minors = _minors(root)
    models = (each.model.lower() for each in procfs.list_gpus(settings.host_root) if each.minor in minors)
    return any(word in CONSUMER_BRANDS for model in models for word in model.split())


def enable_compat(root: Root, driver_version: str, settings: Settings) -> None:
    compat = find_compat_library(root) if settings.cuda_compat else None
    if compat and is_newer(compat, driver_version) and not _has_consumer_gpu(root, settings):
        root.write(_COMPAT_DROP_IN, f"{COMPAT_DIR}\n".encode())
    else:
        root.discard(_COMPAT_DROP_IN)


def update_cache(root: Root, folders: list[str], settings: Settings) -> None:
    image = inspect_image(root, [], {})
    directories = [*([COMPAT_DIR] if root.status(_COMPAT_DROP_IN) else []), *folders]
    loader = plan_loader(image, "/", directories, [])
    for text in loader.texts:
        root.write(text.path, os.fsencode(text.content))
    if not loader.cached_dirs:
        return
    program = find_ldconfig(settings)
    if program is None:
        raise Refusal(
            "this spec needs the host's ldconfig, and there is none. Run `gpu-runtime-ctl cdi generate`."
        )
    conf = [*directories, *([f"include {LINKER_CONF}"] if image.linker_conf else []), *image.system_dirs]
    with Ldconfig(early=False) as ldconfig:
        # The scratch mount needs some directory to cover, and ldconfig has no business in this one.
        cache = ldconfig.run(
            program, root.path, DriverDirectory("/proc", (), ()), {}, conf, settings.ldconfig_timeout
        )
    make_soname_links(root, image, cache)
    root.write(LINKER_CACHE, cache)


def freeze_device_files(root: Root) -> None:
    """Shows `ModifyDeviceFiles: 0`, so that NVML makes no node for a GPU that was not granted."""
    params = f"{procfs.PROC_DIR}/params"
    text = files.read_text(params) or ""
    if procfs.frozen(text) == text or root.status(params) is None:
        return
    name = files.temporary_name()
    with root.directory("/dev") as dev:
        fd = dev.create(name, 0o444)
        try:
            files.write_all(fd, procfs.frozen(text).encode())
            live.bind(root, fd_path(fd), params, ["ro", "nosuid", "nodev", "noexec"])
        finally:
            os.close(fd)
            dev.remove(name)


def write_egl_profile(root: Root) -> None:
    root.write(EGL_PROFILE, egl_profile(_minors(root)).encode())


def change_modes(root: Root, paths: list[str], mode: int) -> None:
    """Old specs use this for /dev/dri. A link in the image must not turn it on a volume."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            root.change_mode(path, mode, below="/dev")
