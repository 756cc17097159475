"""Answers the kubelet's calls about claims. One claim's failure is never another's."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import grpc
import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common import wire
from gpu_runtime.kubernetes.dra import api, names
from gpu_runtime.kubernetes.dra.api import messages
from gpu_runtime.kubernetes.dra.claim import Reference
from gpu_runtime.kubernetes.dra.prepare import Preparer

# The kubelet waits 45, and an answer tells the user more than its timeout does.
_ANSWER_SECONDS = 40


class Servicer:
    def __init__(self, preparer: Preparer, pool: str, explain: Callable[[Exception], str]) -> None:
        self.calls = Counter(
            {(call, end): 0 for call in ("prepare", "unprepare") for end in ("done", "refused")}
        )
        self._preparer, self._pool, self._explain = preparer, pool, explain

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "NodePrepareResources": wire.unary(self._prepare, messages.NodePrepareResourcesRequest),
            "NodeUnprepareResources": wire.unary(self._unprepare, messages.NodeUnprepareResourcesRequest),
        }
        return grpc.method_handlers_generic_handler(api.SERVICE, methods)

    def _prepare(self, request: Any, context: grpc.ServicerContext) -> Any:
        deadline = time.monotonic() + min(_ANSWER_SECONDS, context.time_remaining() or _ANSWER_SECONDS)

        def prepare(claim: Reference, entry: Any) -> None:
            for result in self._preparer.prepare(claim, deadline):
                entry.devices.add(
                    # A container names the request, whichever subrequest was chosen.
                    request_names=[result.request.partition("/")[0]],
                    pool_name=self._pool,
                    device_name=result.device,
                    cdi_device_ids=[names.cdi_id(claim.uid, result.device)],
                )

        return self._each("prepare", request, messages.NodePrepareResourcesResponse(), prepare)

    def _unprepare(self, request: Any, _: grpc.ServicerContext) -> Any:
        response = messages.NodeUnprepareResourcesResponse()
        return self._each("unprepare", request, response, lambda claim, _: self._preparer.unprepare(claim))

    def _each(self, call: str, request: Any, response: Any, act: Callable[[Reference, Any], None]) -> Any:
        for claim in dict.fromkeys(Reference(each.namespace, each.name, each.uid) for each in request.claims):
            entry = response.claims.get_or_create(claim.uid)
            log = structlog.get_logger().bind(claim=f"{claim.namespace}/{claim.name}", uid=claim.uid)
            try:
                act(claim, entry)
            except Exception as error:
                entry.error = self._explain(error)
                log.warning(
                    "refusal" if isinstance(error, Refusal) else "error", call=call, message=entry.error
                )
            else:
                log.info(f"{call}d", devices=[each.device_name for each in getattr(entry, "devices", ())])
            self.calls[call, "refused" if entry.error else "done"] += 1
        return response
