"""Brings a node's GPUs to a layout. Every GPU is planned, and every foreseeable refusal made, before any changes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpu_runtime.base.errors import Refusal, listed, quoted
from gpu_runtime.node.mig import locks
from gpu_runtime.node.mig.control import RESET_REQUIRED, MigControl, in_use
from gpu_runtime.node.mig.layouts import Entry, Layout
from gpu_runtime.node.mig.model import Partitioning, Step, Wanted
from gpu_runtime.node.mig.planner import kinds_of, plan_steps
from gpu_runtime.node.model import Gpu

Holders = Mapping[str, Sequence[str]]
"""In words, the containers and the pods that have each GPU or MIG device, by its UUID in lower case."""


class Target(NamedTuple):
    """One GPU that a layout selects."""

    gpu: Gpu
    now: Partitioning
    entry: Entry

    @property
    def wanted(self) -> Wanted:
        return self.entry.wanted_of(self.now)

    @property
    def lacks_profiles(self) -> bool:
        """Whether nothing can be planned until MIG is on, as with an older driver."""
        return self.entry.enabled and not (self.now.enabled or self.now.profiles)

    def difference(self, *, mode_only: bool = False) -> str:
        """Says how it differs from the layout, or gives an empty string."""
        now, wanted = self.now, self.wanted
        if now.enabled != wanted.enabled or (now.devices != wanted.devices and not mode_only):
            return f"GPU {self.gpu.index} has {Wanted(now.enabled, now.devices)}, and not {wanted}"
        if now.pending != wanted.enabled:
            return f"GPU {self.gpu.index} will turn MIG {'on' if now.pending else 'off'} at its next reset"
        return ""


class Change(NamedTuple):
    """What is to be done to one GPU. MIG is turned on before the steps, or off after them."""

    target: Target
    steps: Sequence[Step] = ()
    sets_mode: bool = False

    def losses(self) -> dict[str, str]:
        """Gives the UUID of each device that no container can have afterwards, with the step that takes it."""
        gpu, now, entry = self.target
        if entry.enabled and not now.enabled:
            return {gpu.uuid: "turn MIG on"}
        return {step.compute.uuid: str(step) for step in self.steps if step.compute and step.compute.uuid}

    def describe(self) -> list[str]:
        enabled = self.target.entry.enabled
        mode = [f"turn MIG {'on' if enabled else 'off'}"] if self.sets_mode else []
        steps = list(map(str, self.steps))
        return mode + steps if enabled else steps + mode


def find_targets(control: MigControl, gpus: Sequence[Gpu], layout: Layout) -> list[Target]:
    """Reads the GPUs that a layout may concern, and gives those that it selects and that have MIG."""
    concerned = [gpu for gpu in gpus if any(entry.may_select(gpu.index) for entry in layout.entries)]
    if failed := [gpu for gpu in concerned if gpu.fault]:
        cure = "Repair it, or use a layout that lists only the other GPUs."
        raise Refusal(failed[0].outage, cure=cure, code="devices.failed")
    found, targets, selects_any = control.read_each(concerned), [], False
    for gpu in concerned:
        if isinstance(now := found[gpu.uuid], Refusal):
            raise now
        if not (entries := [entry for entry in layout.entries if entry.selects(gpu.index, now)]):
            continue
        selects_any = True
        if now.capable:
            targets.append(Target(gpu, now, entries[-1]))
        elif entries[-1].enabled and entries[-1].indices is not None:
            cause = f"the layout {quoted(layout.name)} turns MIG on for GPU {gpu.index}, but the {gpu.name} has none"
            raise Refusal(cause, cure="Take it out of `devices`.", code="devices.no-mig")
    if not selects_any:
        raise Refusal(
            f"the layout {quoted(layout.name)} selects none of this node's {len(gpus)} GPUs",
            cure="Check its `devices` against `gpu-runtime-ctl list`, and its `device-filter` against `lspci -nn`, "
            'whose [10de:2330] is written "0x233010DE".',
            code="devices.none-selected",
        )
    return targets


def plan_change(control: MigControl, target: Target, holders: Holders, *, mode_only: bool = False) -> Change:
    """Plans one GPU. It refuses a layout that does not fit, or that would take a device from its holder."""
    gpu, now, entry = target
    if not target.difference(mode_only=mode_only):
        return Change(target)
    users = {
        compute.uuid: [*holders.get(compute.uuid.lower(), ()), *control.name_processes(compute.pids)]
        for instance in now.instances
        for compute in instance.compute
    }
    steps: list[Step] = []
    if not (target.lacks_profiles or (mode_only and entry.enabled)):
        steps = _plan_steps(target, busy=[uuid for uuid, names in users.items() if names])
    for step in steps:
        if step.compute and (names := users.get(step.compute.uuid)):
            raise in_use(gpu, str(step), names)
    turns_on = entry.enabled and not now.enabled
    if turns_on and (names := [*holders.get(gpu.uuid.lower(), ()), *control.name_processes(now.pids)]):
        raise in_use(gpu, "turn MIG on", names)
    return Change(target, steps, sets_mode=not now.enabled == now.pending == entry.enabled)


def _plan_steps(target: Target, busy: Sequence[str]) -> list[Step]:
    gpu, wanted, kinds = target.gpu, target.wanted, kinds_of(target.now)
    if unknown := [name for name in wanted.devices if name not in kinds]:
        raise Refusal(
            f"GPU {gpu.index} ({gpu.name}) has no MIG profile {unknown[0]}",
            cure=f"Choose from: {listed((profile.name for profile in target.now.profiles), 20)}.",
            code="devices.unknown-mig-profile",
        )
    steps = plan_steps(target.now, Counter({kinds[name]: n for name, n in wanted.devices.items()}), busy)
    if steps is None:
        raise Refusal(
            f"{wanted} do not fit on GPU {gpu.index} ({gpu.name}), in any placement",
            cure="Ask for fewer or smaller devices. `nvidia-smi mig -lgipp` shows where each can be.",
            code="devices.mig-does-not-fit",
        )
    return steps


def apply_layout(
    control: MigControl,
    gpus: Sequence[Gpu],
    layout: Layout,
    find_holders: Callable[[], Holders],
    on_done: Callable[[Change], None],
    *,
    mode_only: bool = False,
    on_planned: Callable[[Sequence[Change]], None] | None = None,
) -> None:
    """Changes the GPUs that differ from the layout, and calls `on_done` for each GPU that it selects.

    `on_planned` is called before the first change, and can still refuse them all.
    A GPU that needs a reset counts as done, and is refused only at the end, so that one reboot serves them all.
    """
    with contextlib.ExitStack() as held:
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):
            if gpu.mig_capable and any(entry.may_select(gpu.index) for entry in layout.entries):
                held.enter_context(locks.partitioning(control.settings, gpu))
        targets = find_targets(control, gpus, layout)
        holders = find_holders() if any(target.difference() for target in targets) else {}
        changes = [plan_change(control, target, holders, mode_only=mode_only) for target in targets]
        if on_planned:
            on_planned(changes)
        unreset = []
        for change in changes:
            try:
                done = _carry_out(control, change, mode_only)
            except Refusal as refusal:
                if refusal.code != RESET_REQUIRED:
                    raise
                unreset.append(refusal)
                done = change._replace(steps=()) if change.target.entry.enabled else change
            on_done(done)
    if unreset:
        cause = "; ".join(refusal.cause for refusal in unreset)
        cure = "Reboot, or run `nvidia-smi -r` with `-i` and its index. Then apply the layout again."
        raise Refusal(cause, cure=cure, code=RESET_REQUIRED)


def _carry_out(control: MigControl, change: Change, mode_only: bool) -> Change:
    """Changes one GPU, and gives what was done."""
    gpu, _, entry = change.target
    if change.sets_mode and entry.enabled:
        control.set_mode(gpu, True)
    if change.target.lacks_profiles and not mode_only:
        target = change.target._replace(now=control.read(gpu))
        try:
            change = Change(target, _plan_steps(target, busy=()), sets_mode=True)
        except Refusal:
            control.set_mode(gpu, False)
            raise
    control.take_steps(gpu, change.steps)
    if change.sets_mode and not entry.enabled:
        control.set_mode(gpu, False)
    return change
