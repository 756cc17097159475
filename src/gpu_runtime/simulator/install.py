"""Puts a driver package on disk the way that a package manager does."""

from pathlib import Path

from gpu_runtime.simulator import files
from gpu_runtime.simulator.layouts import LAYOUTS
from gpu_runtime.simulator.package import File, Package, Symlink
from gpu_runtime.simulator.state import State


def install_package(root: Path, state: State, package: Package, keep_old: bool) -> None:
    """Renames the new files over the old, and then removes what only earlier versions had, unless `keep_old`."""
    layout = LAYOUTS[state.layout]
    driver_root = root / layout.driver_root
    for path, entry in package.entries.items():
        if isinstance(entry, File):
            files.write_file(driver_root / path, entry.content, entry.mode)
        elif isinstance(entry, Symlink):
            files.write_symlink(driver_root / path, entry.target)
        else:
            files.write_hard_link(driver_root / path, entry.original)

    obsolete = [path for path in state.driver_files if path not in package.entries]
    state.driver_files = [*package.entries, *(obsolete if keep_old else [])]
    if not keep_old:
        for path in obsolete:
            _remove_with_empty_parents(driver_root / path)

    # A system that keeps firmware elsewhere has to tell the kernel where.
    extra_firmware = "" if layout.has_standard_firmware else f"/{package.firmware_dir}"
    files.write_file(root / "sys/module/firmware_class/parameters/path", extra_firmware + "\n")


def _remove_with_empty_parents(path: Path) -> None:
    path.unlink(missing_ok=True)
    for parent in path.parents:
        try:
            parent.rmdir()
        except OSError:
            return
