"""The proxy's metrics, and the chart's alerts and dashboard, in a real Prometheus."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import pytest

from kubernetes.chart import CHART, NAMESPACE, RELEASE, contents, only, render, run
from rig import DEMO, Proxy, Rig, free_port, http, until

# What the Prometheus operator calls the job of the chart's PodMonitor.
JOB = f"{NAMESPACE}/{RELEASE}-mcp-sidecar"
SERVERS = {
    "demo": DEMO | {"callTimeout": "2m"},
    "hasty": DEMO | {"callTimeout": "500ms"},
    "broken": {"command": "/bin/false"},
    "missing": {"command": "npx", "args": ["-y", "no-such-package"], "env": {"npm_config_offline": "true"}},
    "off": DEMO | {"enabled": False},
}
MAX_MEMORY = 2**40
GRAFANA_VARIABLES = {"$job": JOB, "$server": ".+", "$__rate_interval": "1m", "$__range": "1h"}


@dataclass
class Monitored:
    proxy: Proxy
    url: str
    rules: list[Any]
    dashboard: Any

    def api(self, path: str, **parameters: str) -> Any:
        status, text = http("GET", f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)["data"]

    def await_series(self, query: str) -> list[dict[str, str]]:
        """The labels of what a query finds, once it finds something."""
        return [series["metric"] for series in until(lambda: self.api("query", query=query)["result"], query)]

    def assert_names_exist(self, query: str) -> None:
        """A metric is known by the braces after it, which each selector in the chart has."""
        metrics = set(re.findall(r"(\w+)\{", query))
        assert metrics and metrics >= set(re.findall(r"\b(?:mcp_sidecar|process)_\w+", query)), query
        labels = set(re.findall(r'(\w+)[=!]~?"', query))
        labels |= {name for names in re.findall(r"by \((.*?)\)", query) for name in names.split(", ")}
        for metric in metrics:
            assert labels <= {name for series in self.await_series(metric) for name in series}, query


def start_prometheus(rig: Rig, proxy: Proxy, rule_file: Any) -> str:
    target = {"targets": [f"127.0.0.1:{proxy.ops_port}"], "labels": {"namespace": NAMESPACE}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": JOB, "static_configs": [target]}],
    }
    (rig.folder / "rules.json").write_text(json.dumps(rule_file))
    (rig.folder / "prometheus.json").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.json", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    rig.spawn("prometheus", ["prometheus", *flags])
    until(lambda: http("GET", f"http://{address}/-/ready")[0] == 200, "Prometheus")
    return f"http://{address}"


@pytest.fixture(scope="module")
def monitored(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Monitored]:
    """A scraped proxy that has had a good call, a timeout, an eviction, a reset and a failed reload."""
    objects = render("--set=monitoring.alerts.enabled=true,monitoring.dashboard.enabled=true")
    rule_file = only(objects, "PrometheusRule")["spec"]
    dashboard = contents(objects["ConfigMap", f"{RELEASE}-mcp-sidecar-dashboard"])["mcp-sidecar.json"]
    rig = Rig(tmp_path_factory.mktemp("prometheus"))
    try:
        proxy = rig.proxy({"mcpServers": SERVERS, "sidecar": {"maxSessions": 3, "maxMemoryBytes": MAX_MEMORY}})
        url = start_prometheus(rig, proxy, rule_file)
        monitored = Monitored(proxy, url, rule_file["groups"][0]["rules"], json.loads(dashboard))
        # Counters must be seen at zero for their increase to show.
        monitored.await_series("up == 1")

        assert "MCP_TOOL_TIMEOUT" in proxy.call("hasty__wait", {"seconds": 3600})["result"]["content"][0]["text"]
        # The first thread comes back after its session has given way.
        for thread in "abcda":
            assert not proxy.call("demo__now", headers={"X-Mcp-Thread": thread})["result"].get("isError")
        proxy.config.write_text("{")
        yield monitored
    finally:
        rig.close()


def test_a_timeout_and_an_eviction_show_in_the_query_api(monitored: Monitored) -> None:
    [timeout] = monitored.await_series('increase(mcp_sidecar_timeouts_total{phase="call"}[5m]) > 0')
    assert timeout["server"] == "hasty"
    assert monitored.await_series('increase(mcp_sidecar_evictions_total{server="demo", reason="capacity"}[5m]) > 0')


def test_memory_and_a_reset_show_in_the_query_api(monitored: Monitored) -> None:
    assert monitored.await_series('mcp_sidecar_server_memory_bytes{server="demo"} > 0')
    assert monitored.await_series(f"mcp_sidecar_max_memory_bytes == {MAX_MEMORY}")
    # The alert divides one by the other, so their labels must match.
    assert monitored.await_series("mcp_sidecar_memory_bytes / mcp_sidecar_max_memory_bytes > 0")
    [reset] = monitored.await_series("increase(mcp_sidecar_session_resets_total[5m]) > 0")
    assert reset["server"] == "demo"


def test_the_rendered_alerts_fire_on_real_series(monitored: Monitored) -> None:
    [unknown] = monitored.await_series('ALERTS{alertname="McpSidecarUnknownOutcomes", alertstate="firing"}')
    assert (unknown["job"], unknown["server"]) == (JOB, "hasty")
    assert monitored.await_series('ALERTS{alertname="McpSidecarReloadFailed"}')
    assert monitored.await_series('ALERTS{alertname="McpSidecarServerDown", server="broken"}')
    assert monitored.await_series('ALERTS{alertname="McpSidecarInstallFailed", server="missing"}')


def test_a_disabled_server_is_not_down(monitored: Monitored) -> None:
    assert "off" not in [series["server"] for series in monitored.await_series("mcp_sidecar_server_up == 0")]


def test_every_alert_names_metrics_and_labels_that_exist(monitored: Monitored) -> None:
    assert len(monitored.rules) == 13
    for rule in monitored.rules:
        monitored.assert_names_exist(rule["expr"])


def test_every_alert_can_be_disabled(monitored: Monitored) -> None:
    names = [rule["alert"] for rule in monitored.rules]
    objects = render(values={"monitoring": {"alerts": {"enabled": True, "disabled": names}}})
    assert only(objects, "PrometheusRule")["spec"]["groups"][0]["rules"] == []


def test_every_dashboard_query_runs_and_names_metrics_and_labels_that_exist(monitored: Monitored) -> None:
    queries = [target["expr"] for panel in monitored.dashboard["panels"] for target in panel.get("targets", [])]
    for variable in monitored.dashboard["templating"]["list"]:
        if variable["type"] == "query":
            queries.append(re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", variable["query"]))
    assert len(queries) > 20
    for query in queries:
        filled = re.sub(r"\$\w+", lambda variable: GRAFANA_VARIABLES[variable[0]], query)
        monitored.api("query", query=filled)
        monitored.assert_names_exist(filled)


def test_promtool_accepts_the_metrics(monitored: Monitored) -> None:
    metrics = http("GET", f"{monitored.proxy.ops}/metrics")[1]
    assert "mcp_sidecar_tool_calls_total" in metrics
    run("promtool", "check", "metrics", stdin=metrics)


def test_the_alerts_pass_their_unit_tests() -> None:
    run("promtool", "test", "rules", CHART / "tests/alerts_test.yaml")
