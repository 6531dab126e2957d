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
from tests.support.manifests import MANIFESTS, Workload, container_of, selects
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
    shown = {sample.name: sample.labels.keys() for own in families for sample in own.samples}
    sums = r"sum by \(([^)]*)\)[\s(a-z_]*?(foveate:\w+)(?:{(\w+))?"
    expressions = " ".join(rule["expr"] for rule in RULES)
    found = re.findall(sums, expressions)
    assert len(found) == expressions.count("foveate:") > 0
    for grouping, name, matched in found:
        assert name in shown
        assert {*grouping.split(", "), matched} - {"namespace", ""} <= shown[name]


def page(trouble):
    """What a busy server shows, with the trouble that the alert of that name is about."""
    counter, stats = itertools.count(1), Stats()

    def write(file):
        count = next(counter)
        seconds = 100 if trouble == "FoveateSlowFirstToken" else 1
        stats.histograms["time_to_first_token_seconds"].add(seconds)
        stats.values["num_preemptions"] = count * (trouble == "FoveateKvCacheTooSmall")
        gateway = GatewayReport(
            held={"busy": (1, 1), "asleep": (0, 0)},
            rejections={"busy": count * (trouble == "FoveateQueueFull"), "asleep": 0},
            responses={200: 100 * count, 400: 50 * count}
            | {503: count * (50 if trouble == "FoveateServerErrors" else 1)},
        )
        reports = {"engine": EngineReport("busy", 1, stats, []), "gateway": gateway}
        replicas = {"busy": int(trouble != "FoveateModelHasNoReplica"), "asleep": 0}
        file.write(exposition(reports, replicas))

    return None if trouble == "FoveateDown" else write


@pytest.fixture
def troubled(tmp_path):
    """A Prometheus that watches a namespace for each alert, and one where all is well."""
    need_programs("prometheus")
    names = ["well", *(rule["alert"] for rule in RULES)]
    with WebServer({name: page(name) for name in names}) as host:
        targets = [
            {
                "targets": [f"127.0.0.1:{host.port}"],
                "labels": {"namespace": name, "__metrics_path__": f"/{name}"},
            }
            for name in names
        ]
        relabeling = [
            {key.replace("targetLabel", "target_label"): value for key, value in own.items()}
            for own in ENDPOINT["relabelings"]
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


def test_each_alert_is_raised_by_its_own_trouble_alone(troubled):
    def has_samples():
        found = troubled("query", query="min(count_over_time(up[1m])) >= 4")
        return found and found["result"]

    wait_until(has_samples)
    alerts = troubled("alerts")["alerts"]
    raised = [(own["labels"]["alertname"], own["labels"].get("namespace")) for own in alerts]
    assert sorted(raised) == sorted((rule["alert"],) * 2 for rule in RULES)
    for alert in alerts:
        assert "<" not in alert["annotations"]["summary"]  # as in a template's <error ...>
