"""Works out `uninstall`: the engines' entries first, and only then the launchers that they point at."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install import engines, programs
from gpu_runtime.install.engines.document import read_file
from gpu_runtime.install.launchers import HOOK, NVIDIA_NAMES, WRAPPER, has_nvidia_names
from gpu_runtime.install.outcome import EngineOutcome, Outcome
from gpu_runtime.install.record import (
    Record,
    default_bin_dir,
    digest,
    load_record,
    recorded_bin_dirs,
    save_steps,
)
from gpu_runtime.install.transaction import File, content_of, rewrite
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import find_programs

_HOOK_DIRECTORIES = ("/etc/containers/oci/hooks.d", "/usr/share/containers/oci/hooks.d")

_Pending = dict[str, tuple[bytes | None, bytes | None]]
"""Each engine file's bytes on disk, and as they will be. Several installations can share one file."""


def plan_uninstall(bin_dir: str, engine_files: Mapping[str, str]) -> Outcome:
    """`engine_files` maps engines to a file, or to "" for all of theirs. With none, everything goes.

    With no `bin_dir`, that is done for every installation that a record or an engine's file tells of.
    """
    scope = engine_files or dict.fromkeys(engines.ENGINES, "")
    records = [load_record(each) for each in ([bin_dir] if bin_dir else _find_bin_dirs(scope))]
    outcome = Outcome()
    pending: _Pending = {}
    for record in records:
        for engine, named in scope.items():
            for path, config in _files_of(record, engine, named).items():
                _remove_entries(record, outcome, pending, engine, path, config)
    for path, (before, after) in pending.items():
        outcome.steps += rewrite(path, before, after, "engine")

    for record in records:
        if engine_files:
            leaving = _docker_hook(record) if "docker" in engine_files else []
        else:
            own = (os.path.join(record.bin_dir, name) for name in (*NVIDIA_NAMES, WRAPPER, HOOK))
            leaving = list(dict.fromkeys([*reversed(record.programs), *own]))
            _check_unused(record, pending)
        # The same file can be recorded under two spellings of its directory.
        seen: set[str] = set()
        for path in leaving:
            steps = programs.take_away(record, path)
            real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            outcome.steps += [] if real in seen else steps
            seen.add(real)
        outcome.steps += save_steps(record)
        outcome.spare_directories += record.directories
    return outcome


def _find_bin_dirs(scope: Mapping[str, str]) -> list[str]:
    found = recorded_bin_dirs()
    for engine, named in scope.items():
        for path in _read_with(engine, named or engines.default_path(engine)):
            found += re.findall(rf"[\"'](/[^\"'\n]*)/{WRAPPER}[\"']", _live_text(_peek(path)))
    by_place = {os.path.realpath(each): each for each in reversed([*found, default_bin_dir()])}
    return list(by_place.values())


def _read_with(engine: str, config: str) -> list[str]:
    try:
        return engines.config_files(engine, config)
    except Refusal:
        return [config]


def _files_of(record: Record, engine: str, named: str) -> dict[str, str]:
    """Each file that may hold an entry of ours, with the file by which the operator knows it."""
    config = named or engines.default_path(engine)
    found = {os.path.realpath(path): config for path in _read_with(engine, config)}
    for path, each in record.engines.items():
        if each.engine == engine and (not named or os.path.realpath(each.config) == os.path.realpath(named)):
            found[path] = each.config
    return found


def _peek(path: str) -> bytes:
    try:
        return read_file(path) or b""
    except Refusal:
        return b""


def _live_text(data: bytes) -> str:
    """Without comment lines, in any of the encodings. For searching files that may not parse."""
    text = data.replace(b"\0", b"").decode("utf-8", "replace").replace("\\/", "/")
    return re.sub(r"(?m)^\s*#.*", "", text)


def _remove_entries(
    record: Record, outcome: Outcome, pending: _Pending, engine: str, path: str, config: str
) -> None:
    # A broken or unreadable file of an engine that never used us must not hold the rest up.
    if path not in record.engines and WRAPPER not in _live_text(_peek(path)):
        return
    on_disk, current = pending.get(path) or (read_file(path),) * 2
    after = without_us(record, engine, path, current)
    record.engines.pop(path, None)
    pending[path] = (on_disk, after)
    if after != current:
        outcome.engines.append(EngineOutcome(engine, path, True, engines.restart_command(engine, config)))
        outcome.warnings += _stranded_default(engine, config, path, current, after)


def _stranded_default(
    engine: str, config: str, path: str, before: bytes | None, after: bytes | None
) -> list[str]:
    try:
        setup = engines.read_setup(engine, config)
    except Refusal:
        return []
    gone = engines.programs_in(engine, path, before).keys() - engines.programs_in(engine, path, after).keys()
    if setup.default not in gone or os.path.realpath(setup.default_file or path) == path:
        return []
    return [
        f"{setup.default_file} makes {setup.default} the default runtime, which `install` did not set. "
        "Choose another there, or the engine may not start."
    ]


def without_us(record: Record, engine: str, path: str, current: bytes | None) -> bytes | None:
    """The original bytes, or, if the file has been edited since, all but our part. None for no file."""
    if current is None:
        return None
    known = record.engines.get(path)
    if known and known.written == digest(current):
        return known.original
    created = known.original is None if known else WRAPPER in os.path.basename(path)
    return engines.unconfigure(
        engine,
        path,
        current,
        lambda each: _names(record, each, WRAPPER),
        known.changes if known else (),
        created,
    )


def _names(record: Record, program: str, launcher: str) -> bool:
    """Whether `program`, as an engine's file spells it, is that launcher of this installation."""
    if os.path.basename(program) != launcher:
        return False
    candidates = [program] if "/" in program else find_programs(program)
    return os.path.realpath(record.bin_dir) in (
        os.path.realpath(os.path.dirname(each)) for each in candidates
    )


def _docker_hook(record: Record) -> list[str]:
    path = os.path.join(record.bin_dir, programs.DOCKER_HOOK)
    in_use = any(each.engine == "docker" for each in record.engines.values())
    replaced_another = path in record.programs and record.programs[path].kept
    return [] if in_use or replaced_another or has_nvidia_names(record.bin_dir) else [path]


def _check_unused(record: Record, pending: _Pending) -> None:
    """For what the operator wrote by hand, in places that we do not edit."""
    texts = {path: after or b"" for path, (_, after) in pending.items()}
    for directory in _HOOK_DIRECTORIES:
        paths = (
            os.path.join(directory, name) for name in files.list_names(directory) if name.endswith(".json")
        )
        texts |= {path: _peek(path) for path in paths}
    for path, data in texts.items():
        for program in _leaving(record, re.findall(r"[\"'](/[^\"'\n]+)[\"']", _live_text(data))):
            raise Refusal(
                f"{path} names {program} in a way that `install` did not write, and would point at nothing. "
                "Take that out, and try again. Nothing was changed."
            )


def _leaving(record: Record, paths: Iterable[str]) -> list[str]:
    # A name that goes back to NVIDIA's own program will still lead somewhere.
    restored = {os.path.basename(path) for path, each in record.programs.items() if each.kept}
    names = {WRAPPER, HOOK, *NVIDIA_NAMES} - restored
    launchers = [path for path in paths if any(_names(record, path, name) for name in names)]
    return [
        path
        for path in launchers
        if isinstance(content := content_of(path), File) and programs.is_placed(record, path, content)
    ]
