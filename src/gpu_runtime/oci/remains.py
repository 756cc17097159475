"""Finds the mounts and the hook of an earlier grant by their paths, where the grant record cannot.

The record does not know an item that has been edited by hand. Podman loses the record itself: for a restore it
reads config.json into Go's struct, and saves that (libpod/container_internal_common.go).
"""

from __future__ import annotations

from gpu_runtime.linux.files import is_within
from gpu_runtime.oci import spec as specs
from gpu_runtime.plan.image import DRIVER_DIRS

_STAGES = ".gpu-runtime"
_TREES = "trees"
_HOOK_LISTS = ("hooks.createContainer", "hooks.createRuntime")


def remove_remains(spec: specs.Spec) -> bool:
    """Removes the driver's directory with the mounts in it, and the hook. Says whether there were any.

    Left in, they would pass for volumes, and the driver would move away from where a restored process has it.
    """
    mounts = specs.items(spec, "mounts", dict)
    hook_lists = [specs.items(spec, path, dict) for path in _HOOK_LISTS]
    has_hook = any(_mounts_a_stage(hook) for hooks in hook_lists for hook in hooks)
    if not (has_hook or any(_is_in(_STAGES, mount.get("source")) for mount in mounts)):
        return False
    for hooks in hook_lists:
        hooks[:] = [hook for hook in hooks if not _mounts_a_stage(hook)]
    starts = [at for at, mount in enumerate(mounts) if _is_driver_dir(mount)]
    if starts:
        # A mount that comes before the directory's own is the engine's.
        start = starts[-1]
        directory = mounts[start]["destination"]
        mounts[start:] = [
            mount for mount in mounts[start:] if not is_within(str(mount.get("destination")), directory)
        ]
    return has_hook or bool(starts)


def _is_driver_dir(mount: specs.Spec) -> bool:
    source = mount.get("source")
    return mount.get("destination") in DRIVER_DIRS and (_is_in(_STAGES, source) or _is_in(_TREES, source))


def _mounts_a_stage(hook: specs.Spec) -> bool:
    return any(_is_in(_STAGES, word) for word in specs.get(hook, "args", list, "a hook's ")[-1:])


def _is_in(parent: str, path: object) -> bool:
    """Whether `path` is in a directory of ours below one named `parent`. Ours are named by eight hex digits."""
    _, found, rest = str(path).rpartition(f"/{parent}/")
    name = rest.partition("/")[0]
    return bool(found) and len(name) == 8 and not name.strip("0123456789abcdef")
