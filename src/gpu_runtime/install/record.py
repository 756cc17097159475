"""What `install` did for one bin directory, so that `uninstall` can undo it. See docs/installing.md.

Its place does not depend on our configuration: `state-dir` is lost at each boot and may be deleted at any
time, and `uninstall` has to work when the configuration is broken or gone.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import ENGINES, Change
from gpu_runtime.install.transaction import File, Link, Step, content_of, missing_directories, rewrite
from gpu_runtime.linux import identity
from gpu_runtime.linux.programs import SYSTEM_PATH

FORMAT_VERSION = 1


class EngineFile(NamedTuple):
    engine: str
    config: str
    """The file that the operator named, which can differ from the one that was edited."""
    original: bytes | None
    written: str
    changes: tuple[Change, ...]


class Kept(NamedTuple):
    """What a program of ours replaced: a link to `link`, or else the file that is now at `copy`."""

    link: str = ""
    copy: str = ""
    mode: int = 0
    owner: tuple[int, int] | None = None
    mtime_ns: int | None = None


class Placed(NamedTuple):
    written: str
    kept: Kept | None


@dataclass
class Record:
    bin_dir: str
    saved: bytes | None = None
    engines: dict[str, EngineFile] = field(default_factory=dict)
    programs: dict[str, Placed] = field(default_factory=dict)
    directories: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return record_path(self.bin_dir)


def digest(content: bytes | File | Link) -> str:
    if isinstance(content, Link):
        return f"link:{content.target}"
    return "sha256:" + hashlib.sha256(content.data if isinstance(content, File) else content).hexdigest()


def default_bin_dir() -> str:
    return "/usr/local/bin" if identity.is_real_root() else os.path.expanduser("~/.local/bin")


def _usual_bin_dirs() -> tuple[str, ...]:
    return SYSTEM_PATH if identity.is_real_root() else (default_bin_dir(),)


def record_path(bin_dir: str) -> str:
    """A bin directory out of the usual holds its own record, so a private installation writes nowhere else."""
    real = os.path.realpath(bin_dir)
    if real not in map(os.path.realpath, _usual_bin_dirs()):
        return os.path.join(real, ".gpu-runtime-install.json")
    if identity.is_real_root():
        return f"/var/lib/gpu-runtime/install{real.replace('/', '-')}.json"
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(os.path.realpath(state), "gpu-runtime/install.json")


def recorded_bin_dirs() -> list[str]:
    return [each for each in _usual_bin_dirs() if os.path.exists(record_path(each))]


def load_record(bin_dir: str) -> Record:
    """An empty one, if there is none."""
    path = record_path(bin_dir)
    content = content_of(path)
    if content is None:
        return Record(bin_dir)
    without = (
        "Or delete it: `uninstall` then still removes our entries, but cannot bring back what they replaced."
    )
    # It names files to write, and what to write in them.
    if isinstance(content, Link) or content.mode & 0o022 or os.lstat(path).st_uid not in (0, os.geteuid()):
        raise Refusal(
            f"others can change the install record {path}. Run this as its owner, with mode 600. {without}"
        )
    try:
        document = json.loads(content.data)
        if document["version"] != FORMAT_VERSION:
            raise Refusal(
                f"the install record {path} has format {document['version']}, and this gpu-runtime reads "
                f"{FORMAT_VERSION}. Use the release that wrote it. {without}"
            )
        return Record(
            bin_dir,
            content.data,
            {name: _engine_file(each) for name, each in document["engines"].items()},
            {name: _placed(each) for name, each in document["programs"].items()},
            [str(each) for each in document["directories"]],
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"the install record {path} is damaged. Restore it from a backup. {without}") from None


def _engine_file(fields: dict[str, Any]) -> EngineFile:
    if fields["engine"] not in ENGINES:
        raise KeyError(fields["engine"])
    original = None if fields["original"] is None else base64.b64decode(fields["original"], validate=True)
    changes = tuple(Change(**{**each, "key": tuple(each["key"])}) for each in fields["changes"])
    return EngineFile(fields["engine"], fields["config"], original, fields["written"], changes)


def _placed(fields: dict[str, Any]) -> Placed:
    kept = fields["kept"] and Kept(**fields["kept"])
    return Placed(
        fields["written"], kept and kept._replace(owner=kept.owner and (kept.owner[0], kept.owner[1]))
    )


def note_directories(record: Record, paths: list[str]) -> None:
    created = (directory for path in paths for directory in missing_directories(path))
    record.directories = sorted({*record.directories, *created})


def save_steps(record: Record) -> list[Step]:
    """Launchers can be told by their text, so they alone need no record."""
    own = (os.path.join(record.bin_dir, ""), os.path.join(os.path.realpath(record.bin_dir), ""))
    needed = record.engines or any(
        each.kept or not path.startswith(own) for path, each in record.programs.items()
    )
    if not needed and not (record.saved and record.programs):
        return rewrite(record.path, record.saved, None, "record")
    note_directories(record, [record.path])
    document = {
        "version": FORMAT_VERSION,
        "bin_dir": os.path.realpath(record.bin_dir),
        "engines": {
            path: {
                **each._asdict(),
                "original": None if each.original is None else base64.b64encode(each.original).decode(),
                "changes": [change._asdict() for change in each.changes],
            }
            for path, each in record.engines.items()
        },
        "programs": {
            path: {"written": each.written, "kept": each.kept and each.kept._asdict()}
            for path, each in record.programs.items()
        },
        "directories": record.directories,
    }
    # An engine's file can hold registry passwords.
    data = json.dumps(document, indent=2, default=str).encode() + b"\n"
    return rewrite(record.path, record.saved, data, "record", 0o600)
