"""The node service's side of `ps` and `list`. However many ask, it makes one survey at a time, and rests between."""

from __future__ import annotations

import json
import time

from gpu_runtime.diagnostics.ps.ask import FORMAT
from gpu_runtime.diagnostics.ps.document import Json, describe_survey
from gpu_runtime.diagnostics.ps.holders import find_holdings
from gpu_runtime.diagnostics.ps.survey import Survey, make_survey
from gpu_runtime.service.sampler import Sampler
from gpu_runtime.service.serve import NodeService
from gpu_runtime.service.usage_sampler import UsageSampler

_PAUSE_SECONDS = 0.5
_NVML_SECONDS = 3
# Enough for the survey that was under way, the pause, and the caller's own.
_PATIENCE_SECONDS = 12


class Answers:
    """Answers callers from their own threads, and only reads the service."""

    def __init__(self, service: NodeService, usage: UsageSampler) -> None:
        self._service, self._usage = service, usage
        self._surveys = Sampler(self._survey, pause=_PAUSE_SECONDS, lifetime=_PATIENCE_SECONDS)

    def answer(self, uid: int) -> bytes:
        return json.dumps({"version": FORMAT, **self._for_user(uid)}).encode()

    def _for_user(self, uid: int) -> Json:
        # Who has just started or killed a container must see that, so no older survey will do.
        survey, now = self._surveys.fresh(time.monotonic() + _PATIENCE_SECONDS), self._service.latest
        if survey is None or now is None:
            is_ready = not self._service.why_unready()
            return {
                "problem": "could not look at the containers in time" if is_ready else "knows of no GPU yet"
            }
        only_of = uid if now.state.settings.hide_names and uid != 0 else None
        return {"report": describe_survey(survey, only_of)}

    def _survey(self) -> Survey | None:
        now = self._service.latest
        if now is None or now.node is None:
            return None
        deadline = time.monotonic() + _NVML_SECONDS
        self._usage.begin()
        report = find_holdings(now.state.settings, now.node.gpus)
        return make_survey(now.state.settings, now.node, report, self._usage.result(deadline) or {})
