"""What the installed launchers call. They outlive upgrades, so this command line is a stored format.

    1 wrapper CONFIG RUNTIME ARGUMENT...
    1 hook    CONFIG ARGUMENT...
    1 refresh CONFIG WATCHED RECORD LAST [PREFERRED-RUNTIME]
    1 command CONFIG NAME BIN-DIR ARGUMENT...

The first argument is the format's version, and CONFIG the configuration that the launcher remembers, if any.
A launcher that has one of NVIDIA's names puts `as-nvidia` before `wrapper`, `hook` and `refresh`.
"""

# The archive cannot serve this module, so it does without `__future__`, and quotes what only mypy knows.
import gc
import marshal
import mmap
import os
import sys
from _frozen_importlib import ModuleSpec  # `importlib` has these too, but is slow to import
from _frozen_importlib_external import MAGIC_NUMBER

from gpu_runtime.cli import hide_interrupts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# By a module's name: its source's path in the package and stamp, its code's offset and size, and what it imports.
Index = dict[str, tuple[str, tuple[int, int, int], int, int, tuple[str, ...]]]

PACKAGE = os.path.dirname(os.path.dirname(__file__))
ARCHIVE = f"{PACKAGE}/__pycache__/start.{sys.implementation.cache_tag}.archive"
# Python's magic number, then this format's version.
ARCHIVE_MAGIC = MAGIC_NUMBER + b"\x02"
_UNREADABLE = (OSError, EOFError, ValueError, TypeError)


def _map_trusted(path: str, package: str) -> memoryview:
    """Maps a file, unless somebody other than root and the package's owner could have written it."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        # In a user namespace, the host's root has the number that owns "/".
        if status.st_mode & 0o022 or status.st_uid not in (os.stat(package).st_uid, os.stat("/").st_uid):
            raise PermissionError
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))
    finally:
        os.close(fd)


class Archive:
    """An importer for the bytecode of the start path, which `cli.archive` has put into one file.

    A start imports some eighty of our modules, and Python's own search for each costs more than running it.
    That search still gets each module that is not in the archive, or whose source has changed since.
    """

    def __init__(self, path: str = ARCHIVE, package: str = PACKAGE) -> None:
        """Opens the archive. One that is missing, for another Python or open to others counts as empty."""
        self._path, self._package = path, package
        self._index: Index = {}
        try:
            data = self._data = _map_trusted(path, package)
            index_at, size = int.from_bytes(data[-8:-4], "little"), int.from_bytes(data[-4:], "little")
            if data[: len(ARCHIVE_MAGIC)] == ARCHIVE_MAGIC and size == len(data):
                self._index = marshal.loads(data[index_at:])
        except _UNREADABLE:
            pass

    def is_current(self, name: str) -> bool:
        """Whether the archive has this module as its source is now. No edit leaves a file's ctime as it was."""
        try:
            source, stamp, *_ = self._index[name]
            status = os.stat(f"{self._package}/{source}")
        except (KeyError, OSError):
            return False
        return stamp == (status.st_ino, status.st_size, status.st_ctime_ns)

    def find_spec(self, name: str, _directories: object = None, _target: object = None) -> ModuleSpec | None:
        if not self.is_current(name):
            return None
        source, _, offset, size, _ = self._index[name]
        try:
            code = marshal.loads(self._data[offset : offset + size])
        except _UNREADABLE:
            return None
        origin = f"{self._package}/{source}"
        spec = ModuleSpec(name, self, origin=origin, loader_state=code)  # type: ignore[arg-type]
        spec.has_location, spec.cached = True, self._path
        if source.endswith("/__init__.py"):
            spec.submodule_search_locations = [os.path.dirname(origin)]
        return spec

    def create_module(self, _spec: ModuleSpec) -> None:
        """Leaves it to Python to make the empty module."""

    def exec_module(self, module: "ModuleType") -> None:
        for name in self._index[module.__name__][-1]:
            if name not in sys.modules and "threading" not in sys.modules:
                self._import_ahead(name)
        exec(module.__spec__.loader_state, vars(module))  # type: ignore[union-attr]

    def _import_ahead(self, name: str) -> None:
        """Imports a module that another is about to ask for, or else leaves it to that one's `import` statement.

        This skips Python's machinery, and with it the lock on each module. So it is only for a process with one thread.
        """
        parent, _, child = name.rpartition(".")
        if parent not in sys.modules or not (spec := self.find_spec(name)):
            return
        module = sys.modules[name] = type(sys)(name)
        module.__spec__, module.__loader__, module.__package__ = spec, spec.loader, spec.parent
        module.__file__ = spec.origin
        if spec.submodule_search_locations:
            module.__path__ = spec.submodule_search_locations
        try:
            self.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        setattr(sys.modules[parent], child, module)


def main() -> None:
    """Hands over to the job that the launcher names, importing only that."""
    hide_interrupts()
    gc.disable()  # this process lasts milliseconds
    sys.meta_path.insert(0, Archive())
    as_nvidia = sys.argv[2] == "as-nvidia"
    version, (job, config, *rest) = sys.argv[1], sys.argv[2 + as_nvidia :]
    if version != "1":
        sys.exit("gpu-runtime: this launcher is from a later release. Run `gpu-runtime-ctl install` again.")
    if job == "wrapper":
        from gpu_runtime.cli import wrapper

        wrapper.run(rest[1:], config, rest[0], as_nvidia=as_nvidia)
    elif job == "hook":
        from gpu_runtime.cli import hook

        hook.run(rest, config, as_nvidia=as_nvidia)
        # The runtime waits for our exit, and Python would spend milliseconds on freeing its modules.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)
    elif job == "command":
        from gpu_runtime.nvidia_compat import main as nvidia

        nvidia.run(rest[0], rest[1], rest[2:], config)
    else:
        from gpu_runtime.install.fast_path import refresh

        print(refresh(config, *rest))
