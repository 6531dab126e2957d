"""Formats the reports as Prometheus metrics, under vLLM's names.

To add an engine metric, declare and record it in `workers/engine/stats.py`. To add a gateway
metric, add a field to `GatewayReport` and a row to `_GATEWAY_METRICS`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
from foveate.workers.engine.stats import COUNTERS, GAUGES, HISTOGRAMS, buckets_of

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
    running = {(model,): count for model, count in replicas.items()}
    families = [
        *_engine_metrics(reports),
        *_gateway_metrics(reports),
        _family(GaugeMetricFamily, "replicas", "Running replicas.", ["model_name"], running),
    ]
    return generate_latest(_Snapshot(families))


@dataclass
class _Snapshot(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    label_names: Sequence[str],
    values_by_labels: Mapping[Any, float],  # each key is a tuple of label values
) -> Metric:
    family = kind(f"foveate:{name}", description, labels=label_names)
    for labels, value in values_by_labels.items():
        family.add_metric(labels, value)
    return family


def _engine_metrics(reports: Mapping[str, Report]) -> Iterator[Metric]:
    stats_by_labels = {
        (report.model, replica_id): report.stats
        for replica_id, report in reports.items()
        if isinstance(report, EngineReport)
    }
    for name, description in (COUNTERS | GAUGES).items():
        kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
        values = {labels: stats.values[name] for labels, stats in stats_by_labels.items()}
        yield _family(kind, name, description, _ENGINE_LABELS, values)
    finished = {
        (*labels, reason): stats.finish_reasons[reason]
        for labels, stats in stats_by_labels.items()
        for reason in ("stop", "length", "repetition", "abort", "error")
    }
    yield _family(
        CounterMetricFamily,
        "request_success",
        "Finished outputs.",
        (*_ENGINE_LABELS, "finished_reason"),
        finished,
    )
    for name, description in HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"foveate:{name}", description, labels=_ENGINE_LABELS)
        bounds = [*map(floatToGoString, buckets_of(name)), "+Inf"]
        for labels, stats in stats_by_labels.items():
            counts = itertools.accumulate(
                stats.histograms[name].counts[n] for n in range(len(bounds))
            )
            buckets = list(zip(bounds, counts, strict=True))
            histogram.add_metric(labels, buckets, stats.histograms[name].total)
        yield histogram


def _gateway_metrics(reports: Mapping[str, Report]) -> Iterator[Metric]:
    for name, kind, label, description in _GATEWAY_METRICS:
        values = {
            (str(label_value), replica_id): value
            for replica_id, report in reports.items()
            if isinstance(report, GatewayReport)
            for label_value, value in getattr(report, name).items()
        }
        yield _family(kind, name, description, (label, "gateway"), values)
