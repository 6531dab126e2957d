"""The PodMonitor and the alerts, against a live server and in a real Prometheus."""

import contextlib
import itertools
import re

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from foveate.deploy.metrics.prometheus import exposition
from foveate.deploy.metrics.reports import EngineReport, GatewayReport
from foveate.workers.engine.stats import Stats
from tests.support.clusters import wait_until
from tests.support.kubernetes.manifests import MANIFESTS, Workload, container_of, selects
from tests.support.programs import need_programs, running
from tests.support.server import about, free_port
from tests.support.web import WebServer

MONITOR, ALERTS = (
    yaml.safe_load((MANIFESTS / "monitoring" / name).read_text())["spec"]
    for name in ("pod-monitor.yaml", "alerts.yaml")
)
(ENDPOINT,) = MONITOR["podMetricsEndpoints"]
RULES = [rule for group in ALERTS["groups"] for rule in group["rules"]]


def test_the_monitor_selects_the_services_head():
    head = Workload.of("cpu/service").head
    labels = head["template"]["metadata"]["labels"] | {"ray.io/node-type": "head"}  # KubeRay's
    assert selects(MONITOR["selector"], labels)
    assert ENDPOINT["port"] in [port["name"] for port in container_of(head)["ports"]]


def test_the_alerts_name_what_a_live_server_shows(server):
    server.chat("tiny", about())
    server.wait_until_idle("tiny")
    families = text_string_to_metric_families(server.get(ENDPOINT["path"], headers={}).text)
    shown = {sample.name: sample.labels.keys() for family in families for sample in family.samples}
    sums = r"sum by \(([^)]*)\)[\s(a-z_]*?(foveate:\w+)(?:{(\w+))?"
    expressions = " ".join(rule["expr"] for rule in RULES)
    found = re.findall(sums, expressions)
    assert len(found) == expressions.count("foveate:") > 0
    for grouping, name, matched in found:
        assert name in shown
        assert {*grouping.split(", "), matched} - {"namespace", ""} <= shown[name]


def page(alert):
    """A busy server's metrics page, in the condition that should fire the named alert."""
    counter, stats = itertools.count(1), Stats()

    def write(file):
        count = next(counter)
        seconds = 100 if alert == "FoveateSlowFirstToken" else 1
        stats.histograms["time_to_first_token_seconds"].add(seconds)
        stats.values["num_preemptions"] = count * (alert == "FoveateKvCacheTooSmall")
        gateway = GatewayReport(
            queued_requests={"busy": 1, "asleep": 0},
            queued_bytes={"busy": 1, "asleep": 0},
            admission_rejections={"busy": count * (alert == "FoveateQueueFull"), "asleep": 0},
            http_responses={200: 100 * count, 400: 50 * count}
            | {503: count * (50 if alert == "FoveateServerErrors" else 1)},
        )
        reports = {"engine": EngineReport("busy", 1, stats, []), "gateway": gateway}
        replicas = {"busy": int(alert != "FoveateModelHasNoReplica"), "asleep": 0}
        file.write(exposition(reports, replicas))

    return None if alert == "FoveateDown" else write


@pytest.fixture
def prometheus(tmp_path):
    """A Prometheus that scrapes one namespace for each alert, and a healthy namespace."""
    need_programs("prometheus")
    names = ["healthy", *(rule["alert"] for rule in RULES)]
    with WebServer({name: page(name) for name in names}) as host:
        targets = [
            {
                "targets": [f"127.0.0.1:{host.port}"],
                "labels": {"namespace": name, "__metrics_path__": f"/{name}"},
            }
            for name in names
        ]
        relabeling = [
            {key.replace("targetLabel", "target_label"): value for key, value in rule.items()}
            for rule in ENDPOINT["relabelings"]
        ]
        scrape = {"job_name": "any", "static_configs": targets, "relabel_configs": relabeling}
        config = {"global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"}}
        config |= {"rule_files": ["rules.yaml"], "scrape_configs": [scrape]}
        (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(ALERTS))
        address = f"127.0.0.1:{free_port()}"
        flags = {"config.file": tmp_path / "prometheus.yaml", "storage.tsdb.path": tmp_path}
        flags["web.listen_address"] = address
        with running(tmp_path / "log", "prometheus", **flags) as is_alive:

            def ask(path, **parameters):
                with contextlib.suppress(requests.RequestException):
                    url = f"http://{address}/api/v1/{path}"
                    return is_alive() and requests.get(url, parameters, timeout=10).json()["data"]

            yield ask


def test_each_alert_fires_only_on_its_condition(prometheus):
    def has_samples():
        found = prometheus("query", query="min(count_over_time(up[1m])) >= 4")
        return found and found["result"]

    wait_until(has_samples)
    alerts = prometheus("alerts")["alerts"]
    raised = [(alert["labels"]["alertname"], alert["labels"].get("namespace")) for alert in alerts]
    assert sorted(raised) == sorted((rule["alert"],) * 2 for rule in RULES)
    for alert in alerts:
        assert "<" not in alert["annotations"]["summary"]  # as in a template's <error ...>
