"""A further service needs nothing but the skeleton, even one that offers no GPUs."""

import signal

from tests.harness.metrics import metric
from tests.harness.waiting import wait_for, wait_for_value
from tests.services.kubelet import Plugin

COUNTER = """
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.kubernetes.common import command
command.set_up_process()
from gpu_runtime.kubernetes.common.options import ServiceConfig
from gpu_runtime.kubernetes.common.service import Service

class Counter(Service):
    name, gpus = "gpu-counter", 0
    def reconcile(self, observation):
        self.gpus = len(observation.state.node.gpus) if observation.state else 0
    def reload(self):
        self.notices.say(["reloaded"])
    def close(self):
        self.notices.say(["closed"])
    def why_unready(self):
        return "" if self.gpus else "not counted yet."
    def collect(self):
        yield from super().collect()
        yield self.gauge("gpus", "GPUs on this node.", self.gpus)

Counter(ServiceConfig(plugin_dir={directory!r}, listen=("127.0.0.1", 0)), load_settings(find_config())).run()
"""


def test_a_new_service_gets_the_loop_probes_metrics_and_signals(node, workdir, in_sandbox):
    code = COUNTER.format(directory=str(workdir))
    service = Plugin([], {"GPU_RUNTIME_CONFIG": str(node.config)}, workdir / "log", code=code)
    try:
        wait_for_value(lambda: service.get("/readyz"), (200, "ok\n"))
        page = service.get("/metrics")[1]
        assert (metric(page, "gpu_counter_gpus"), metric(page, "gpu_counter_ready")) == (8, 1)
        assert service.get("/healthz")[0] == 200
        service.process.send_signal(signal.SIGHUP)
        wait_for(lambda: service.said("reloaded"))
    finally:
        status = service.stop()
    assert status == 0
    assert service.said("closed")
