"""The caches of the driver's files and of the GPUs, which spare a warm start the search and NVML."""

from __future__ import annotations

import os
import time

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.node import procfs
from gpu_runtime.node.model import Driver, DriverFile, Gpu, GpuReport, Library, gpu_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# How long a GPU's failure, and a hang of NVML as a whole, are believed without asking again.
FAULT_SECONDS = 60
HANG_SECONDS = 10


def without_caches(settings: Settings) -> Settings:
    """Gives settings under which no cache is read or written, for a diagnosis that must see the real thing."""
    return settings._replace(state_dir=cache.DISABLED)


def load_driver(settings: Settings, version: str) -> Driver:
    """Gives the files of the driver `version`, from the cache unless a path that was searched has changed."""
    snapshots = settings.keep_driver and settings.keep_driver_dir
    places = (settings.driver_root, settings.host_root, settings.library_dirs, snapshots)
    key = (Library._fields, DriverFile._fields, version, places)
    if cached := cache.load(settings.state_dir, "driver", key):
        stamps, library_rows, file_rows = cached
        if all(files.stamp(path) == stamp for path, stamp in stamps.items()):
            libraries = tuple(Library(*row) for row in library_rows)
            return Driver(version, libraries, tuple(DriverFile(*row) for row in file_rows))
    if settings.keep_driver:
        from gpu_runtime.node.driver.snapshot import discover_with_snapshot as discover
    else:
        from gpu_runtime.node.driver.discover import discover_driver as discover

    driver, stamps = discover(settings, version)
    value = (stamps, list(map(tuple, driver.libraries)), list(map(tuple, driver.files)))
    cache.store(settings.state_dir, "driver", key, value)
    return driver


class GpuCache:
    """What NVML last said of the GPUs. MIG devices are never cached, because they change without a sign.

    `names` are the ids or nodes' paths that the caller is after. Only the GPUs that they name are checked,
    so a start neither wakes the other GPUs nor waits to hear whether they have recovered.
    """

    def __init__(self, settings: Settings, driver: Driver, names: frozenset[str]) -> None:
        self._settings, self._driver, self._names = settings, driver, names
        self._key = (Gpu._fields, driver.version, settings.host_root, procfs.bus_ids(settings.host_root))
        self._hang_key = (self._key, settings.nvml_timeout)

    def get(self, *, mig: bool) -> GpuReport:
        """Gives the GPUs, from the cache if it holds. With `mig`, those that are named have their MIG devices."""
        cached = self._read()
        if cached is None:
            with _QueryLock(self._settings):
                # Whoever held the lock has just asked the same question.
                cached = self._read()
                if cached is None:
                    report = self._ask_or_fall_back()
                    return report if mig else report._replace(gpus=_without_mig(report.gpus))
        return self._add_mig_devices(cached) if mig else cached

    def refresh(self) -> GpuReport:
        """Asks NVML about every GPU and MIG device, whatever the cache says, and stores the answer."""
        with _QueryLock(self._settings):
            return self._ask_about_all(self._read(however_old=True))

    def _ask_or_fall_back(self) -> GpuReport:
        """Asks NVML. If that has stopped working, what it said earlier still serves the healthy GPUs."""
        earlier = self._read(however_old=True)
        try:
            self._refuse_after_a_hang()
            return self._ask_about_all(earlier)
        except Refusal as refusal:
            if earlier is None or refusal.step == "internal":
                raise
            self._write(earlier)
            return earlier

    def _ask_about_all(self, earlier: GpuReport | None) -> GpuReport:
        report = self._ask()
        known = {gpu.bus_id: gpu for gpu in earlier.gpus} if earlier else {}
        gpus = (known.get(gpu.bus_id, gpu) if gpu.index in report.not_asked else gpu for gpu in report.gpus)
        report = GpuReport(report.cuda_version, tuple(gpus))
        self._write(report)
        return report

    def _add_mig_devices(self, cached: GpuReport) -> GpuReport:
        """Asks NVML about just the named GPUs that procfs shows to have MIG instances."""
        partitioned = [gpu for gpu in self._named(cached.gpus) if not gpu.fault and self._has_instances(gpu)]
        if not partitioned:
            return cached
        self._refuse_after_a_hang()
        report = self._ask(only=partitioned)
        if any(gpu.fault for gpu in report.gpus):
            self._write(_updated(cached, [gpu for gpu in report.gpus if gpu.index not in report.not_asked]))
        return _updated(cached, report.gpus)

    def _read(self, *, however_old: bool = False) -> GpuReport | None:
        """Gives the cached GPUs, unless a named one is not what it was, or has a fault that may be over."""
        cached = cache.load(self._settings.state_dir, "gpus", self._key)
        if cached is None:
            return None
        cuda_version, rows = cached
        gpus = tuple(Gpu(*row) for row in rows)
        named = self._named(gpus)
        expires = not however_old and (not gpus or any(gpu.fault for gpu in named))
        if expires and not cache.is_recent(self._settings.state_dir, "gpus", FAULT_SECONDS):
            return None
        if not all(gpu.fault or self._agrees_with_procfs(gpu) for gpu in named):
            return None
        return GpuReport(cuda_version, gpus)

    def _write(self, report: GpuReport) -> None:
        rows = list(map(tuple, _without_mig(report.gpus)))
        cache.store(self._settings.state_dir, "gpus", self._key, (report.cuda_version, rows))

    def _agrees_with_procfs(self, gpu: Gpu) -> bool:
        """Whether the same GPU is at its address, with the same minor. Reading the file wakes the GPU."""
        current = procfs.information(self._settings.host_root, gpu.bus_id)
        return current.minor in (None, gpu.minor) and current.uuid in (None, gpu.uuid)

    def _has_instances(self, gpu: Gpu) -> bool:
        return bool(procfs.gpu_instances(self._settings.host_root, gpu.minor))

    def _named(self, gpus: tuple[Gpu, ...]) -> Sequence[Gpu]:
        """Gives the GPUs that the names could concern. A name that is not plainly one GPU's could concern any."""
        by_name = {
            name: gpu
            for gpu in gpus
            for name in (str(gpu.index), gpu.uuid.lower(), gpu.bus_id, gpu_path(gpu))
        }
        indices = set()
        for name in self._names:
            parent = name.partition(":")[0] if name.count(":") == 1 else name
            if parent in by_name:
                indices.add(by_name[parent].index)
            elif name.startswith("mig-"):
                indices.update(gpu.index for gpu in gpus if self._has_instances(gpu))
            else:
                return gpus
        return [gpu for gpu in gpus if gpu.index in indices]

    def _ask(self, only: Sequence[Gpu] = ()) -> GpuReport:
        """Asks NVML about every GPU, or `only` about some, and records a hang for the starts that follow."""
        from gpu_runtime.node.nvml.gpus import describe_again, describe_all

        try:
            if only:
                return describe_again(self._settings, self._driver, only)
            return describe_all(self._settings, self._driver)
        except Refusal as refusal:
            if refusal.code == "node.nvml-hung":
                cache.store(self._settings.state_dir, "hang", self._hang_key, (refusal.cause, refusal.cure))
            raise

    def _refuse_after_a_hang(self) -> None:
        """Repeats the refusal of a start that has just seen NVML hang.

        Otherwise every start would sit out the deadline, and add a process that is stuck in the driver.
        """
        recorded = cache.load(self._settings.state_dir, "hang", self._hang_key)
        if recorded and cache.is_recent(self._settings.state_dir, "hang", HANG_SECONDS):
            cause, cure = recorded
            raise Refusal(cause, cure=cure, code="node.nvml-hung")


def _without_mig(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    return tuple(gpu._replace(mig_devices=()) for gpu in gpus)


def _updated(report: GpuReport, newer: Sequence[Gpu]) -> GpuReport:
    by_index = {gpu.index: gpu for gpu in newer}
    return report._replace(gpus=tuple(by_index.get(gpu.index, gpu) for gpu in report.gpus))


class _QueryLock:
    """Lets one start of NVML serve all the containers that start at once after a boot.

    The first gets the lock, and the others wait for it to finish. They never take the lock in their turn:
    if it could store no answer, as on a full disk, each would also wait for all before it.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fd: int | None = None

    def __enter__(self) -> None:
        try:
            directory = cache.open_state_dir(self._settings.state_dir, create=True)
            try:
                self._fd = os.open(
                    "gpus.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=directory
                )
            finally:
                os.close(directory)
            if not self._take_or_wait(self._fd):
                self.__exit__()
        except OSError:
            self.__exit__()  # the lock only saves time

    def _take_or_wait(self, fd: int) -> bool:
        """Takes the lock if it is free, or else waits until it could be shared. Says whether it was taken."""
        import fcntl

        mode, deadline = fcntl.LOCK_EX, time.monotonic() + 6 * self._settings.nvml_timeout
        while time.monotonic() < deadline:
            try:
                fcntl.flock(fd, mode | fcntl.LOCK_NB)
                return mode == fcntl.LOCK_EX
            except BlockingIOError:
                mode = fcntl.LOCK_SH
                time.sleep(0.02)
        return False

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
