"""`dvfsd merge-reports`, on what `dvfsd report --json` prints."""

import csv
import io
import json
import re
import shutil
from datetime import datetime
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dvfsd.base.errors import InputError
from dvfsd.cli import report as report_command
from dvfsd.cli.main import build_app
from dvfsd.config.records import Mode
from dvfsd.estimate.records import Effect
from dvfsd.gpu.records import Setting
from dvfsd.jobs.records import Run
from dvfsd.ledger.ledger import Ledger
from dvfsd.report.fleet import files
from dvfsd.report.outlook import HOURS_PER_YEAR
from tests.support.ledger import (
    CAPPED,
    KWH,
    UNCAPPED,
    capped_with,
    hour,
    observed,
    terms,
    wall,
    window,
    write_history,
)

RELEASED = Path(__file__).parents[2] / "data" / "released"
MARCH = "2026-03-01 10:00"
SLOW = capped_with(Effect(0.2, 0.9))
PRICED = "price_per_kwh: 0.5\ncurrency: EUR\nco2_grams_per_kwh: 400\nhost_watts_per_gpu: 900\n"


def dvfsd(*arguments):
    words = list(map(str, arguments))
    return CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)


def merged(*arguments):
    return json.loads(dvfsd("merge-reports", "--json", *arguments).stdout)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Write a node's history, and return the file of its report."""

    def report(name, *hours, ask="2026-03 --by job", settings="", file=None):
        state_dir = tmp_path / f"state-{len(list(tmp_path.iterdir()))}"
        state_dir.mkdir()
        with monkeypatch.context() as patch:
            patch.setenv("DVFSD_NODE_NAME", name)
            write_history(state_dir / "history.sqlite", *hours)
        (state_dir / "c.yaml").write_text(f"state_dir: {state_dir}\ntimezone: UTC\n{settings}")
        path = tmp_path / (file or f"{name}.json")
        path.write_text(dvfsd("report", "--json", "--config", state_dir / "c.yaml", *ask.split()).stdout)
        return path

    return report


def as_released(path):
    """Take out what the first release did not write."""
    model, document = json.loads((RELEASED / "report-by-job.json").read_text()), json.loads(path.read_text())
    for row in [document["total"], *document["rows"], *document["jobs"]["most_slowed"]]:
        for name in row.keys() - model["total"].keys():
            del row[name]
    document["control"] = document["control"] and {
        name: document["control"][name] for name in model["control"]
    }
    path.write_text(json.dumps({name: document[name] for name in model}))
    return path


@pytest.mark.parametrize("by", ["job", "day", "class", "account", "namespace"])
def test_nodes_merge_to_what_one_node_with_all_of_their_gpus_reports(node, by):
    def work(gpu):
        on = terms(gpu, job_labels={"1": {"account": "physics", "namespace": "chat", "pod": "vllm-0"}})
        return [
            hour(MARCH, [CAPPED, SLOW, UNCAPPED][gpu], on, jobs=["1"], busy_share=0.9 - gpu / 4),
            hour(
                "2026-03-02 10:00",
                observed(0.1, 0.3, gpu > 0, likely=0.15),
                on,
                jobs=[str(10 + gpu)],
                energy_j=KWH / (2 + gpu),
            ),
        ]

    asked = {"ask": f"2026-03 --by {by}", "settings": PRICED}
    fleet = merged("--by", by, *(node(f"n{gpu}", *work(gpu), **asked) for gpu in range(3)))
    whole = json.loads(node("all", *work(0), *work(1), *work(2), **asked).read_text())
    if by == "job":  # Its slowest node decides.
        whole["rows"][0] |= dict.fromkeys(["estimated_slowdown_ratio", "estimated_tuned_slowdown_ratio"], 0.2)
    assert fleet["rows"] == [pytest.approx(row) for row in whole["rows"]]
    for name in ("total", "rates", "outcome", "period"):
        assert fleet[name] == pytest.approx(whole[name])
    assert fleet["control"]["predicted_likely_joules_per_year"] == pytest.approx(
        whole["control"]["predicted_likely_joules_per_year"]
    )


def test_an_overrun_on_two_nodes_of_many_is_not_diluted(node, tmp_path):
    pilots = [node("pilot1", hour(MARCH, SLOW, jobs=["7"])), node("pilot2", hour(MARCH, jobs=["7"]))]
    rest = [
        node(f"n{n}", hour(MARCH, observed(0.1, 0.2), jobs=[f"1{n}"], energy_j=8 * KWH)) for n in range(6)
    ]
    fleet = merged(*rest, *pilots)
    assert [row["key"] for row in fleet["rows"]] == [*(f"n{n}" for n in range(6)), "pilot1", "pilot2"]
    assert fleet["total"]["estimated_tuned_slowdown_ratio"] == pytest.approx(700 / 6500)
    assert fleet["total"]["estimated_slowdown_ratio"] == pytest.approx(700 / 28100)
    assert fleet["total"]["tuned_energy_ratio"] == pytest.approx(0.04)
    assert [row["key"] for row in fleet["fleet"]["most_slowed"]] == ["pilot1", "pilot2"]
    (job,) = fleet["jobs"]["most_slowed"]
    assert (job["key"], job["energy_joules"], job["estimated_delay_seconds"]) == (
        "7",
        2 * KWH,
        pytest.approx(700),
    )
    assert (fleet["jobs"]["count"], fleet["jobs"]["over_budget"], fleet["fleet"]["warnings"]) == (7, 1, [])

    text = dvfsd("merge-reports", *rest, *pilots).stdout
    assert re.search(
        r"Most slowed nodes.*\npilot1 +20.0% +20.0% \(5.0%\).*Most delayed jobs.*\n7 +12 min", text, re.S
    )
    rows = csv.DictReader(io.StringIO(dvfsd("merge-reports", "--csv", *pilots).stdout))
    assert {row["node"]: float(row["energy_kwh"]) for row in rows} == {"pilot1": 1, "pilot2": 1}
    dvfsd("merge-reports", "--html", tmp_path / "page.html", *rest, *pilots)
    titles = re.findall("<section><h2>(.*?)</h2>", (tmp_path / "page.html").read_text())
    assert titles[1:] == ["Most slowed nodes", "Most delayed jobs", "Jobs that used the most", "By node"]


@pytest.mark.parametrize("ask", ["--by job", "--job 7"])
def test_a_jobs_slowest_node_decides(node, ask):
    tuned = node("tuned", hour(MARCH, capped_with(Effect(0.087, 0.9)), jobs=["7"]), ask=ask)
    watched = node("watched", hour(MARCH, observed(0.1, 0.2), jobs=["7"]), ask=ask)
    brief = node("brief", hour(MARCH, SLOW, jobs=["7"], busy_share=0.001), ask=ask)
    for order in permutations([tuned, watched, brief]):
        fleet = merged(*order)
        job = fleet["total"] if ask == "--job 7" else fleet["jobs"]["most_slowed"][0]
        assert (job["estimated_slowdown_ratio"], job["slowdown_budget_ratio"]) == pytest.approx((0.087, 0.05))
        assert (job["energy_joules"], fleet["jobs"]["over_budget"]) == (3 * KWH, 1)


def run_of(job_id, when, booking=CAPPED, *, cluster="alpha", late_s=0, gpu=0, **fields):
    on = terms(gpu, job_runs={job_id: Run(cluster, wall(when) + late_s)})
    return hour(when, booking, on, jobs=[job_id], **fields)


def jobs_kwh(*paths):
    found = [
        {row["key"]: row["energy_joules"] / KWH for row in merged("--by", "job", *order)["rows"]}
        for order in permutations(paths)
    ]
    assert all(each == found[0] for each in found), "the order of the files must not matter"
    return found[0]


def test_runs_are_joined_by_cluster_number_and_start(node):
    later = "2026-03-20 10:00"
    first, second = f"7@{wall(MARCH):.0f}", f"7@{wall(later):.0f}"
    a = node("a", run_of("7", MARCH), run_of("7", later, energy_j=2 * KWH))
    b = node("b", run_of("7", later, energy_j=4 * KWH))
    c = node("c", run_of("7", later, cluster="beta", energy_j=8 * KWH))
    assert jobs_kwh(a, b) == {first: 1, second: 6}
    assert jobs_kwh(b, c) == {"alpha:7": 4, "beta:7": 8}
    assert jobs_kwh(a, b, c) == {f"alpha:{first}": 1, f"alpha:{second}": 6, "beta:7": 8}
    assert merged(a, b, c)["jobs"]["count"] == 3
    assert jobs_kwh(b, node("slow-prolog", run_of("7", later, late_s=20))) == {"7": 5}


def test_a_part_of_an_unknown_run_joins_only_a_run_that_it_must_belong_to(node):
    old = as_released(node("old", hour(MARCH, jobs=["7"], energy_j=4 * KWH)))
    a, b = node("a", run_of("7", MARCH)), node("b", run_of("7", MARCH, cluster="beta", energy_j=2 * KWH))
    assert jobs_kwh(old, a) == {"7": 5}
    assert jobs_kwh(old, a, b) == {"7": 4, "alpha:7": 1, "beta:7": 2}


def test_reports_of_different_runs_of_one_job_are_refused(node):
    runs = run_of("7", MARCH), run_of("7", "2026-03-01 10:30")
    with pytest.raises(InputError, match=r"different runs of the job: 7@\d+ of alpha in \S*a.json; 7@"):
        merged(node("a", *runs, ask="--job 7"), node("b", runs[0], ask="--job 7"))
    ask = f"--job 7@{wall(MARCH):.0f}"
    fleet = merged(node("a", *runs, ask=ask), node("b", run_of("7", MARCH, late_s=3), ask=ask))
    assert (fleet["total"]["energy_joules"], fleet["total"]["start_time"]) == (2 * KWH, wall(MARCH))


def test_processes_with_the_same_id_on_two_nodes_are_two_jobs(node):
    nodes = [node(name, hour(MARCH, jobs=["pid-9-55"])) for name in "ab"]
    assert {row["key"] for row in merged("--by", "job", *nodes)["rows"]} == {"a/pid-9-55", "b/pid-9-55"}


def test_one_jobs_reports_join_with_their_caps(node):
    lower = CAPPED.under(setting=Setting(900))
    nodes = [
        node(name, hour(MARCH, cap, jobs=["7"]), ask="--job 7") for name, cap in (("a", CAPPED), ("b", lower))
    ]
    assert re.search(
        r"Job 7 on 2 nodes.*900 to 1005 MHz +measured +2.00 h", dvfsd("merge-reports", *nodes).stdout, re.S
    )
    assert [row["label"] for row in merged("--by", "gpu", nodes[0])["rows"]] == ["a 0 Tesla V100"]
    with pytest.raises(InputError, match=r"different jobs: all jobs in \S*c.json; job '7' in \S*a.json"):
        merged(*nodes, node("c", hour(MARCH), ask=""))


def test_files_that_list_only_some_jobs_say_so(node):
    nodes = [node(name, hour(MARCH, jobs=["7"]), ask="2026-03") for name in "ab"]
    result = dvfsd("merge-reports", "--json", *nodes)
    assert json.loads(result.stdout)["jobs"]["most_slowed"][0]["energy_joules"] == 2 * KWH
    assert re.search(r"Only the most delayed jobs are in \S*a.json, \S*b.json", result.stderr)
    with pytest.raises(InputError, match=r"no rows by job in \S*a.json.*report --by job --json"):
        merged("--by", "job", *nodes)


def test_a_csv_of_accounts_gets_no_warning_about_jobs(node):
    nodes = [node(name, hour(MARCH, jobs=["7"]), ask="2026-03 --by account") for name in "ab"]
    result = dvfsd("merge-reports", "--by", "account", "--csv", *nodes)
    assert (result.exit_code, result.stderr) == (0, "")


def test_the_prediction_from_before_the_period_stands_beside_the_saving(node):
    def rolled_out(name, likely):
        return node(name, hour("2026-02-01 10:00", observed(0.1, 0.3, likely=likely)), hour(MARCH))

    text = dvfsd("merge-reports", rolled_out("a", 0.12), rolled_out("b", 0.2)).stdout
    assert "Predicted: 16.0% (10.0% to 30.0%) on 2.00 kWh that was only observed before this period." in text


@pytest.mark.parametrize(("low", "answer"), [(0.195, "Yes, within"), (0.205, "Nearly"), (0.215, "No, less")])
def test_a_pilot_that_just_misses_a_narrow_prediction_is_not_called_a_failure(node, low, answer):
    pilot, watched = node("pilot", hour(MARCH)), node("watched", hour(MARCH, observed(low, low + 0.02)))
    assert re.search(
        rf"{answer}.*\n +Saved: an estimated 20.0%", dvfsd("merge-reports", pilot, watched).stdout
    )


def test_the_yearly_figures_use_the_time_that_was_observed(node):
    def minutes(count, when, booking, gpu=0, mode=Mode.OBSERVE):
        ledger = Ledger()
        ledger.add(window(gpu, seconds=60 * count), *booking, terms(gpu, mode=mode), wall(when))
        return ledger.drain()

    watched, next_hour = observed(0.1, 0.3), "2026-03-01 11:00"
    kilowatt_year_j = 0.2 * KWH * HOURS_PER_YEAR  # A fifth of what one of these GPUs uses.
    new = node("new", *(minutes(5, when, watched, gpu) for when in (MARCH, next_hour) for gpu in (0, 1)))
    switched = node("switched", minutes(15, MARCH, watched), minutes(45, MARCH, UNCAPPED, mode=Mode.CONTROL))
    outlooks = [json.loads(path.read_text())["control"] for path in (new, switched)]
    assert [each["observed_seconds"] for each in outlooks] == [600, 900]
    years_j = [
        each["predicted_likely_joules_per_year"] for each in (*outlooks, merged(new, switched)["control"])
    ]
    assert years_j == pytest.approx([2 * kilowatt_year_j, kilowatt_year_j, 3 * kilowatt_year_j])


def test_each_node_has_its_own_price_and_money_that_cannot_be_added_is_left_out(node):
    cheap = node("a", hour(MARCH), settings="price_per_kwh: 1\ncurrency: EUR")
    dear = node("b", hour(MARCH, UNCAPPED), settings="price_per_kwh: 3\ncurrency: eur")
    total = merged(cheap, dear)["total"]
    assert (total["cost"], total["estimated_saved_cost"]) == pytest.approx((4, 0.25))
    fleet = merged(cheap, node("c", hour(MARCH), settings=PRICED.replace("EUR", "USD")))
    assert [fleet["total"][name] for name in ("cost", "co2_grams", "estimated_net_saved_joules")] == [
        None
    ] * 3
    assert re.match(r"Money is left out: EUR in \S*a.json; USD in \S*c.json", fleet["fleet"]["warnings"][0])


@pytest.mark.parametrize("question", ["by-job", "by-gpu", "by-class", "job-41"])
def test_a_released_file_keeps_its_figures(question):
    path = RELEASED / f"report-{question}.json"
    then, now = json.loads(path.read_text())["total"], merged(path)
    assert {name: now["total"][name] for name in then} == pytest.approx(then)
    assert now["rows"][0]["key"] == path.stem


@pytest.mark.parametrize("file", ["gpu1.example.org", "gpu1.example.org.json", "gpu1.example.org.JSON"])
def test_a_released_file_is_named_after_its_node(tmp_path, file):
    path = shutil.copy(RELEASED / "report-by-job.json", tmp_path / file)
    assert merged(path)["rows"][0]["key"] == "gpu1.example.org"


def test_released_files_merge_with_new_ones(node):
    watched = hour(MARCH, observed(0.1, 0.2), jobs=["1"], energy_j=5 * KWH)
    old = as_released(node("old", watched, hour("2026-03-01 11:00", jobs=["2"])))
    new = node("new", hour(MARCH, jobs=["2"]))
    total = merged(old, new)["total"]
    assert (total["estimated_tuned_saved_ratio"], total["estimated_tuned_slowdown_ratio"]) == pytest.approx(
        (0.2, 1 / 35)
    )
    assert merged(old, new)["outcome"]["presumed_tuned_joules"] == KWH
    assert "Predicted: 15.0% (10.0% to 20.0%) on" in dvfsd("merge-reports", old, new).stdout


def test_the_same_node_twice_is_refused(node, tmp_path):
    first, again = node("a", hour(MARCH)), node("A", hour(MARCH, SLOW), file="again.json")
    with pytest.raises(InputError, match=r"same node is there twice: 'a' is in \S*a.json, \S*again.json"):
        merged(first, node("b", hour(MARCH)), again)
    copy = as_released(Path(shutil.copy(first, tmp_path / "copy.json")))
    with pytest.raises(InputError, match=r"\S*a.json, \S*copy.json have the very same figures"):
        merged(first, copy)


def test_a_name_is_the_same_with_its_domain_but_not_with_another_or_in_another_cluster(node):
    short, long = node("gpu001", hour(MARCH)), node("GPU001.east.example", hour(MARCH, SLOW))
    with pytest.raises(InputError, match=r"twice: 'gpu001' is in \S*gpu001.json, \S*east.example.json"):
        merged(short, long)
    others = [node(name, hour(MARCH)) for name in ("gpu001.west.example", "gpu0010", "10.0.0.1", "10.0.0.2")]
    assert merged(long, *others)["fleet"]["node_count"] == 5
    twins = [
        node("gpu001", run_of("7", MARCH, cluster=name), file=f"{name}.json") for name in ("alpha", "beta")
    ]
    assert [row["key"] for row in merged(*twins)["rows"]] == ["alpha:gpu001", "beta:gpu001"]


def test_reports_of_the_last_days_merge_if_they_were_made_either_side_of_an_hour(node, monkeypatch):
    def asked_at(name, moment):
        now = datetime.fromisoformat(f"2026-03-10 {moment}+00:00")
        monkeypatch.setattr(report_command, "datetime", SimpleNamespace(now=lambda zone: now))
        return node(name, hour(MARCH), ask="30d")

    early, late, later = asked_at("a", "09:59:58"), asked_at("b", "10:00:03"), asked_at("c", "11:00:00")
    fleet = merged(late, early)
    assert (fleet["total"]["energy_joules"], fleet["period"]["since"]) == (2 * KWH, "2026-02-08T10:00:00Z")
    with pytest.raises(InputError, match="different periods"):
        merged(early, late, later)


def test_simulated_beside_real_is_refused(node):
    with pytest.raises(InputError, match=r"real in \S*a.json; simulated in \S*b.json"):
        merged(node("a", hour(MARCH)), node("b", hour(MARCH, on=terms(simulated=True))))


@pytest.mark.parametrize("released", ["", "b", "ab"])
def test_different_periods_are_refused(node, released):
    nodes = {"a": node("a", hour(MARCH)), "b": node("b", hour("2026-04-01 10:00", SLOW), ask="2026-04")}
    with pytest.raises(InputError, match=r"different periods.*a\.json.*b\.json"):
        merged(*(as_released(path) if name in released else path for name, path in nodes.items()))


def test_a_node_that_was_down_for_some_or_all_of_the_period_is_named_and_counted(node):
    days = [hour(wall(MARCH) + day * 86400) for day in range(3)]
    fleet = merged(
        node("a", *days), node("b", *days), node("late", days[2]), node("off", hour("2026-01-01 10:00"))
    )
    assert fleet["total"]["energy_joules"] == 7 * KWH
    assert re.search(
        r"another in \S*late.json\. Nothing was recorded in \S*off.json", " ".join(fleet["fleet"]["warnings"])
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_went_through_windows_reads_the_same(node, encoding):
    path = node("uzel-č", hour(MARCH))
    expected = merged(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert merged(path) == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "\n", "is empty"),
        (lambda text: f"gpu01: {text}", "no prefix from pdsh"),
        (lambda text: text + text, "trailing characters"),
        (lambda text: text[:-20], "truncated"),
        (lambda text: '{"format": 1, "gpus": []}', "not a node's report .*missing required field"),
        (lambda text: '{"format": 2}', "newer dvfsd"),
        (lambda text: text.replace('"node":"a"', '"node":null'), "merged report already"),
        (lambda text: text.replace('"gpu_seconds":', '"gpu_seconds":-'), r"\$.total.gpu_seconds"),
        (lambda text: text.replace('baseline_joules":4500000.0', 'baseline_joules":0'), "contradict"),
        (lambda text: text + " " * 10_000, "past the limit"),
    ],
)
def test_a_file_that_is_no_report_is_named_with_the_cause(node, monkeypatch, spoil, message):
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    path = node("a", hour(MARCH))
    path.write_text(spoil(path.read_text()))
    with pytest.raises(InputError, match=rf"a\.json .*{message}"):
        merged(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"\*\.json cannot be read: No such file"):
        merged(tmp_path / "*.json")


def test_a_nodes_name_stays_text(node, tmp_path):
    path = node("=<img src=x>\x1b[2J", hour(MARCH), file="a.json")
    dvfsd("merge-reports", path, "--html", tmp_path / "page.html")
    assert "<img" not in (tmp_path / "page.html").read_text()
    assert "\x1b" not in dvfsd("merge-reports", path).stdout
    assert dvfsd("merge-reports", "--csv", path).stdout.splitlines()[1].startswith("\"'=")


def test_a_pilots_slowdown_is_not_held_against_the_budget_of_untuned_work(node):
    pilot = hour(MARCH, SLOW, terms(slowdown_budget=0.2), jobs=["1"])
    rest = [hour(MARCH, observed(0.1, 0.3), terms(gpu), jobs=["2"]) for gpu in range(1, 8)]
    text = dvfsd("merge-reports", node("a", pilot, *rest)).stdout
    assert re.search(
        r"Tuned busy-time slowdown +Overall busy-time slowdown \(budget\).*\na +20.0% +2.1% \(6.6%\)", text
    )


def test_a_forgotten_name_for_the_page_does_not_cost_the_first_file(node, tmp_path):
    first, second = (node(name, hour(MARCH)) for name in "ab")
    before = first.read_bytes()
    with pytest.raises(InputError, match=r"a\.json exists and is not a page"):
        dvfsd("merge-reports", "--html", first, second)
    assert first.read_bytes() == before
    for _ in range(2):
        assert dvfsd("merge-reports", "--html", tmp_path / "page", first, second).exit_code == 0


def test_a_setting_that_one_node_lacks_is_not_called_unset(node):
    text = dvfsd("merge-reports", node("a", hour(MARCH), settings=PRICED), node("b", hour(MARCH))).stdout
    assert "power is not set on every node" in text
    assert "co2_grams_per_kwh on every node" in text


def test_minutes_of_tuned_work_neither_confirm_nor_refute_the_prediction(node):
    path = node("a", hour(MARCH, busy_share=0.1), hour("2026-03-02 10:00", observed(0.3, 0.4)))
    text = dvfsd("merge-reports", path).stdout
    assert re.search(r"Too early to say: dvfsd has tuned 6 min.*\n +Saved: .*\n +Predicted: ", text)
