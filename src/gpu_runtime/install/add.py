"""Works out `install`: the launchers, and an entry in each engine that points at them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.install import engines, programs
from gpu_runtime.install.engines import Wanted
from gpu_runtime.install.launchers import (
    HOOK,
    NVIDIA_NAMES,
    WRAPPER,
    Launcher,
    has_nvidia_names,
    render_launchers,
)
from gpu_runtime.install.outcome import EngineOutcome, Outcome
from gpu_runtime.install.record import EngineFile, Record, digest, load_record, note_directories, save_steps
from gpu_runtime.install.remove import without_us
from gpu_runtime.install.transaction import File, Link, content_of, rewrite
from gpu_runtime.linux.programs import SYSTEM_PATH, find_programs, is_ours
from gpu_runtime.oci.runtime import find_runtime


def plan_install(
    bin_dir: str, config: str, settings: Settings, engine_files: Mapping[str, str], wanted: Wanted
) -> Outcome:
    """`engine_files` gives each engine's file. `wanted.program` is the wrapper's launcher in `bin_dir`."""
    record, outcome = load_record(bin_dir), Outcome()
    if engine_files:
        find_runtime(settings.runtimes)  # or every container of that engine would fail
    # Names that we took earlier stay ours, and must follow an upgrade.
    nvidia_names = wanted.replace or has_nvidia_names(bin_dir)
    _add_launchers(record, outcome, render_launchers(config, settings, bin_dir if nvidia_names else ""))
    if "docker" in engine_files and not nvidia_names:
        _add_docker_hook(record, outcome)
    for engine, path in engine_files.items():
        add_engine(record, outcome, engine, path, wanted)
    return _recorded(record, outcome)


def plan_engine(bin_dir: str, engine: str, path: str, wanted: Wanted) -> Outcome:
    """An engine's entry alone, for launchers that are already there."""
    record, outcome = load_record(bin_dir), Outcome()
    add_engine(record, outcome, engine, path, wanted)
    return _recorded(record, outcome)


def _recorded(record: Record, outcome: Outcome) -> Outcome:
    note_directories(record, [step.path for step in outcome.steps])
    # The record goes first, so that after a power cut it covers whatever was done.
    outcome.steps[:0] = save_steps(record)
    return outcome


def _add_launchers(record: Record, outcome: Outcome, launchers: list[Launcher]) -> None:
    for name, text, mtime_ns in launchers:
        path = os.path.join(record.bin_dir, name)
        if name not in NVIDIA_NAMES and os.path.lexists(path) and not is_ours(path):
            raise Refusal(
                f"{path} exists, and is not one of our launchers. Move it away, or use another --bin-dir."
            )
        outcome.steps += programs.place(record, path, File(os.fsencode(text), 0o755, mtime_ns=mtime_ns))
    others = [
        path
        for each in launchers
        if each.name in NVIDIA_NAMES
        for path in find_programs(each.name)
        if not is_ours(path) and os.path.realpath(os.path.dirname(path)) != os.path.realpath(record.bin_dir)
    ]
    if others:
        outcome.warnings.append(
            f"{others[0]} is still NVIDIA's, for whatever calls it by that path. "
            f"To replace it too, install with --bin-dir {os.path.dirname(others[0])}."
        )


def _add_docker_hook(record: Record, outcome: Outcome) -> None:
    """dockerd offers `--gpus` only if it finds a program of this name when it starts."""
    path = os.path.join(record.bin_dir, programs.DOCKER_HOOK)
    if not os.path.lexists(path):
        if taken := find_programs(programs.DOCKER_HOOK):
            path = taken[0]
        else:
            outcome.steps += programs.place(record, path, Link(HOOK))
    if os.path.lexists(path) and not is_ours(path) and not programs.is_placed(record, path, content_of(path)):
        outcome.warnings.append(
            f"{path} is not ours, and was left alone. `docker run --gpus` will call it, except for containers "
            "whose runtime is ours: use --set-as-default, or `docker run --runtime`."
        )
    elif os.path.realpath(os.path.dirname(path)) not in map(os.path.realpath, SYSTEM_PATH):
        outcome.warnings.append(
            f"`docker run --gpus` works only if {os.path.dirname(path)} is on dockerd's PATH."
        )


def _is_any_launcher(program: str) -> bool:
    """That of an earlier installation counts, even if it is gone."""
    return os.path.basename(program) == WRAPPER or is_ours(shutil.which(program) or os.devnull)


def add_engine(record: Record, outcome: Outcome, engine: str, config: str, wanted: Wanted) -> None:
    edit = engines.configure(engine, config, wanted, _is_any_launcher)
    steps = rewrite(edit.path, edit.before, edit.after, "engine")
    outcome.steps += steps
    outcome.warnings += edit.warnings
    outcome.engines.append(
        EngineOutcome(engine, edit.path, bool(steps), engines.restart_command(engine, config))
    )

    path = os.path.realpath(edit.path)
    earlier = record.engines.get(path)
    if steps or not earlier:
        changes = (*(earlier.changes if earlier and edit.before is not None else ()), *edit.changes)
        original = without_us(record, engine, path, edit.before)
        entry = EngineFile(engine, config, original, digest(edit.after), changes)
        record.engines[path] = _taken_over(entry, path, wanted)


def _taken_over(entry: EngineFile, path: str, wanted: Wanted) -> EngineFile:
    """After a move to another bin directory, `uninstall` goes back to before both, not to the old launcher."""
    programs_before = engines.programs_in(entry.engine, path, entry.original)
    old = programs_before.pop(wanted.name, "")
    if os.path.basename(old) != WRAPPER or not os.path.isabs(old):
        return entry
    other = load_record(os.path.dirname(old))
    inherited = other.engines[path].changes if path in other.engines else ()
    own = (each._replace(before=None) if each.key[-1] == wanted.name else each for each in entry.changes)
    entry = entry._replace(changes=(*inherited, *own))
    if old in programs_before.values():
        # The old installation is still in use under another name, so no earlier bytes are right.
        return entry._replace(written="")
    return entry._replace(original=without_us(other, entry.engine, path, entry.original))
