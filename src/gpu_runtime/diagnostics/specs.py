"""Verdicts on CDI specs."""

from __future__ import annotations

from typing import NamedTuple

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi import generate
from gpu_runtime.cdi.read import read_spec
from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.cdi.stale import find_stale
from gpu_runtime.config.settings import Settings
from gpu_runtime.node.load import load_node, scope_of
from gpu_runtime.request.read import request_for_everything

_MOST_SHOWN = 4


class Verdict(NamedTuple):
    path: str
    status: str
    """ok, invalid, conflicting or stale."""
    problems: tuple[str, ...] = ()
    cure: str = ""

    def summary(self) -> list[str]:
        more = len(self.problems) - _MOST_SHOWN
        return [
            *self.problems[:_MOST_SHOWN],
            *([f"and {more} more"] if more > 0 else []),
            *filter(None, [self.cure]),
        ]


def check_specs(settings: Settings, paths: list[str]) -> list[Verdict]:
    """With no paths, every spec in cdi-spec-dirs."""
    registry = load_registry(settings.cdi_spec_dirs)
    try:
        node = load_node(settings, scope_of(request_for_everything("CDI", settings)), [])
    except Refusal:
        node = None
    verdicts = []
    for path in paths or sorted([*registry.specs, *registry.broken]):
        try:
            spec = registry.specs.get(path) or read_spec(path)
        except ValueError as error:
            verdicts.append(
                Verdict(path, "invalid", (str(error),), "Correct or remove it: engines pass it over.")
            )
            continue
        rivals = {other for files in registry.conflicts.values() if path in files for other in files} - {path}
        if rivals:
            problems = tuple(f"{other} defines the same devices" for other in sorted(rivals))
            verdicts.append(
                Verdict(path, "conflicting", problems, "Remove one of the two: engines accept neither.")
            )
        elif stale := find_stale(spec, node):
            ours = f"Run `gpu-runtime-ctl cdi generate --output {path}`, or let `cdi watch` keep it true."
            cure = ours if spec["kind"] == generate.KIND else "Have its maker write it again, or remove it."
            verdicts.append(Verdict(path, "stale", tuple(stale), cure))
        else:
            verdicts.append(Verdict(path, "ok"))
    return verdicts
