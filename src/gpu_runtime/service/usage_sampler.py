"""The service's one way to ask NVML for usage. Scrapes, `ps` and `list` share it, and so share its pause."""

from __future__ import annotations

from gpu_runtime.linux import children
from gpu_runtime.node.nvml.usage import Usage, ask_usage
from gpu_runtime.service.sampler import Sampler
from gpu_runtime.service.serve import NodeService

# Prometheus scrapes once a minute by default.
PAUSE_SECONDS, LIFETIME_SECONDS = 5, 120


class UsageSampler(Sampler[dict[str, Usage]]):
    """Samples the usage of each device, by UUID."""

    def __init__(self, service: NodeService) -> None:
        super().__init__(self._sample, pause=PAUSE_SECONDS, lifetime=LIFETIME_SECONDS)
        self._service = service
        self.unanswered: set[str] = set()
        """The GPUs that were asked last time, and gave no answer."""

    def _sample(self) -> dict[str, Usage] | None:
        now = self._service.latest
        # While one query is stuck in the driver, another would only join it.
        if now is None or now.node is None or children.any_stuck():
            return None
        usage = ask_usage(now.node.driver, now.node.gpus, now.state.settings.nvml_timeout)
        unanswered = {gpu.uuid for gpu in now.node.gpus if not gpu.outage} - usage.keys()
        if unanswered - self.unanswered:
            self._service.watcher.refresh()  # it may have failed with no XID
        self.unanswered = unanswered
        return usage
