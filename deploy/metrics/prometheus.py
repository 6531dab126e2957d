"""Formats the reports as Prometheus metrics, under vLLM's names.

To add an engine metric, declare and record it in `workers/engine/stats.py`. To add a gateway
metric, add a field to `GatewayReport` and a row to `_GATEWAY_METRICS`.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from foveate.deploy.metrics.reports import EngineReport, GatewayReport, Report
from foveate.workers.engine.stats import COUNTERS, GAUGES, HISTOGRAMS, Stats

_ENGINE_LABELS = ("model_name", "engine")
# Name, type, label and help text. Each metric also has the label `gateway`.
_GATEWAY_METRICS = (
    ("queued_requests", GaugeMetricFamily, "model_name", "Unfinished requests, running or not."),
    ("queued_bytes", GaugeMetricFamily, "model_name", "The size of the unfinished requests."),
    (
        "admission_rejections",
        CounterMetricFamily,
        "model_name",
        "Requests refused by a full queue.",
    ),
    ("http_responses", CounterMetricFamily, "status", "Responses of the API."),
)


def exposition(reports: Mapping[str, Report], replicas: Mapping[str, int]) -> bytes:
    """The body of `/metrics`. `replicas` has each model's number of running replicas."""
    return generate_latest(_Snapshot(reports, replicas))


@dataclass
class _Snapshot(Collector):
    reports: Mapping[str, Report]
    replicas: Mapping[str, int]

    def collect(self) -> Iterator[Metric]:
        yield from _engine_metrics(self.reports)
        yield from _gateway_metrics(self.reports)
        running = GaugeMetricFamily("foveate:replicas", "Running replicas.", labels=["model_name"])
        for model, count in self.replicas.items():
            running.add_metric([model], count)
        yield running


def _engine_metrics(reports: Mapping[str, Report]) -> Iterator[Metric]:
    stats_by_labels = {
        (report.model, replica_id): report.stats
        for replica_id, report in reports.items()
        if isinstance(report, EngineReport)
    }
    for name, description in (COUNTERS | GAUGES).items():
        kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
        family = kind(f"foveate:{name}", description, labels=_ENGINE_LABELS)
        for labels, stats in stats_by_labels.items():
            family.add_metric(labels, stats.values[name])
        yield family
    finished = CounterMetricFamily(
        "foveate:request_success", "Finished outputs.", labels=(*_ENGINE_LABELS, "finished_reason")
    )
    for labels, stats in stats_by_labels.items():
        for reason in ("stop", "length", "abort", "error"):
            finished.add_metric((*labels, reason), stats.finish_reasons[reason])
    yield finished
    for name, empty in Stats().histograms.items():
        histogram = HistogramMetricFamily(
            f"foveate:{name}", HISTOGRAMS[name], labels=_ENGINE_LABELS
        )
        bounds = [*map(floatToGoString, empty.bounds), "+Inf"]
        for labels, stats in stats_by_labels.items():
            counts = itertools.accumulate(stats.histograms[name].counts)
            buckets = list(zip(bounds, counts, strict=True))
            histogram.add_metric(labels, buckets, stats.histograms[name].total)
        yield histogram


def _gateway_metrics(reports: Mapping[str, Report]) -> Iterator[Metric]:
    for name, kind, label, description in _GATEWAY_METRICS:
        family = kind(f"foveate:{name}", description, labels=(label, "gateway"))
        for replica_id, report in reports.items():
            if isinstance(report, GatewayReport):
                for label_value, value in getattr(report, name).items():
                    family.add_metric((str(label_value), replica_id), value)
        yield family
