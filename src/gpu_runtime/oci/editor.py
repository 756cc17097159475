"""Changes a spec in a way that can be taken back, so that a bundle can be started again with another request.

The changes are noted in the grant record. That is a top-level field, which runtimes must ignore. An
annotation would not do: images and pods can set those, and a forged record could
remove a mount or bring one "back".
"""

from __future__ import annotations

import binascii

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.remains import remove_remains

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Set
    from typing import Any

    from gpu_runtime.oci.spec import Spec

RECORD = "gpuRuntimeGrant"
_VERSION = 1


def _canonical(item: Any) -> Any:
    return sorted(item.items()) if isinstance(item, dict) else item


def _fingerprint(item: Any) -> str:
    return f"{binascii.crc32(fastjson.dumps(_canonical(item))):08x}"


class Editor:
    """Changes a spec in place, and keeps account of the changes for `finish` to record.

    Lists and objects are named by dotted paths. Until `finish`, what we have added to a list is at its end.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._added: dict[str, list[str]] = {}  # the fingerprints of our items, by list
        self._displaced: list[tuple[str, int, Any]] = []  # the engine's items that we removed, and from where
        self._replaced: list[list[Any]] = []  # the object, name and earlier value of each field that we set
        self._created: list[str] = []  # the lists and objects that were not there
        self._sort_keys: dict[str, Callable[[Any], int]] = {}
        self._present: dict[str, set[str]] = {}  # what `add_new` has seen in each list, so that it is linear
        self._variables: set[str] = set()

    def _reach(self, path: str, kind: type) -> Any:
        """Gives the list or object at `path`, creating whatever is missing on the way to it."""
        specs.get(self.spec, path, kind)
        value, names = self.spec, path.split(".")
        for depth, name in enumerate(names, 1):
            if value.get(name) is None:
                value.pop(name, None)
                value[name] = kind() if depth == len(names) else {}
                self._created.append(".".join(names[:depth]))
            value = value[name]
        return value

    def add(self, path: str, new: list[Any]) -> None:
        """Appends items to the list at `path`."""
        if new:
            self._reach(path, list).extend(new)
            self._added.setdefault(path, []).extend(map(_fingerprint, new))
            if path in self._present:
                self._present[path].update(repr(_canonical(item)) for item in new)

    def add_new(self, path: str, item: Any) -> None:
        """Appends an item, unless the list has an equal one."""
        if path not in self._present:
            self._present[path] = {repr(_canonical(old)) for old in specs.get(self.spec, path, list)}
        if repr(_canonical(item)) not in self._present[path]:
            self.add(path, [item])

    def set(self, path: str, name: str, value: Any) -> None:
        """Sets a field of the object at `path`."""
        parent = self._reach(path, dict)
        self._replaced.append([path, name, parent.get(name)])
        parent[name] = value

    def sort_last(self, path: str, key: Callable[[Any], int]) -> None:
        """Sorts the list, stably, once all other edits are made."""
        self._sort_keys[path] = key

    def remove(self, path: str, kind: type, unwanted: Callable[[Any], bool]) -> None:
        """Removes the unwanted items from a list of `kind`."""
        self._remove_at(
            path, {at for at, value in enumerate(specs.items(self.spec, path, kind)) if unwanted(value)}
        )

    def _remove_at(self, path: str, positions: Set[int]) -> None:
        values, ours = specs.get(self.spec, path, list), self._added.get(path, [])
        theirs = len(values) - len(ours)
        self._displaced += [(path, at, values[at]) for at in sorted(positions, reverse=True) if at < theirs]
        ours[:] = [mark for at, mark in enumerate(ours, theirs) if at not in positions]
        values[:] = [value for at, value in enumerate(values) if at not in positions]
        self._present.pop(path, None)

    def set_variable(self, name: str, value: str) -> None:
        """Sets a variable. It counts at once, being last; `finish` removes earlier entries of that name."""
        self._variables.add(name)
        self.add("process.env", [f"{name}={value}"])

    def _remove_overridden_variables(self) -> None:
        entries = (entry.partition("=") for entry in specs.items(self.spec, "process.env", str))
        names = {
            at: name for at, (name, equals, _) in enumerate(entries) if equals and name in self._variables
        }
        last = {name: at for at, name in names.items()}
        self._remove_at("process.env", {at for at, name in names.items() if at != last[name]})

    def finish(self) -> None:
        """Completes the changes, and writes the grant record into the spec."""
        if self._variables:
            self._remove_overridden_variables()
        moved = {}
        for path, key in self._sort_keys.items():
            values = specs.get(self.spec, path, list)
            order = [position for _, position in sorted((key(value), at) for at, value in enumerate(values))]
            values[:] = [values[position] for position in order]
            moved[path] = " ".join(map(str, order))
        self.spec[RECORD] = {
            "version": _VERSION,
            "added": {path: " ".join(prints) for path, prints in self._added.items()},
            "displaced": list(map(list, self._displaced)),
            "replaced": self._replaced,
            "moved": moved,
            "created": self._created,
        }


def take_back(spec: Spec) -> bool:
    """Undoes an earlier grant, and says whether there was one.

    What has been changed by hand since then stays, except in the driver's directory and in our hook.
    """
    record = spec.pop(RECORD, None)
    if record is None:
        return remove_remains(spec)
    try:
        if record["version"] != _VERSION:
            raise ValueError
        for path, order in record["moved"].items():
            values, positions = specs.get(spec, path, list), list(map(int, order.split()))
            if len(values) == len(positions):
                values[:] = [values[now] for now in sorted(range(len(values)), key=positions.__getitem__)]
        remove_remains(spec)
        for path, name, value in reversed(record["replaced"]):
            parent = specs.get(spec, path, dict)
            parent[name] = value
            if value is None:
                del parent[name]
        for path, prints in record["added"].items():
            _remove_added(specs.get(spec, path, list), prints.split())
        for path, position, value in reversed(record["displaced"]):
            values = specs.get(spec, path, list)
            if len(values) > limits.SPEC_LIST_ITEMS:
                raise ValueError
            values.insert(position, value)
        for path in reversed(record["created"]):
            parents, _, name = path.rpartition(".")
            parent = specs.get(spec, parents, dict) if parents else spec
            if not parent.get(name):
                parent.pop(name, None)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Refusal(
            f"the field {RECORD} in the bundle's config.json is damaged, or from a later release, so the "
            "earlier grant cannot be taken back",
            cure="Have the engine write the spec again.",
            code="request.damaged-grant",
        ) from error
    return True


def _remove_added(values: list[Any], fingerprints: list[str]) -> None:
    """Removes one item for each fingerprint. It goes from the end, where ours are if the engine has an equal one."""
    left: dict[str, int] = {}
    for fingerprint in fingerprints:
        left[fingerprint] = left.get(fingerprint, 0) + 1
    theirs = []
    for value in reversed(values):
        if left.get(fingerprint := _fingerprint(value)):
            left[fingerprint] -= 1
        else:
            theirs.append(value)
    values[:] = reversed(theirs)
