"""The replicas' reports in Prometheus' format, under vLLM's names."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from foveate.deploy.metrics.reports import EngineReport, GatewayReport, Report
from foveate.workers.engine.stats import COUNTERS, GAUGES, Stats

_ENGINE = ("model_name", "engine")
_GATEWAY = ("model_name", "gateway")


def exposition(reports: Mapping[str, Report], replicas: Mapping[str, int]) -> bytes:
    """`replicas` has the number that run, by model."""
    return generate_latest(_Snapshot(reports, replicas))


class _Snapshot(Collector):
    def __init__(self, reports: Mapping[str, Report], replicas: Mapping[str, int]) -> None:
        self._engines = {
            (r.model, n): r.stats for n, r in reports.items() if type(r) is EngineReport
        }
        self._gateways = {n: r for n, r in reports.items() if type(r) is GatewayReport}
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        yield from self._values()
        yield from self._histograms()
        yield from self._of_gateways()
        running = GaugeMetricFamily("foveate:replicas", "Replicas that run.", labels=["model_name"])
        for model, count in self._replicas.items():
            running.add_metric([model], count)
        yield running

    def _values(self) -> Iterator[Metric]:
        for name, description in (COUNTERS | GAUGES).items():
            kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            family = kind(f"foveate:{name}", description, labels=_ENGINE)
            for labels, stats in self._engines.items():
                family.add_metric(labels, stats.values[name])
            yield family
        ended = CounterMetricFamily(
            "foveate:request_success", "Answers that ended.", labels=(*_ENGINE, "finished_reason")
        )
        for labels, stats in self._engines.items():
            for reason in ("stop", "length", "abort", "error"):
                ended.add_metric((*labels, reason), stats.finish_reasons[reason])
        yield ended

    def _histograms(self) -> Iterator[Metric]:
        for name, blank in Stats().histograms.items():
            family = HistogramMetricFamily(f"foveate:{name}", blank.description, labels=_ENGINE)
            bounds = [*map(floatToGoString, blank.bounds), "+Inf"]
            for labels, stats in self._engines.items():
                own = stats.histograms[name]
                buckets = list(zip(bounds, itertools.accumulate(own.counts), strict=True))
                family.add_metric(labels, buckets, own.total)
            yield family

    def _of_gateways(self) -> Iterator[Metric]:
        requests = GaugeMetricFamily(
            "foveate:queued_requests", "Unfinished requests, running or not.", labels=_GATEWAY
        )
        size = GaugeMetricFamily("foveate:queued_bytes", "Their size.", labels=_GATEWAY)
        rejections = CounterMetricFamily(
            "foveate:admission_rejections", "Requests that found the queue full.", labels=_GATEWAY
        )
        responses = CounterMetricFamily(
            "foveate:http_responses", "Responses of the API.", labels=("status", "gateway")
        )
        for gateway, report in self._gateways.items():
            for model, (count, held_bytes) in report.held.items():
                requests.add_metric((model, gateway), count)
                size.add_metric((model, gateway), held_bytes)
                rejections.add_metric((model, gateway), report.rejections[model])
            for status, count in report.responses.items():
                responses.add_metric((str(status), gateway), count)
        yield from (requests, size, rejections, responses)
