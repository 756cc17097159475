"""Dynamic MIG: creates a claim's MIG instances, and destroys those whose claims are no longer prepared.

There is one way to destroy, and it needs only the records. It serves an unprepare, a prepare that has failed,
and whatever a crash has left.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.claims import SET_ASIDE, ClaimStore
from gpu_runtime.kubernetes.dra.partition_store import (
    FILLING,
    MADE,
    PLANNED,
    GpuRecord,
    Partition,
    PartitionStore,
)
from gpu_runtime.node.mig import locks
from gpu_runtime.node.mig.control import MigControl
from gpu_runtime.node.mig.model import Partitioning, Placement, Step, step_to_fill, steps_to_destroy
from gpu_runtime.node.mig.planner import can_coexist
from gpu_runtime.node.model import Gpu

_HOPPER = 9  # NVML_DEVICE_ARCH_HOPPER, the first whose mode changes without a reset
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 300


class Survey(NamedTuple):
    """A GPU's instances, and whose they are. Any that is in neither set is an administrator's."""

    now: Partitioning
    claimed: frozenset[Placement] = frozenset()
    left_over: frozenset[Placement] = frozenset()
    """Ours, of claims that have ended, and not destroyed yet."""
    can_be_whole: bool = False
    """MIG is off, or we expect to turn it off when the last claim ends."""


class Hardware(NamedTuple):
    """The node's GPUs, and the means to change them."""

    control: MigControl
    gpus: Sequence[Gpu]


class Partitioner:
    """Any thread may use it. Each GPU has a lock of its own, which other processes heed too."""

    def __init__(
        self,
        store: PartitionStore,
        claims: ClaimStore,
        hardware: Callable[[], Hardware | None],
        on_change: Callable[[], None],
    ) -> None:
        self.problems: dict[str, str] = {}
        """Why a GPU still has something that no claim needs, by its UUID. It is replaced, and never changed."""
        self._store, self._claims, self._hardware, self._on_change = store, claims, hardware, on_change
        self._calls, self._lock = Counter[str](), threading.Lock()
        self._sweep_due = threading.Event()
        self.thread = threading.Thread(target=self._keep_swept, name="partitions", daemon=True)

    def survey(self, control: MigControl, gpus: Sequence[Gpu]) -> dict[str, Survey | Refusal]:
        """Looks at GPUs without their locks. A record outlives its instance, so it is read both before and after."""
        before = {gpu.uuid: self._store.read(gpu.uuid) for gpu in gpus}
        serving = set(self._calls)
        surveys: dict[str, Survey | Refusal] = {}
        for uuid, now in control.read_each(gpus).items():
            if isinstance(now, Refusal):
                surveys[uuid] = now
                continue
            after, claimed, left_over = self._store.read(uuid), set[Placement](), set[Placement]()
            for partition in (*before[uuid].partitions, *after.partitions):
                if instance := partition.find_in(now.instances):
                    is_live = partition.claim in serving or self._is_live(partition.claim)
                    (claimed if is_live else left_over).add(instance.placement)
            owns_mode = (before[uuid].owns_mode or after.owns_mode) and uuid not in self.problems
            surveys[uuid] = Survey(
                now, frozenset(claimed), frozenset(left_over), owns_mode or not now.enabled
            )
        return surveys

    @contextlib.contextmanager
    def serving(self, uid: str) -> Iterator[None]:
        """Surrounds a prepare or an unprepare. If that leaves the claim with no record, its instances go.

        One that cannot be destroyed fails no call, since a pod could then never end. It is tried again later.
        """
        with self._lock:
            self._calls = self._calls + Counter([uid])
        try:
            yield
        finally:
            try:
                self.sweep(ending=uid)
            finally:
                with self._lock:
                    self._calls = self._calls - Counter([uid])
            if self.problems:
                self._on_change()
                self._sweep_due.set()

    def create(self, control: MigControl, gpu: Gpu, uid: str, placements: Sequence[Placement]) -> None:
        """Gives a claim these instances, each filled by one MIG device. It finishes what an earlier call began."""
        with locks.partitioning(control.settings, gpu):
            now, record, _ = self._destroy_unneeded(control, gpu, ending="")
            own = [partition for partition in record.partitions if partition.claim == uid]
            absent = [place for place in placements if not any(partition.is_at(place) for partition in own)]
            _check_room(gpu, now, absent)
            unfilled = [one.placement for one in now.instances if not one.compute] + absent
            if not (unfilled := [placement for placement in unfilled if placement in placements]):
                return
            planned = tuple(Partition(uid, placement.profile.id, placement.start) for placement in absent)
            record = GpuRecord(record.partitions + planned, record.owns_mode or not now.enabled)
            try:
                self._store.write(gpu.uuid, record)
                if not now.enabled:
                    control.set_mode(gpu, True)
                control.take_steps(gpu, [Step("create", placement) for placement in absent])
                partitions = (
                    partition._replace(stage=FILLING) if any(map(partition.is_at, unfilled)) else partition
                    for partition in record.partitions
                )
                self._store.write(gpu.uuid, record._replace(partitions=tuple(partitions)))
                control.take_steps(gpu, [step_to_fill(place, place.profile.slices) for place in unfilled])
                self._settle(control, gpu)
            finally:
                self._on_change()
            structlog.get_logger().info(
                "mig created", gpu=gpu.uuid, uid=uid, instances=list(map(str, unfilled))
            )

    def sweep(self, ending: str = "") -> None:
        """Tidies each GPU that has something unneeded. With `ending`, only those that this claim has been on."""
        for uuid in self._store.uuids():
            problem = ""
            try:
                record = self._store.read(uuid)
                unneeded = {one.claim for one in record.partitions if not self._is_live(one.claim, ending)}
                if ending and ending not in unneeded:
                    continue
                if unneeded or (record.owns_mode and not record.partitions):
                    self._tidy(uuid, ending)
            except (Refusal, OSError) as error:
                problem = f"what dynamic MIG made on {uuid} cannot be removed yet: {reason(error)}"
            self._note_problem(uuid, problem)

    def _note_problem(self, uuid: str, problem: str) -> None:
        with self._lock:
            others = {other: text for other, text in self.problems.items() if other != uuid}
            before, self.problems = self.problems, others | ({uuid: problem} if problem else {})
        if before != self.problems:
            self._on_change()

    def _keep_swept(self) -> None:
        """Sweeps once the GPUs are known, and then again while something is left."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            while not self._hardware():
                time.sleep(0.25)
            self.sweep()
            self._sweep_due.wait(pause if self.problems else _LONGEST_RETRY_SECONDS)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            if self._sweep_due.is_set():
                self._sweep_due.clear()
                pause = _FIRST_RETRY_SECONDS
                time.sleep(pause)

    def _is_live(self, uid: str, ending: str = "") -> bool:
        """Whether a claim is prepared, or being served by a call other than the one that is `ending`."""
        if self._calls[uid] > (uid == ending):
            return True
        return any(os.path.lexists(self._claims.path(uid) + suffix) for suffix in ("", SET_ASIDE))

    def _tidy(self, uuid: str, ending: str) -> None:
        """Destroys what no claim needs, and turns MIG off again if we turned it on and nothing is left."""
        hardware = self._hardware()
        gpu = next((gpu for gpu in hardware.gpus if gpu.uuid == uuid), None) if hardware else None
        if not hardware or not gpu:
            raise Refusal("the GPU is not found", cure="See `gpu-runtime-ctl list`.", code="node.no-gpu")
        with locks.partitioning(hardware.control.settings, gpu):
            now, record, refusals = self._destroy_unneeded(hardware.control, gpu, ending)
            if refusals:
                raise refusals[0]
            if record.owns_mode and not now.instances:
                if now.enabled or now.pending:
                    hardware.control.set_mode(gpu, False)
                self._store.write(uuid, GpuRecord())
                self._on_change()

    def _destroy_unneeded(
        self, control: MigControl, gpu: Gpu, ending: str
    ) -> tuple[Partitioning, GpuRecord, list[Refusal]]:
        """Gives the GPU and its record as they are afterwards, and why any instance could not be destroyed."""
        now, record = self._settle(control, gpu)
        # An instance that was offered as it is, while dynamic MIG was off, may have gone to another claim.
        claimed = {uuid for claim in self._claims.read_all() for uuid in claim.uuids.values()}
        unneeded = [
            instance
            for partition in record.partitions
            if not self._is_live(partition.claim, ending) and partition.uuid not in claimed
            if (instance := partition.find_in(now.instances))
        ]
        refusals = []
        for instance in unneeded:
            try:
                control.take_steps(gpu, steps_to_destroy(instance))
                structlog.get_logger().info("mig destroyed", gpu=gpu.uuid, instance=str(instance.placement))
            except Refusal as refusal:
                refusals.append(refusal)
        if len(refusals) < len(unneeded):
            self._on_change()
            now, record = self._settle(control, gpu)
        return now, record, refusals

    def _settle(self, control: MigControl, gpu: Gpu) -> tuple[Partitioning, GpuRecord]:
        """Reads a GPU under its lock, and narrows its record to what exists."""
        now, record, partitions = control.read(gpu), self._store.read(gpu.uuid), []
        for partition in record.partitions:
            if instance := partition.find_in(now.instances):
                uuid = instance.compute[0].uuid if instance.compute else ""
                partitions.append(partition._replace(stage=MADE if uuid else PLANNED, uuid=uuid))
        settled = record._replace(partitions=tuple(partitions))
        if settled != record:
            self._store.write(gpu.uuid, settled)
        return now, settled


def is_partitionable(gpu: Partitioning) -> bool:
    """Whether instances can be made on demand. An Ampere's mode is never changed, since that takes a reset."""
    return bool(gpu.profiles) and (gpu.enabled or gpu.architecture >= _HOPPER)


def _check_room(gpu: Gpu, now: Partitioning, placements: Sequence[Placement]) -> None:
    if not is_partitionable(now):
        cure = "Create the pod and its claim again."
        raise Refusal(f"GPU {gpu.index} has left MIG mode", cure=cure, code="kubernetes.unknown-device")
    present = [instance.placement for instance in now.instances]
    for index, placement in enumerate(placements):
        others = [*present, *placements[:index]]
        if not can_coexist(now, [*others, placement]):
            in_the_way = ", ".join(
                map(str, [other for other in others if other.overlaps(placement)] or others)
            )
            raise Refusal(
                f"GPU {gpu.index} has no room for {placement}, because of {in_the_way}",
                cure="Wait for that instance's pod to end, or create the pod and its claim again.",
                code="kubernetes.device-in-use",
            )
