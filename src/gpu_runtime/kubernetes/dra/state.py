"""The record of each prepared claim: one file, replaced atomically. `ps` reads it too, without gRPC."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.kubernetes.dra.claim import Reference, Result
from gpu_runtime.kubernetes.dra.names import driver_dir
from gpu_runtime.linux import files

SET_ASIDE = ".corrupt"
"""Added to the name of a file that is no record, until its claim is unprepared."""

_FORMAT = 1
_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}")


class Record(NamedTuple):
    claim: Reference
    boot_id: str
    spec: str
    """The path of its CDI spec."""
    results: tuple[Result, ...]
    uuids: dict[str, str]
    """By device name."""


class Store:
    def __init__(self, kubelet_root_dir: str, on_damage: Callable[[str, str], None] | None = None) -> None:
        """`on_damage` is given the path of a file that is no record, and the reason."""
        self.directory = os.path.join(driver_dir(kubelet_root_dir), "claims")
        self._on_damage = on_damage

    def path(self, uid: str) -> str:
        if not _UID.fullmatch(uid):
            raise Refusal(f"{quoted(uid)} is not the UID of a claim. Check what is calling the driver.")
        return os.path.join(self.directory, f"{uid}.json")

    def read(self, uid: str) -> Record | None:
        path = self.path(uid)
        try:
            return _decode(json.loads(files.read_bytes(path)), uid)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            if self._on_damage:
                self._on_damage(path, f"it lacks {error}" if isinstance(error, KeyError) else reason(error))
            return None

    def read_all(self) -> list[Record]:
        uids = (
            name.removesuffix(".json") for name in files.list_names(self.directory) if name.endswith(".json")
        )
        return [record for uid in uids if _UID.fullmatch(uid) and (record := self.read(uid))]

    def set_aside(self) -> list[str]:
        """The paths of those whose claims have not been prepared again."""
        names = files.list_names(self.directory)
        return [
            os.path.join(self.directory, name)
            for name in names
            if name.endswith(SET_ASIDE) and name.removesuffix(SET_ASIDE) not in names
        ]

    def write(self, record: Record) -> None:
        document = {
            "version": _FORMAT,
            "claim": record.claim._asdict(),
            "boot_id": record.boot_id,
            "spec": record.spec,
            "devices": [each._asdict() | {"uuid": record.uuids[each.device]} for each in record.results],
        }
        data = json.dumps(document, indent=2).encode() + b"\n"
        try:
            os.makedirs(self.directory, 0o750, exist_ok=True)
            files.replace_file(self.path(record.claim.uid), data, 0o600, durable=True)
        except OSError as error:
            raise Refusal(
                f"cannot record the claim in {reason(error)}. Make it writable, with room."
            ) from None


def _decode(document: Any, uid: str) -> Record:
    def field(holder: Any, key: str, kind: type = str) -> Any:
        if not isinstance(holder[key], kind):
            raise ValueError(f"its {key} is not a {kind.__name__}")
        return holder[key]

    if document["version"] != _FORMAT:
        raise ValueError(
            f"it has version {quoted(str(document['version']))}, and this release reads {_FORMAT}"
        )
    claim = Reference(*(field(document["claim"], key) for key in Reference._fields))
    if claim.uid != uid:
        raise ValueError("it describes another claim")
    devices = field(document, "devices", list)
    return Record(
        claim,
        field(document, "boot_id"),
        field(document, "spec"),
        tuple(
            Result(field(each, "request"), field(each, "device"), field(each, "admin", bool))
            for each in devices
        ),
        {each["device"]: field(each, "uuid") for each in devices},
    )
