"""Budgets of busy time and of run time, from the ledger through history to reports and merged reports."""

import csv
import io
import json
import math
import re

import pytest
from msgspec.structs import replace

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.records import Effect
from dvfsd.ledger.records import Answers
from dvfsd.policy.records import Estimate, Prediction
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from testbed.harness import control
from testbed.serving import ServedNode
from tests.support.ledger import KWH, Booking, capped_with, hour, observed, terms
from tests.support.traces import invoke

MARCH = "2026-03-01 10:00"
RUN_TIME = terms(1, slowdown_of=SlowdownOf.RUN_TIME)
# Of an hour, this is busy for 1200 s, of which 200 s are delay. The host hides half of that.
LIGHT = hour(MARCH, capped_with(Effect(0.2, 0.8, overlap=0.5)), RUN_TIME, jobs=["light"], busy_share=1 / 3)
OVER = hour(MARCH, capped_with(Effect(0.2, 0.8)), RUN_TIME, jobs=["over"], busy_share=0.5)
SERVER = hour(MARCH, capped_with(Effect(0.04, 0.8)), terms(slowdown_budget=0.1), jobs=["server"])


def test_a_job_is_held_against_its_budget_in_its_own_measure(node):
    document = json.loads(node(LIGHT, OVER, SERVER)("--by", "job", "--json"))
    rows = {
        row["key"]: (row["slowdown_of"], row["estimated_slowdown_ratio"], row["slowdown_budget_ratio"])
        for row in document["rows"]
    }
    assert rows["light"] == pytest.approx(("run_time", 100 / 3500, 0.05))
    assert rows["over"] == pytest.approx(("run_time", 300 / 3300, 0.05))
    assert rows["server"] == pytest.approx(("busy_time", 0.04, 0.1))
    assert document["jobs"]["over_budget"] == 1


def test_a_period_with_both_measures_gives_each_apart(node, tmp_path):
    report = node(LIGHT, SERVER)
    total = json.loads(report("--json"))["total"]
    assert (total["slowdown_of"], total["estimated_tuned_slowdown_ratio"]) == pytest.approx(
        ("busy_time", 0.04)
    )
    assert total["estimated_other_tuned_slowdown_ratio"] == pytest.approx(100 / 3500)
    assert (total["slowdown_budget_ratio"], total["other_slowdown_budget_ratio"]) == pytest.approx(
        (0.1, 0.05)
    )
    text = report("--by", "job")
    assert "4.0% more busy time (and 2.9% more run time" in text
    assert re.search(r"^Busy-time slowdown +4.0% .*\nRun-time slowdown +2.9% ", text, re.M)
    assert "of all work with a budget of run time: 100.0 s added to 58 min" in text
    assert re.search(r"^light .* - +2.9% \(5.0%\)", text, re.M)
    report("--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<th>Tuned busy-time slowdown</th><th>Tuned run-time slowdown</th>" in page
    rows = csv.DictReader(io.StringIO(report("--by", "job", "--csv")))
    assert {row["job"]: row["slowdown_of"] for row in rows} == {"light": "run_time", "server": "busy_time"}


def test_a_jobs_own_report_is_in_run_time_and_the_host_pays_only_for_that(node):
    report = node(LIGHT)
    assert "by an estimated 2.9% of its run time; its budget was 5.0%" in report("--job", "light")
    assert "busy-time slowdown" not in report().lower()
    total = json.loads(report("--json"))["total"]
    assert total["estimated_saved_joules"] - total["estimated_net_saved_joules"] == pytest.approx(100 * 100)


def forecast(busy_time, run_time):
    prediction = Prediction(0.0, busy_time, 0.3, 1.0, busy_time_share=busy_time, run_time_share=run_time)
    return Booking(Estimate(prediction=prediction), observed(0, 0).in_force)


def test_a_job_that_was_observed_and_then_tuned_has_both_of_its_slowdowns_labelled(node):
    before = hour("2026-03-01 09:00", forecast(0.1, 0.25), RUN_TIME, jobs=["over"], busy_share=0.5)
    text = node(before, OVER)("--by", "job")
    assert re.search(r"^Run-time slowdown +9.1% .* of the tuned work, 4.3% overall", text, re.M)
    assert re.search(r"^Job .* Tuned run-time slowdown.*\nover .* 9.1% ", text, re.M)
    assert re.search(r"Overall run-time slowdown \(budget\).*\nover .* 4.3% \(5.0%\)", text)


def test_an_observed_node_is_told_both_forecasts_and_what_run_time_suits(node):
    text = node(hour(MARCH, forecast(0.1, 0.25)))()
    assert text.count("10.0% with a budget of busy time, 25.0% with one of run time") == 1
    assert "only jobs that run to an end" in text


def test_hours_with_one_prediction_do_not_dilute_the_comparison(node):
    (old,) = hour(MARCH, observed(0.1, 0.2))
    old = replace(old, totals=replace(old.totals, compared_j=0.0))
    text = node([old], hour(MARCH, forecast(0.1, 0.25)))()
    assert "on the 1.00 kWh that has both predictions: 10.0% with a budget of busy time, 25.0%" in text


def test_the_rows_show_which_jobs_gain_from_run_time(node, tmp_path):
    report = node(
        hour(MARCH, forecast(0.1, 0.25), jobs=["waits"]),
        hour(MARCH, forecast(0.1, 0.1), terms(1), jobs=["busy"]),
    )
    text = report("--by", "job")
    assert re.search(r"^waits .* 10.0% +25.0%$", text, re.M)
    assert re.search(r"^busy .* 10.0% +10.0%$", text, re.M)
    assert re.search("Could save kWh, as set +With busy_time +With run_time", report("--by", "class"))
    report("--html", tmp_path / "page.html")
    assert "<th>With busy_time</th><th>With run_time</th>" in (tmp_path / "page.html").read_text()


def test_forecasts_that_agree_are_given_once(node):
    text = node(hour(MARCH, forecast(0.1, 0.1), jobs=["busy"]))("--by", "job")
    assert "10.0%, whether the budget is of busy time or of run time" in text
    assert "run_time" not in text


def test_the_forecast_does_not_take_run_time_to_be_unset(node):
    text = node(hour("2026-03-01 09:00", forecast(0.1, 0.25)), LIGHT, SERVER)()
    assert "25.0% with one of run time" in text
    assert "would add" not in text


def test_nodes_with_different_measures_merge_to_what_one_node_reports(node, tmp_path):
    unlimited = hour(MARCH, on=replace(RUN_TIME, slowdown_budget=float("inf")), jobs=["unlimited"])
    work = [[LIGHT, SERVER], [OVER, LIGHT], [hour(MARCH, forecast(0.1, 0.25), jobs=["seen"]), unlimited]]
    paths = [tmp_path / f"n{number}.json" for number in range(len(work))]
    for path, hours in zip(paths, work, strict=True):
        path.write_text(node(*hours, name=path.stem)("--by", "job", "--json"))
    whole = json.loads(node(*(each for hours in work for each in hours))("--by", "job", "--json"))
    fleet = json.loads(invoke("merge-reports", "--by", "job", "--json", *paths))
    assert fleet["total"] == pytest.approx(whole["total"])
    assert {row["key"]: row for row in fleet["rows"]} == {
        row["key"]: pytest.approx(row) for row in whole["rows"]
    }
    assert fleet["jobs"]["over_budget"] == whole["jobs"]["over_budget"] == 1
    assert re.search(
        "Most slowed nodes +Tuned busy-time slowdown .* Tuned run-time slowdown",
        invoke("merge-reports", *paths),
    )


@pytest.mark.parametrize(("share", "words"), [(0.4, "might save 0.400 kWh"), (0.0, "would not have applied")])
def test_the_energy_of_gpus_that_were_held_idle_is_reported_and_merged(node, tmp_path, share, words):
    booking = observed(0.1, 0.3)
    idle = booking._replace(estimate=replace(booking.estimate, held_idle=True, deep_idle_share=share))
    report = node(hour(MARCH, idle, jobs=["model"], busy_share=0.0), hour("2026-03-01 11:00", booking))
    (tmp_path / "a.json").write_text(report("--json"))
    for text in (report(), invoke("merge-reports", tmp_path / "a.json")):
        assert "50.0% of the observed energy, went to GPUs that a process held idle" in " ".join(text.split())
        assert words in " ".join(text.split())


def test_work_under_a_latency_target_is_not_said_to_have_a_budget(node):
    served = hour(
        MARCH, capped_with(Effect(0.3, 0.8)), terms(slowdown_budget=math.inf), jobs=["chat"], busy_share=0.2
    )
    text = " ".join(node(LIGHT, served)("--by", "job").split())
    assert "budget of busy time" not in text
    assert text.count("work counted in busy time, some or all of it with no budget") == 2
    assert "Jobs that ran: 2. Over a budget by more than 1 point: 0." in text


def unbudgeted(gpu=1):
    on = terms(gpu, slowdown_budget=math.inf)
    return hour(MARCH, capped_with(Effect(0.3, 0.8)), on, jobs=["chat"])


def every_form(report, tmp_path):
    """A node's report and a merge of it, each as text and as a page."""
    file, page, merged_page = (tmp_path / name for name in ("a.json", "a.html", "merged.html"))
    file.write_text(report("--json"))
    report("--html", page)
    invoke("merge-reports", "--html", merged_page, file)
    return report(), invoke("merge-reports", file), page.read_text(), merged_page.read_text()


def test_the_budgeted_works_slowdown_is_given_apart_from_that_of_work_with_no_budget(node, tmp_path):
    report = node(SERVER, unbudgeted(), hour("2026-03-01 09:00", forecast(0.1, 0.25), jobs=["earlier"]))
    forms = every_form(report, tmp_path)
    for text in forms:
        assert "15.6% more busy time (4.0% where it had a budget, but some had none" in text
        assert "of the tuned work with a budget of busy time: 2 min added to 58 min" in text
    assert re.search(r"Budgeted busy-time slowdown.*\na +15.6% +9.9% \(none for some work\) +4.0% ", forms[1])
    assert "where it had a budget" not in report("--until", "2026-02") + report("--job", "server")


def test_a_node_with_no_budget_at_all_says_so_and_one_with_only_budgets_does_not(node):
    assert "30.0% more busy time (some or all of it had no budget" in node(unbudgeted())()
    assert "4.0% more busy time, and" in node(SERVER, name="b")()
    only_observed = hour(MARCH, forecast(0.1, 0.1), terms(1, slowdown_budget=math.inf))
    assert "4.0% more busy time, and" in node(SERVER, only_observed, name="c")()


def test_the_budgeted_work_of_a_file_that_does_not_give_it_apart_is_merged_too(node, tmp_path):
    older = json.loads(node(SERVER, LIGHT)("--json"))
    del older["total"]["budgeted_tuned_busy_seconds"], older["total"]["estimated_budgeted_delay_seconds"]
    (tmp_path / "a.json").write_text(json.dumps(older))
    (tmp_path / "b.json").write_text(node(unbudgeted(), name="b")("--json"))
    assert "(4.0% where it had a budget" in invoke("merge-reports", tmp_path / "a.json", tmp_path / "b.json")


def test_a_latency_targets_forecast_is_not_given_as_a_budgets(node, tmp_path):
    (entry,) = hour(MARCH, forecast(0.3, 0.3), terms(1), jobs=["chat"], energy_j=3 * KWH)
    served = [replace(entry, servers={"chat": Answers()})]
    report = node(served, hour(MARCH, forecast(0.1, 0.25), jobs=["waits"]))
    for text in every_form(report, tmp_path):
        assert "on the 3.00 kWh that servers used: 30.0% under a latency target." in text
        assert "on the other 1.00 kWh: 10.0% with a budget of busy time, 25.0% with one of run time." in text
    assert re.search(r"^chat +3.00 +0.900 \(.*\) +- +-$", report("--by", "job"), re.M)
    assert "budget" not in report("--job", "chat") + node(served, name="b")()


def test_a_slowdown_names_its_work_when_the_rest_was_observed_in_the_other_measure(node):
    before = hour("2026-03-01 09:00", forecast(0.1, 0.25), terms(1), jobs=["earlier"])
    assert "of all work with a budget of run time: 100.0 s added to 58 min" in node(before, LIGHT)()


@pytest.mark.parametrize("ends_s", [5.0, 5.2, 5.4, 5.6, 5.8])
def test_the_moments_after_a_jobs_end_are_no_run_time_whenever_its_processes_are_listed(
    node, tmp_path, ends_s
):
    simulated = ServedNode(control(slowdown_of=SlowdownOf.RUN_TIME), tmp_path)
    job = simulated.node.start([Step(KERNELS["training"])], [0])
    simulated.run(ends_s)
    simulated.now_s += POLL_S / 2
    simulated.node.stop(job)
    simulated.run(4)
    report = node(simulated.engine.ledger.drain())
    rows = {row["label"]: row for row in json.loads(report("--by", "job", "--json"))["rows"]}
    no_job = rows.pop("(no job)")
    assert [row["run_time_seconds"] for row in rows.values()] == [pytest.approx(ends_s, abs=1.5)]
    assert no_job["run_time_seconds"] == 0
    assert re.search(r"^\(no job\) .* -$", report("--by", "job"), re.M)
