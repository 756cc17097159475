"""The faults in force, for each physical GPU and MIG device. A replica has no health of its own."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import structlog
from voluptuous import Required

from gpu_runtime.base.errors import reason
from gpu_runtime.config.validation import all_of, check, integer, rule, table, text
from gpu_runtime.linux import files
from gpu_runtime.node.health.policy import FATAL_XIDS, Policy
from gpu_runtime.node.model import Gpu, MigDevice

_FILE_NAME = "gpu-faults.json"
_FORMAT = 1
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_SCHEMA = all_of(
    table({Required("version"): rule(str(_FORMAT), lambda version: version == _FORMAT)}, allow_unknown=True),
    table({Required("boot_id"): text, Required("xids"): table({str: integer()})}, allow_unknown=True),
)


def boot_id(host_root: str) -> str:
    """Gives the kernel's id for this boot, which tells a file of ours from one of an earlier boot."""
    return (files.read_text(files.under(host_root, _BOOT_ID)) or files.read_text(_BOOT_ID) or "").strip()


class FaultFile:
    """The file in which fatal faults outlast the process, until the next boot.

    It is written to the first of `directories` that takes it, and read from them all.
    """

    def __init__(self, directories: list[str], host_root: str) -> None:
        self._paths = [os.path.join(directory, _FILE_NAME) for directory in directories]
        self._boot_id = boot_id(host_root)

    def read(self) -> dict[str, int]:
        """Gives this boot's XIDs, by UUID. A damaged file costs only a warning."""
        xids: dict[str, int] = {}
        for path in filter(os.path.exists, self._paths):
            try:
                document = check(json.loads(files.read_bytes(path)), _SCHEMA)
            except (OSError, ValueError, RecursionError) as error:
                message = (
                    f"the faults in {path} cannot be read, and are forgotten: {reason(error)}. Remove it."
                )
                structlog.get_logger().warning("warning", message=message)
                continue
            if document["boot_id"] == self._boot_id:
                xids |= document["xids"]
        return xids

    def write(self, xids: dict[str, int]) -> None:
        data = json.dumps({"version": _FORMAT, "boot_id": self._boot_id, "xids": xids}, indent=2) + "\n"
        problems = []
        for path in self._paths:
            try:
                os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
                files.replace_file(path, data.encode())
                return
            except OSError as error:
                problems.append(reason(error))
        message = f"a restart will forget this fault: {'; '.join(problems)}. Make state-dir writable."
        structlog.get_logger().warning("warning", message=message)


class Fault(NamedTuple):
    """Why a device is unhealthy: an XID, or else a failed probe. A fatal one lasts until the next boot."""

    reason: str
    xid: int | None = None
    last_seen: float = 0

    @property
    def is_fatal(self) -> bool:
        return self.xid in FATAL_XIDS


def _of_xid(xid: int) -> Fault:
    meaning = f" ({FATAL_XIDS[xid]})" if xid in FATAL_XIDS else ""
    return Fault(f"XID {xid}{meaning}", xid, time.monotonic())


class FaultStore:
    """The faults in force, by UUID. It calls `on_change` when one begins or ends.

    Any thread may use it. Its tables are replaced and never changed, so readers need no lock.
    """

    def __init__(self, policy: Policy, file: FaultFile, on_change: Callable[[], None]) -> None:
        self._policy, self._file, self._on_change = policy, file, on_change
        self._lock = threading.Lock()
        self.faults: dict[str, Fault] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self._replace({uuid: _of_xid(xid) for uuid, xid in file.read().items() if policy.counts(xid)})

    def fault_of(self, gpu: Gpu, mig: MigDevice | None = None) -> Fault | None:
        """Gives the fault of a GPU or of one MIG device. A part shares its GPU's fault, and the whole any part's."""
        faults = self.faults
        for uuid in (gpu.uuid, *(part.uuid for part in ([mig] if mig else gpu.mig_devices))):
            if uuid in faults:
                return faults[uuid]
        return Fault(gpu.fault) if gpu.fault else None

    def saw_xid(self, gpu: Gpu, xid: int, gpu_instance: int | None, compute_instance: int | None) -> None:
        """Counts an XID. If the policy calls it a fault, it is that of the instance it names, or else the GPU's."""
        with self._lock:
            self.xid_counts = self.xid_counts + Counter([(gpu.uuid, xid)])
        if self._policy.counts(xid):
            struck = [
                mig.uuid
                for mig in gpu.mig_devices
                if mig.gpu_instance == gpu_instance and compute_instance in (None, mig.compute_instance)
            ]
            self._add(struck or [gpu.uuid], _of_xid(xid))

    def failed(self, gpu: Gpu, why: str) -> None:
        """Records a failed probe."""
        self._add([gpu.uuid], Fault(why, None, time.monotonic()))

    def answered(self, gpu: Gpu) -> None:
        """Records a good probe, which ends the transient faults that have been quiet for long enough."""
        own = {gpu.uuid, *(mig.uuid for mig in gpu.mig_devices)}
        since = time.monotonic() - self._policy.quiet_period
        self._drop(lambda uuid, fault: uuid in own and not fault.is_fatal and fault.last_seen <= since)

    def forget_failed_probes(self) -> None:
        self._drop(lambda _, fault: fault.xid is None)

    def _add(self, uuids: list[str], fault: Fault) -> None:
        with self._lock:
            new = {uuid: fault for uuid in uuids if not self.faults.get(uuid, Fault("")).is_fatal}
            faults = self.faults | new
            if new and fault.is_fatal:
                self._file.write({uuid: known.xid or 0 for uuid, known in faults.items() if known.is_fatal})
            self._replace(faults)

    def _drop(self, is_over: Callable[[str, Fault], bool]) -> None:
        with self._lock:
            self._replace({uuid: fault for uuid, fault in self.faults.items() if not is_over(uuid, fault)})

    def _replace(self, faults: dict[str, Fault]) -> None:
        before, self.faults = self.faults, faults
        ended = before.keys() - faults.keys()
        begun = [uuid for uuid in faults if uuid not in before or before[uuid].reason != faults[uuid].reason]
        log = structlog.get_logger()
        for uuid in ended:
            log.info("recovered", device=uuid)
        for uuid in begun:
            log.error("unhealthy", device=uuid, reason=faults[uuid].reason, fatal=faults[uuid].is_fatal)
        if ended or begun:
            self._on_change()
