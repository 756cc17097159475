"""Keeps the GPUs watched, and the ledger told.

One child watches all that work. A GPU that fails becomes a suspect and is left out of it, so that it cannot
hang or crash the watch over the others. After the quiet period a child of its own tries it again.
"""

from __future__ import annotations

import select
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gpu_runtime.base.errors import reason
from gpu_runtime.base.notices import Notices
from gpu_runtime.node.health.ledger import FaultStore
from gpu_runtime.node.health.policy import Policy
from gpu_runtime.node.health.watch import Report, Watch
from gpu_runtime.node.model import Gpu

_TICK_MILLISECONDS = 250
_RESTART_SECONDS = 5
# Each try of a hung GPU may leave a process stuck in the driver, so the tries grow rarer.
_MOST_QUIET_PERIODS = 8


class Subject(NamedTuple):
    libraries: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    timeout: float = 0


class Monitor:
    def __init__(self, policy: Policy, ledger: FaultStore, on_stale: Callable[[], None]) -> None:
        """`on_stale` is called when a GPU is no longer as it was described."""
        self.problem = "DP_DISABLE_HEALTHCHECKS is all." if policy.is_off else ""
        """Why the GPUs are not being watched."""
        self._policy, self._ledger, self._on_stale = policy, ledger, on_stale
        self._wanted = self._subject = self._settled_on = Subject()
        self._settled = threading.Condition()
        self._gpus: dict[str, Gpu] = {}
        self._watch: Watch | None = None
        self._outgoing: Watch | None = None
        self._trial: Watch | None = None
        self._suspects: dict[str, float] = {}
        self._patience: dict[str, int] = {}
        self._layouts: dict[str, object] = {}
        self._restart_at = 0.0
        self._notices = Notices()
        self.thread = threading.Thread(target=self._run, name="health", daemon=True)

    def watch(self, subject: Subject, wait: float) -> None:
        """Waits a while for events to be subscribed to, since an earlier one would be missed."""
        if not self._policy.is_off:
            with self._settled:
                self._wanted = subject
                self._settled.wait_for(lambda: self._settled_on == subject, wait)

    def _run(self) -> None:
        while True:
            try:
                self._adopt(self._wanted)
                self._arrange()
            except OSError as error:
                self._cannot_watch(reason(error))
            if self._watch is None or self._watch.armed:
                with self._settled:
                    self._settled_on = self._subject
                    self._settled.notify_all()
            watches = [each for each in (self._outgoing, self._watch, self._trial) if each]
            poller = select.poll()
            for watch in watches:
                poller.register(watch.fd, select.POLLIN)
            poller.poll(_TICK_MILLISECONDS if watches else _TICK_MILLISECONDS / 2)
            for watch in watches:
                for report in watch.read():
                    self._take(watch, report)

    def _adopt(self, subject: Subject) -> None:
        if subject == self._subject:
            return
        if subject.libraries != self._subject.libraries:
            # What failed under a driver that was going away says nothing about the next.
            for watch in filter(None, (self._outgoing, self._watch, self._trial)):
                watch.ended = True
            self._suspects, self._patience, self._restart_at = {}, {}, 0
            self._ledger.forget_failed_probes()
        self._subject, self._gpus = subject, {gpu.uuid: gpu for gpu in subject.gpus}
        self._layouts = {}
        for gpu in subject.gpus:
            if gpu.fault and gpu.uuid not in self._suspects:
                self._suspect(gpu, gpu.fault)

    def _arrange(self) -> None:
        working = [uuid for uuid in self._gpus if uuid not in self._suspects]
        if self._watch and (self._watch.ended or self._watch.uuids != set(working)):
            # It stays until its successor has subscribed, so that no event falls between the two.
            if self._outgoing:
                self._watch.close()
            self._outgoing, self._watch = self._outgoing or self._watch, None
        if self._outgoing and (self._outgoing.ended or not working or (self._watch and self._watch.armed)):
            self._outgoing.close()
            self._outgoing = None
        if self._trial and (self._trial.ended or self._trial.armed):
            self._trial.close()
            self._trial = None
        now = time.monotonic()
        if now < self._restart_at:
            return
        if working and not self._watch:
            self._watch = self._start(working)
        due = [uuid for uuid, at in self._suspects.items() if at <= now and uuid in self._gpus]
        if due and not self._trial:
            uuid = min(due, key=self._suspects.__getitem__)
            self._patience[uuid] = min(2 * self._patience.get(uuid, 1), _MOST_QUIET_PERIODS)
            self._put_off(uuid)
            self._trial = self._start([uuid])

    def _start(self, uuids: list[str]) -> Watch:
        return Watch(self._subject.libraries, uuids, self._policy.poll_interval, self._subject.timeout)

    def _take(self, watch: Watch, report: Report) -> None:
        gpu = self._gpus.get(report.get("gpu", ""))
        if gpu is None:
            if watch is self._watch and "fault" in report and "gpu" not in report:
                self._cannot_watch(report["fault"])
            elif watch is self._watch and "round" in report:
                self.problem = ""
                self._notices.say([])
        elif "xid" in report:
            self._ledger.saw_xid(gpu, report["xid"], *report["instance"])
        elif "fault" in report:
            self._suspect(gpu, report["fault"])
        elif watch is self._trial:
            # It is healthy once the main watch has it, and hears of its next XID.
            self._suspects.pop(gpu.uuid, None)
        elif gpu.uuid not in self._suspects:
            self._patience.pop(gpu.uuid, None)
            self._ledger.answered(gpu)
            self._compare(gpu, report["mig"])

    def _suspect(self, gpu: Gpu, why: str) -> None:
        self._ledger.failed(gpu, why)
        self._put_off(gpu.uuid)

    def _put_off(self, uuid: str) -> None:
        self._suspects[uuid] = time.monotonic() + self._policy.quiet_period * self._patience.get(uuid, 1)

    def _compare(self, gpu: Gpu, layout: list[str] | None) -> None:
        """procfs shows no change of MIG mode, and in a container no change of instances either."""
        described = [mig.uuid for mig in gpu.mig_devices] if gpu.mig_enabled else None
        if (gpu.fault or layout != described) and self._layouts.get(gpu.uuid, ()) != layout:
            self._on_stale()
        self._layouts[gpu.uuid] = layout

    def _cannot_watch(self, why: str) -> None:
        """No GPU is to blame, and taking them all out of service would get every new pod rejected."""
        self._restart_at = time.monotonic() + _RESTART_SECONDS
        self.problem = f"the GPUs' health is not being watched: {why}. See whether `nvidia-smi` works."
        self._notices.say([self.problem])
