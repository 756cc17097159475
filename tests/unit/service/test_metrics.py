"""Users' text in a metric's label."""

from prometheus_client import CollectorRegistry, generate_latest

from gpu_runtime.service.metrics import ServiceMetrics
from tests.harness.metrics import metric


class Names(ServiceMetrics):
    name = "a-service"

    def collect(self):
        names = ('a"} 1\nforged 1\\', "bad \udcff byte", "x" * 300, "x" * 301)
        yield self.gauge("named", "Names.", {(name,): 1 for name in names}, "who")


def test_no_name_can_forge_a_line_or_spoil_the_page():
    registry = CollectorRegistry()
    registry.register(Names())
    page = generate_latest(registry).decode()
    for name in ('a"} 1\nforged 1\\', "bad ? byte", "x" * 256):
        assert metric(page, "a_service_named", who=name) == 1
    assert metric(page, "forged", default=0) == 0
