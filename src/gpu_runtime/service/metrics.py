"""Makes a service's Prometheus metrics from plain tables, at each scrape."""

from __future__ import annotations

from collections.abc import Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_LONGEST_LABEL = 256

Samples = Mapping[tuple[str, ...], float]
"""A metric's values, by those of its labels."""


class ServiceMetrics(Collector):
    """A collector whose metrics begin with its service's name. A subclass yields them from `collect`."""

    name: str

    def gauge(self, name: str, meaning: str, value: float | Samples, *labels: str) -> Metric:
        return _filled(GaugeMetricFamily(self._metric_name(name), meaning, labels=labels), value)

    def counter(self, name: str, meaning: str, value: float | Samples, *labels: str) -> Metric:
        return _filled(CounterMetricFamily(self._metric_name(name), meaning, labels=labels), value)

    def _metric_name(self, name: str) -> str:
        return f"{self.name.replace('-', '_')}_{name}"


def _filled(family: GaugeMetricFamily | CounterMetricFamily, value: float | Samples) -> Metric:
    samples: Samples = value if isinstance(value, Mapping) else {(): value}
    for labels, number in {tuple(map(_as_label, key)): number for key, number in samples.items()}.items():
        family.add_metric(labels, float(number))
    return family


def _as_label(text: str) -> str:
    """Makes a user's text short and valid UTF-8. One label that is not would spoil the whole page."""
    return text[:_LONGEST_LABEL].encode(errors="replace").decode()
