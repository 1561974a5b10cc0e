"""The shipped rules and dashboard, in a real Prometheus that scrapes real daemons on simulated nodes."""

import json
import math
import re
from contextlib import ExitStack, closing
from pathlib import Path
from string import Template

import pytest
import yaml

from dvfsd.exporter.metrics import render
from dvfsd.exporter.server import MetricsServer
from testbed.daemon import running_daemon, wait_until
from testbed.needs import need_program
from testbed.prometheus import MONITORING, promtool, running_prometheus
from tests.support.ledger import full_snapshot

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
NODES = {"h100": "mode: control\npolicy: fixed\n", "dgx2": "mode: observe\n", "mixed": "mode: control\n"}


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    need_program("prometheus")
    with ExitStack() as stack:
        yield {
            node: stack.enter_context(
                running_daemon(tmp_path_factory.mktemp(node), config, ("--simulate", node))
            )
            for node, config in NODES.items()
        }


@pytest.fixture(scope="module")
def prometheus(daemons, tmp_path_factory):
    """Beside the simulated nodes is one that says that it is real, and whose counters stand still."""
    with closing(MetricsServer("127.0.0.1:0", full_snapshot)) as real:
        targets = {"real": real.address} | {node: daemon.address for node, daemon in daemons.items()}
        with running_prometheus(tmp_path_factory.mktemp("prometheus"), targets) as prometheus:
            prometheus.wait_for("count(instance:dvfsd_gpu_energy_joules:rate5m) == 4")
            yield prometheus


def as_grafana_would(query, prometheus):
    gpu = prometheus.wait_for('dvfsd_gpu_clock_cap_hertz{instance="h100"}')
    chosen = {"simulated": "true", "instance": "h100", "gpu": gpu[0][0]["gpu"]}
    return Template(query).substitute(chosen, __range="1h", __rate_interval="1m")


def test_promtool_accepts_the_configuration_and_passes_the_cases():
    for arguments in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")):
        result = promtool(*arguments[:2], MONITORING / arguments[2])
        assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_case_in_which_it_fires_and_a_row_in_the_manual():
    rules = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
    cases = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    fired = {
        test["alertname"] for case in cases for test in case.get("alert_rule_test", []) if test["exp_alerts"]
    }
    assert (
        {rule["alert"] for rule in rules}
        == fired
        == set(re.findall(r"^\| `(Dvfsd\w+)`", MANUAL.read_text(), re.M))
    )


def test_rules_and_alerts_name_only_metrics_that_are_served():
    text = (MONITORING / "rules.yml").read_text() + (MONITORING / "alerts.yml").read_text()
    served = re.findall(r"^dvfsd_\w+", render(full_snapshot()).decode(), re.M)
    assert set(re.findall(r"(?<!:)\bdvfsd_\w+", text)) - set(served) == set()


def test_promtool_finds_no_fault_in_what_the_daemons_serve(daemons):
    for daemon in daemons.values():
        wait_until(lambda daemon=daemon: daemon.metrics("dvfsd_gpu_energy_joules_total"))
        result = promtool("check", "metrics", stdin=daemon.scrape())
        assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_prometheus_sees_every_gpu_and_evaluates_every_rule(prometheus, daemons):
    gpus = sum(len(daemon.status().gpus) for daemon in daemons.values())
    prometheus.wait_for(f'sum(fleet:dvfsd_gpus:count{{simulated="true"}}) == {gpus}')
    rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_simulated_power_is_never_added_to_real_power(prometheus):
    prometheus.wait_for('fleet:dvfsd_gpu_energy_joules:rate5m{simulated="true"} > 0')
    prometheus.wait_for('fleet:dvfsd_gpu_energy_joules:rate5m{simulated="false"} == 0')
    assert prometheus.query('{__name__=~"(fleet|instance|gpu):.*", simulated=""}') == []
    assert [
        title for title, query in QUERIES.items() if not re.search(r'"\$(simulated|instance)"', query)
    ] == []


@pytest.mark.parametrize("title", QUERIES)
def test_every_panel_gets_data(prometheus, title):
    results = wait_until(lambda: prometheus.query(as_grafana_would(QUERIES[title], prometheus)))
    assert all(math.isfinite(value) for _, value in results)
    assert set(re.findall(r"{{(\w+)}}", title)) <= results[0][0].keys()


def test_the_manuals_queries_get_data(prometheus):
    queries = re.findall(r"\| `((?:fleet:|sum).*)` \|$", MANUAL.read_text(), re.M)
    assert len(queries) == 6
    for query in queries:
        prometheus.wait_for(query.replace("[30d:1m]", "[1m:1s]").replace('"false"', '"true"'))


def test_the_manuals_join_with_dcgm_exporter(tmp_path):
    series = {
        'DCGM_FI_DEV_FB_USED{UUID="GPU-0", instance="a:9400"}': "512",
        'dvfsd_gpu_workload_class{uuid="GPU-0", instance="a:19480", class="memory"}': "1",
        'dvfsd_gpu_workload_class{uuid="GPU-0", instance="a:19480", class="idle"}': "0",
    }
    joined = {"labels": '{UUID="GPU-0", uuid="GPU-0", instance="a:9400", class="memory"}', "value": 512}
    join = re.search(r"```promql(.*?)```", MANUAL.read_text(), re.S)[1]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": value} for name, value in series.items()],
        "promql_expr_test": [{"expr": join, "eval_time": "0m", "exp_samples": [joined]}],
    }
    (tmp_path / "join.yml").write_text(yaml.safe_dump({"tests": [case]}))
    result = promtool("test", "rules", tmp_path / "join.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_rate_panels_have_data_when_zoomed_in_at_a_site_that_scrapes_every_minute(tmp_path):
    (job,) = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    assert job["scrape_interval"] == "30s"  # In the job, since a site keeps its own `global` section.
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    rated = [target for target in targets if "$__rate_interval" in target["expr"]]
    checks = []
    for target in rated:
        # Grafana's narrowest window is four of the query's intervals, or else of its default of 15 s.
        window_s = 4 * {"1m": 60, None: 15}[target.get("interval")]
        rate = f"round(rate(counter[{window_s}s]))"
        checks.append({"expr": rate, "eval_time": "9m30s", "exp_samples": [{"labels": "{}", "value": 1}]})
    series = [{"series": "counter", "values": "0+60x10"}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "zoom.yml").write_text(yaml.safe_dump({"tests": [case]}))
    result = promtool("test", "rules", tmp_path / "zoom.yml")
    assert rated and result.returncode == 0, result.stdout + result.stderr


def test_every_variable_has_choices(prometheus):
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    choices = {}
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        choices[label] = {
            labels[label] for labels, _ in prometheus.query(as_grafana_would(selector, prometheus))
        }
    assert choices == {"instance": set(NODES), "gpu": set(map(str, range(8)))}
