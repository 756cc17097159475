"""Adds a runtime to an engine's configuration, and takes it out again."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.install.engines import containerd, rancher, tree
from gpu_runtime.install.engines.document import Document, merged_data, parse_document
from gpu_runtime.install.engines.model import Change, Edit, IsOurs, Layout, Wanted
from gpu_runtime.install.engines.read import find_engine, setup_of

_BUILT_IN = ("runc", "crun")


def configure(engine_name: str, path: str, wanted: Wanted, is_ours: IsOurs = lambda program: False) -> Edit:
    """An entry of that name gives way if it runs `wanted.program`, if `is_ours`, or if `wanted.replace`."""
    _check(wanted)
    engine, path = find_engine(engine_name), os.path.abspath(path)
    layers = engine.load(path)
    setup, layout = setup_of(engine, layers), engine.layout(layers)
    entry = engine.entry(merged_data(layers), layout, wanted)
    if engine_name == "containerd" and rancher.distribution(path):
        return rancher.configure(path, containerd.version_of(layers), setup, layout, entry, wanted)

    there = setup.runtimes.get(wanted.name)
    if there and not (wanted.replace or there.program == wanted.program or is_ours(there.program)):
        raise Refusal(
            f"{there.file} already has a runtime named {wanted.name}, which runs "
            f"{quoted(there.program, 200) if there.program else 'another program'}. Replace it with "
            "--replace-nvidia (`uninstall` brings it back), or add ours beside it with --name NAME."
        )

    document = engine.target(layers, path, wanted)
    values = {**engine.groundwork(document, layers), (*layout.runtimes, wanted.name): entry}
    if wanted.as_default:
        values[layout.default] = wanted.name
    if wanted.enable_cdi and layout.cdi:
        values[layout.cdi] = True
    changes = []
    for key, value in values.items():
        if document.get(key) != value:
            existing = sum(document.get(key[:length]) is not None for length in range(1, len(key)))
            changes.append(Change(key, document.get(key), value, existing))
            document = document.with_value(key, value)
    return Edit(document.path, document.saved, document.encoded(), tuple(changes), setup.warnings)


def _check(wanted: Wanted) -> None:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", wanted.name):
        raise Refusal(
            f"{quoted(wanted.name)} cannot name a runtime. Use up to 63 letters, digits and dashes."
        )
    if wanted.name in _BUILT_IN:
        raise Refusal(
            f"{wanted.name} names the engine's own runtime. Use another name, with --set-as-default."
        )
    if not wanted.program.isprintable():
        raise Refusal(
            f"an engine's file cannot hold the path {quoted(wanted.program, 200)}. Use a plainer one."
        )


def unconfigure(
    engine_name: str,
    path: str,
    saved: bytes,
    is_ours: IsOurs,
    changes: Sequence[Change] = (),
    created: bool = False,
) -> bytes | None:
    """The one file `saved`, without the runtimes that are ours, and with what `changes` displaced.

    Whatever the operator has set since stays. None if we `created` the file and nothing of theirs is in it.
    """
    if rancher.is_template(path):
        return rancher.unconfigure(path, saved, is_ours, created)
    engine = find_engine(engine_name)
    document = parse_document(path, engine.syntax, saved)
    layout = engine.layout([document])
    # The earliest change to a key knows what was there before us.
    displaced = {change.key: change.before for change in reversed(changes)}

    ours = [name for name, each in setup_of(engine, [document]).runtimes.items() if is_ours(each.program)]
    for name in ours:
        key = (*layout.runtimes, name)
        earlier = displaced.get(key)
        if earlier is not None and is_ours(engine.program_of(earlier)):
            earlier = None
        document = document.with_value(key, earlier)

    default = document.get(layout.default)
    if default and (default in ours or is_ours(default)):
        default = displaced.get(layout.default, default)
        if default and (
            is_ours(default) or (default in ours and not document.get((*layout.runtimes, default)))
        ):
            default = None
        document = document.with_value(layout.default, default)

    if ours:
        document = _without_groundwork(document, layout, changes)
    emptied = [(change.key, change.existing) for change in changes]
    for key, existing in emptied or [((*layout.runtimes, name), len(layout.runtimes) - 1) for name in ours]:
        for length in range(len(key) - 1, existing, -1):
            if document.get(key[:length]) == {}:
                document = document.with_value(key[:length], None)
    if ("version",) in displaced and not containerd.names_plugins(document):
        document = document.with_value(("version",), None)
    if created and set(document.data) <= {"version"} and "#" not in document.text:
        return None
    return document.encoded()


def _without_groundwork(document: Document, layout: Layout, changes: Sequence[Change]) -> Document:
    for change in changes:
        only_runtime = (
            tree.starts_with(change.key, layout.runtimes) and len(document.get(layout.runtimes) or ()) == 1
        )
        is_spare = change.key == layout.cdi or (only_runtime and change.key[-1] in _BUILT_IN)
        if is_spare and document.get(change.key) == change.after:
            document = document.with_value(change.key, change.before)
    return document
