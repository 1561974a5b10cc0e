"""`report --by server`, from a simulated server's true latencies to a node's and a fleet's report."""

import csv
import io
import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from dvfsd.cli.main import build_app
from dvfsd.config.records import Latency, Mode
from dvfsd.config.schema import ServerTarget
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.server import URL, chat
from dvfsd.sim.specs import H100
from testbed.harness import control
from testbed.serving import ServedNode
from tests.support.ledger import write_history

FIRST_TOKEN_S, TOKEN_S = 0.06, 0.025


def dvfsd(command, *arguments):
    return CliRunner().invoke(build_app(command), [command, *map(str, arguments)])


def report(folder, *options):
    return dvfsd("report", "--by", "server", "--config", folder / "config.yaml", *options)


def serve(folder, name, seconds, mode=Mode.CONTROL, **targets):
    """A server on two GPUs, beside a job on a third. Gives the node, and its true counts."""
    node, counts = (
        ServedNode(
            control(mode=mode, servers=(ServerTarget(URL, name=name, **targets),)), folder, [H100] * 3
        ),
        Counter(),
    )

    def witness(latency, _now_s, took_s, count):
        counts[latency] += count
        counts[latency, "timely"] += count * (
            took_s <= (TOKEN_S if latency is Latency.TIME_PER_TOKEN else FIRST_TOKEN_S)
        )

    node.serve(chat(lambda _: 4.0, seed=0), [0, 1], witness=witness)
    node.node.start([Step(KERNELS["stream"])], [2])
    node.run(seconds)
    write_history(folder / "history.sqlite", node.engine.ledger.drain())
    (folder / "config.yaml").write_text(f"state_dir: {folder}")
    return node, counts


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    targets = {"time_to_first_token": {"p50": FIRST_TOKEN_S}, "time_per_token": {"p50": 0.01, "p90": TOKEN_S}}
    return folder, *serve(folder, "chat", 60, **targets)


def test_a_servers_row_has_what_it_truly_delivered_and_only_its_own_gpus(served):
    folder, node, counts = served
    (row,) = json.loads(report(folder, "--json").stdout)["rows"]
    tokens, energy_j = sum(counts[each] for each in Latency), sum(node.node.truth(i).energy_j for i in (0, 1))
    assert (row["key"], row["tokens"]) == ("chat", pytest.approx(tokens, rel=0.02))
    assert row["joules_per_token"] == pytest.approx(energy_j / tokens, rel=0.02)
    assert row["energy_joules"] == pytest.approx(energy_j, rel=0.02)
    saved_j = sum(node.engine.ledger.totals(card.uuid).saved_j for card in node.engine.cards[:2])
    assert row["estimated_saved_joules"] == pytest.approx(saved_j) and saved_j > 0
    for latency, noun in zip(Latency, ("tokens", "requests"), strict=True):
        late, judged = counts[latency] - counts[latency, "timely"], row[f"judged_{noun}"]
        unscraped = counts[latency] - judged  # Those of the run's last moments, of which any may be late.
        assert 0 <= unscraped < 0.03 * counts[latency] and late > 0.005 * counts[latency]
        assert late - unscraped <= round((1 - row[f"timely_{noun}_ratio"]) * judged) <= late


def test_every_form_of_the_report_has_the_servers_figures(served, tmp_path):
    folder = served[0]
    (row,) = json.loads(report(folder, "--json").stdout)["rows"]
    (line,) = csv.DictReader(io.StringIO(report(folder, "--csv").stdout))
    assert float(line["joules_per_token"]) == row["joules_per_token"]
    report(folder, "--html", tmp_path / "page.html")
    for shown in (report(folder).stdout, (tmp_path / "page.html").read_text()):
        assert "Requests in target" in shown and f"{row['tokens']:,.0f}" in shown


def test_a_host_that_is_set_later_is_not_charged_for_a_server_that_kept_pace(served, tmp_path):
    (tmp_path / "config.yaml").write_text(f"state_dir: {served[0]}\nhost_watts_per_gpu: 125")
    (row,) = json.loads(report(tmp_path, "--json").stdout)["rows"]
    assert row["estimated_delay_seconds"] > 1
    assert row["estimated_net_saved_joules"] == row["estimated_saved_joules"]


@pytest.mark.parametrize(("target_s", "share"), [(0.05, 1), (0.004, 0)])
def test_under_a_mean_tokens_are_in_target_while_the_mean_holds(tmp_path, target_s, share):
    serve(tmp_path, "chat", 10, time_per_token=target_s)
    (row,) = json.loads(report(tmp_path, "--json").stdout)["rows"]
    assert (row["timely_tokens_ratio"], row["timely_requests_ratio"]) == (share, None)


@pytest.mark.parametrize(("name", "keys"), [("chat", ["chat"]), ("server-1", ["a:server-1", "b:server-1"])])
def test_a_fleet_adds_up_the_servers_that_were_given_one_name(served, tmp_path, name, keys):
    document = json.loads(report(served[0], "--json").stdout)
    (row,) = document["rows"]
    for node, tokens in (("a", 1000), ("b", 3000)):
        rows = [{**row, "key": name, "label": name, "tokens": tokens}]
        (tmp_path / f"{node}.json").write_text(json.dumps({**document, "node": node, "rows": rows}))
    merged = dvfsd("merge-reports", "--by", "server", "--json", *sorted(tmp_path.glob("*.json")))
    rows = json.loads(merged.stdout)["rows"]
    assert ([each["key"] for each in rows], sum(each["tokens"] for each in rows)) == (keys, 4000)
    used_j = sum(each["joules_per_token"] * each["tokens"] for each in rows)
    assert used_j == pytest.approx(2 * row["token_energy_joules"])


def test_a_file_that_lacks_a_servers_figure_is_refused(served, tmp_path):
    document = json.loads(report(served[0], "--json").stdout)
    del document["rows"][0]["tokens"]
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert "lacks some figures of a server" in str(dvfsd("merge-reports", tmp_path / "a.json").exception)


def test_an_observed_servers_forecast_is_its_targets_and_the_job_beside_it_has_the_budgets(tmp_path):
    node, _ = serve(tmp_path, "chat", 15, Mode.OBSERVE, time_per_token=0.05)
    total = json.loads(report(tmp_path, "--json").stdout)["total"]
    *served, job = (node.engine.ledger.totals(card.uuid) for card in node.engine.cards)
    likely_j = sum(each.predicted_likely_j for each in served)
    assert total["predicted_latency_target_saving_joules"] == pytest.approx(likely_j, rel=0.05)
    assert total["predicted_busy_time_saving_joules"] == pytest.approx(job.predicted_likely_j, rel=0.05)


def test_servers_are_not_kept_by_job(served):
    assert "either --job or --by server" in str(report(served[0], "--job", "7").exception)
