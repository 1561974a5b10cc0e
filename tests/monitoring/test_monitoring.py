"""The shipped rules and dashboard, in a real Prometheus that scrapes real daemons on simulated nodes."""

import json
import math
import re
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from string import Template

import pytest
import yaml

from dvfsd.exporter.metrics import render
from dvfsd.exporter.server import MetricsServer
from testbed.daemon import running_daemon, wait_until
from testbed.field import let_run
from testbed.needs import need_program
from testbed.prometheus import MONITORING, promtool, relay, running_prometheus
from tests.support.ledger import KWH, full_snapshot

MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "monitoring.md"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
TUNED = "mode: control\nhost_watts_per_gpu: 150\n"
# By name: the kind of node, and its configuration. The first two differ only by their names and modes.
NODES = {
    "pilot": ("h100", f"{TUNED}policy: fixed\n"),
    "watched": ("h100", "mode: observe\n"),
    "mixed": ("mixed", f"{TUNED}slowdown_of: run_time\n"),
    "serving": ("serving", TUNED),
}
HEADLINES = {  # Each of the dashboard's totals, from the growth of the fleet's counters.
    "Energy used: used": lambda grown: grown("energy_joules") / KWH,
    "Energy saved, estimated: saved": lambda grown: saved_j(grown) / KWH,
    "Saved net of the host, estimated: net": lambda grown: (
        (saved_j(grown) - grown("host_delay_joules")) / KWH
    ),
    "Could save, predicted: could save": lambda grown: grown("predicted_likely_saving_joules") / KWH,
    "Tuned share of the energy: share": lambda grown: grown("tuned_energy_joules") / grown("energy_joules"),
    "Saving of the tuned work, estimated: saving": lambda grown: (
        saved_j(grown) / (grown("tuned_energy_joules") + saved_j(grown))
    ),
    "Busy-time slowdown, estimated: slowdown": lambda grown: (
        grown("delay_seconds") / (grown("tuned_busy_seconds") - grown("delay_seconds"))
    ),
}
RULES = {  # The rules that give the same ratios.
    "fleet:dvfsd_gpu_tuned:ratio_rate5m": "Tuned share of the energy: share",
    "fleet:dvfsd_gpu_tuned_saved:ratio_rate5m": "Saving of the tuned work, estimated: saving",
    "fleet:dvfsd_gpu_tuned_slowdown:ratio_rate5m": "Busy-time slowdown, estimated: slowdown",
}


def saved_j(grown):
    return grown("baseline_energy_joules") - grown("energy_joules")


def added_up(page, name):
    return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", page, re.M)))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """What each daemon served at two moments, some seconds apart."""
    need_program("prometheus")
    with ExitStack() as stack:
        daemons = {
            name: stack.enter_context(
                running_daemon(
                    tmp_path_factory.mktemp(name), config, ("--simulate", kind), {"DVFSD_NODE_NAME": name}
                )
            )
            for name, (kind, config) in NODES.items()
        }
        pilot, moments = daemons["pilot"], []
        pilot.wait_until(lambda: added_up(pilot.scrape(), "dvfsd_gpu_delay_seconds_total"))
        daemons["serving"].wait_until(lambda: daemons["serving"].metric("dvfsd_server_token_energy_joules"))
        for _ in range(2):
            let_run(pilot, 2)
            moments.append({name: daemon.scrape() for name, daemon in daemons.items()})
        return moments


@pytest.fixture(scope="module")
def prometheus(pages, tmp_path_factory):
    """It scrapes the first pages, then nothing, and then the second, so all growth falls in the outage.

    Beside the simulated nodes is one that says that it is real, and whose counters stand still.
    """
    served = dict(pages[0])
    with ExitStack() as stack:
        targets = {name: stack.enter_context(relay(partial(served.get, name))) for name in NODES}
        targets["real"] = stack.enter_context(closing(MetricsServer("127.0.0.1:0", full_snapshot))).address
        prometheus = stack.enter_context(running_prometheus(tmp_path_factory.mktemp("prometheus"), targets))
        prometheus.wait_for("count(sum_over_time(up[5m]) >= 3) == 5")
        served.clear()
        prometheus.wait_for("count(up == 0) == 4")
        served.update(pages[1])
        prometheus.wait_for("count(sum_over_time(up[5m]) >= 7) == 5")
        prometheus.wait_for("count(instance:dvfsd_gpu_energy_joules:rate5m > 0) == 4")
        yield prometheus


def as_grafana_would(query, prometheus):
    gpu, _ = prometheus.wait_for(
        'increase(dvfsd_gpu_delay_seconds_total{instance="pilot"}[5m]) > 0 and dvfsd_gpu_clock_cap_hertz'
    )[0]
    instance = "serving" if "dvfsd_server_" in query else "pilot"
    chosen = {"simulated": "true", "instance": instance, "gpu": gpu["gpu"]}
    return Template(query).substitute(chosen, __range="1h", __rate_interval="5m")


def passes(folder, case):
    (folder / "case.yml").write_text(yaml.safe_dump({"tests": [{"interval": "1m", **case}]}))
    result = promtool("test", "rules", folder / "case.yml")
    assert result.returncode == 0, result.stdout + result.stderr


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


def test_promtool_finds_no_fault_in_what_the_daemons_serve(pages):
    for page in pages[1].values():
        result = promtool("check", "metrics", stdin=page)
        assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize("figure", [*HEADLINES, *RULES])
def test_a_headline_has_the_value_that_the_nodes_counted_during_the_outage(prometheus, pages, figure):
    def growth(node, name):
        return added_up(pages[1][node], name) - added_up(pages[0][node], name)

    # Prometheus stretches each increase past the first and last scrape. Another counter shows by how much.
    now, cycles = str(time.time()), "dvfsd_loop_cycles_total"
    seen = {each["instance"]: value for each, value in prometheus.query(f"increase({cycles}[1h])", time=now)}
    stretch = {node: seen[node] / growth(node, cycles) for node in NODES}
    assert all(1 <= factor < 1.5 for factor in stretch.values())
    expected = HEADLINES[RULES.get(figure, figure)](
        lambda name: sum(stretch[node] * growth(node, f"dvfsd_gpu_{name}_total") for node in NODES)
    )
    query = f'{figure}{{simulated="true"}}' if figure in RULES else QUERIES[figure]
    ((_, value),) = prometheus.query(as_grafana_would(query, prometheus), time=now)
    assert expected and value == pytest.approx(expected, rel=0.1)


def test_eight_minutes_without_prometheus_lose_nothing_of_a_quarter_hour(tmp_path):
    """One node of three is tuned. Each uses 1 kW."""
    counters = ["energy_joules", "baseline_energy_joules", "tuned_energy_joules", "host_delay_joules"]
    counters += ["predicted_likely_saving_joules", "tuned_busy_seconds", "delay_seconds"]
    tuned = dict(zip(counters, (60_000, 75_000, 60_000, 3000, 0, 60, 2), strict=True))
    watched = dict(zip(counters, (60_000, 60_000, 0, 0, 6000, 0, 0), strict=True))
    series = []
    for uuid, steps in {"a": tuned, "b": watched, "c": watched}.items():
        series.append(
            {"series": f'dvfsd_gpu_info{{uuid="{uuid}", simulated="false"}}', "values": "1x3 stale _x7 1x3"}
        )
        for name, step in steps.items():
            values = f"0+{step}x3 stale _x7 {12 * step}+{step}x3"
            series.append({"series": f'dvfsd_gpu_{name}_total{{uuid="{uuid}"}}', "values": values})

    def grown(name):
        return 15 * (tuned[name] + 2 * watched[name])

    checks = [
        {
            "expr": f"round(1e6 * ({Template(QUERIES[title]).substitute(simulated='false', __range='15m')}))",
            "eval_time": "15m",
            "exp_samples": [{"labels": "{}", "value": round(1e6 * figure(grown))}],
        }
        for title, figure in HEADLINES.items()
    ]
    passes(tmp_path, {"input_series": series, "promql_expr_test": checks})


def test_prometheus_sees_every_gpu_apart_and_evaluates_every_rule(prometheus, pages):
    gpus = sum(added_up(page, "dvfsd_gpu_up") for page in pages[1].values())
    prometheus.wait_for(f'count(count by (uuid) (dvfsd_gpu_info{{simulated="true"}})) == {gpus}')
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
    assert len(queries) == 14
    for query in queries:
        prometheus.wait_for(query.replace('"false"', '"true"'))


def test_the_manuals_join_with_dcgm_exporter(tmp_path):
    series = {
        'DCGM_FI_DEV_FB_USED{UUID="GPU-0", instance="a:9400"}': "512",
        'dvfsd_gpu_workload_class{uuid="GPU-0", instance="a:19480", class="memory"}': "1",
        'dvfsd_gpu_workload_class{uuid="GPU-0", instance="a:19480", class="idle"}': "0",
    }
    joined = {"labels": '{UUID="GPU-0", uuid="GPU-0", instance="a:9400", class="memory"}', "value": 512}
    join = re.search(r"```promql(.*?)```", MANUAL.read_text(), re.S)[1]
    case = {
        "input_series": [{"series": name, "values": value} for name, value in series.items()],
        "promql_expr_test": [{"expr": join, "eval_time": "0m", "exp_samples": [joined]}],
    }
    passes(tmp_path, case)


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
    assert rated
    passes(tmp_path, {"input_series": series, "promql_expr_test": checks})


def test_every_variable_has_choices(prometheus):
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    choices = {}
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        choices[label] = {
            labels[label] for labels, _ in prometheus.query(as_grafana_would(selector, prometheus))
        }
    assert choices == {"instance": set(NODES), "gpu": set(map(str, range(8)))}


def test_the_chart_has_links_to_these_files_and_no_copies_that_could_drift():
    files = list((MONITORING.parent / "packaging/chart/files").iterdir())
    assert files
    assert [file.resolve() for file in files] == [(MONITORING / file.name).resolve() for file in files]
