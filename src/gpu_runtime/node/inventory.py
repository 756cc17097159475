"""The GPUs and the driver's files, from the cache while it is true."""

from __future__ import annotations

import os
import time

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.node import procfs
from gpu_runtime.node.model import Driver, DriverFile, Gpu, Library, gpu_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

# How long a GPU's failure is believed. Asking again at each start would make each wait for the deadline.
FAULT_SECONDS = 60
HANG_SECONDS = 10


def load_driver(settings: Settings, version: str) -> Driver:
    kept_in = settings.keep_driver and settings.keep_driver_dir
    key = (version, settings.driver_root, settings.host_root, settings.library_dirs, kept_in)
    cached = cache.load(settings.state_dir, "driver", key)
    if cached is not None:
        stamps, libraries, others = cached
        if all(files.stamp(path) == stamp for path, stamp in stamps.items()):
            return Driver(
                version,
                tuple(Library(*each) for each in libraries),
                tuple(DriverFile(*each) for each in others),
            )
    if settings.keep_driver:
        from gpu_runtime.node.driver.kept import discover_with_kept as discover
    else:
        from gpu_runtime.node.driver.discover import discover_driver as discover

    driver, stamps = discover(settings, version)
    value = (stamps, [tuple(each) for each in driver.libraries], [tuple(each) for each in driver.files])
    cache.store(settings.state_dir, "driver", key, value)
    return driver


def load_gpus(
    settings: Settings, driver: Driver, names: frozenset[str], *, mig: bool, fresh: bool
) -> tuple[str, tuple[Gpu, ...]]:
    """The CUDA version and the GPUs. MIG devices are never cached: they come only with `mig` or `fresh`."""
    key = (driver.version, settings.host_root, procfs.bus_ids(settings.host_root))
    known = None if fresh else _recall(settings, key, names)
    if known is None:
        lock = _lock_or_wait(settings)
        try:
            # Whoever held the lock has just asked the same question.
            known = None if fresh else _recall(settings, key, names)
            if known is None:
                cuda, gpus = _ask_about_all(settings, driver, key, names, fresh)
                return cuda, tuple(gpus if mig or fresh else (gpu._replace(mig_devices=()) for gpu in gpus))
        finally:
            if lock is not None:
                os.close(lock)

    cuda, gpus = known
    named = _named(settings, gpus, names) if mig else []
    split = [gpu for gpu in named if not gpu.fault and procfs.gpu_instances(settings.host_root, gpu.minor)]
    if split:
        from gpu_runtime.node.nvml import client as nvml

        _refuse_if_hung(settings, key)
        answers = _noting_a_hang(settings, key, lambda: nvml.query_again(settings, driver, split))
        current = {gpu.index: gpu for gpu in answers}
        gpus = [current.get(gpu.index, gpu) for gpu in gpus]
        if any(gpu.fault for gpu in answers):
            rows = zip(known[1], gpus, strict=True)
            _remember(
                settings,
                key,
                cuda,
                [old if new.fault.startswith(nvml.NOT_ASKED) else new for old, new in rows],
            )
    return cuda, tuple(gpus)


def _ask_about_all(
    settings: Settings, driver: Driver, key: object, names: frozenset[str], fresh: bool
) -> tuple[str, list[Gpu]]:
    from gpu_runtime.node.nvml import client as nvml

    # If NVML has got worse, what it said earlier still serves the GPUs that were healthy.
    earlier = _recall(settings, key, names, however_old=True)
    try:
        if not fresh:
            _refuse_if_hung(settings, key)
        listed = procfs.list_gpus(settings.host_root)
        cuda, gpus = _noting_a_hang(settings, key, lambda: nvml.query_gpus(settings, driver, listed))
    except Refusal:
        if fresh or earlier is None:
            raise
        cuda, gpus = earlier
    known = {gpu.bus_id: gpu for gpu in earlier[1]} if earlier else {}
    gpus = [known.get(gpu.bus_id, gpu) if gpu.fault.startswith(nvml.NOT_ASKED) else gpu for gpu in gpus]
    _remember(settings, key, cuda, gpus)
    return cuda, gpus


def _refuse_if_hung(settings: Settings, key: object) -> None:
    """Otherwise every start would sit out the deadline, and add a process that is stuck in the driver."""
    message = cache.load(settings.state_dir, "hang", (key, settings.nvml_timeout))
    if message and cache.is_recent(settings.state_dir, "hang", HANG_SECONDS):
        raise Refusal(message)


def _noting_a_hang(settings: Settings, key: object, ask: Callable[[], T]) -> T:
    from gpu_runtime.node.nvml.client import NoAnswer

    try:
        return ask()
    except NoAnswer as refusal:
        cache.store(settings.state_dir, "hang", (key, settings.nvml_timeout), str(refusal))
        raise


def _named(settings: Settings, gpus: list[Gpu], names: frozenset[str]) -> list[Gpu]:
    """The GPUs that these names could concern. A name that is not plainly one GPU's could concern any."""
    by_name = {
        name: gpu for gpu in gpus for name in (str(gpu.index), gpu.uuid.lower(), gpu.bus_id, gpu_path(gpu))
    }
    indices = set()
    for name in names:
        parent = name.partition(":")[0] if name.count(":") == 1 else name
        if parent in by_name:
            indices.add(by_name[parent].index)
        elif name.startswith("mig-"):
            indices.update(gpu.index for gpu in gpus if procfs.gpu_instances(settings.host_root, gpu.minor))
        else:
            return gpus
    return [gpu for gpu in gpus if gpu.index in indices]


def _recall(
    settings: Settings, key: object, names: frozenset[str], *, however_old: bool = False
) -> tuple[str, list[Gpu]] | None:
    cached = cache.load(settings.state_dir, "gpus", key)
    if cached is None:
        return None
    cuda, rows = cached
    gpus = [Gpu(*row) for row in rows]
    named = _named(settings, gpus, names)
    # A start on a healthy GPU must not wait to hear whether another has recovered.
    doubtful = not gpus or any(gpu.fault for gpu in named)
    if doubtful and not however_old and not cache.is_recent(settings.state_dir, "gpus", FAULT_SECONDS):
        return None
    # Reading this file wakes the GPU, so the others' are left alone.
    for gpu in (gpu for gpu in named if not gpu.fault):
        now = procfs.information(settings.host_root, gpu.bus_id)
        if now.minor not in (None, gpu.minor) or now.uuid not in (None, gpu.uuid):
            return None
    return cuda, gpus


def _remember(settings: Settings, key: object, cuda: str, gpus: list[Gpu]) -> None:
    rows = [tuple(gpu._replace(mig_devices=())) for gpu in gpus]
    cache.store(settings.state_dir, "gpus", key, (cuda, rows))


def _lock_or_wait(settings: Settings) -> int | None:
    """After a boot many containers start at once, and one start of NVML can serve them all.

    The first gets the lock, and the others wait for it to finish. They never take the lock in their turn:
    if it could store no answer, as on a full disk, each would also wait for all before it.
    """
    import fcntl

    try:
        directory = cache.open_state_dir(settings.state_dir, create=True)
        try:
            fd = os.open("gpus.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=directory)
        finally:
            os.close(directory)
    except OSError:
        return None
    mode, deadline = fcntl.LOCK_EX, time.monotonic() + 6 * settings.nvml_timeout
    while time.monotonic() < deadline:
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            mode = fcntl.LOCK_SH
            time.sleep(0.02)
            continue
        except OSError:
            break
        if mode == fcntl.LOCK_EX:
            return fd
        break
    os.close(fd)
    return None
