"""Figures that the counters leave open, from the ledger to everything that shows them."""

import json
import math
import re

import pytest
from msgspec.structs import replace

from dvfsd.cli.status_text import render
from dvfsd.config.records import Mode, SlowdownOf
from dvfsd.daemon.control.status import node_status
from dvfsd.estimate.records import Doubt, Effect
from dvfsd.ledger.job_record import job_record
from dvfsd.report.answers import RANGES
from tests.support.ledger import capped_with, full_snapshot, hour, terms
from tests.support.traces import invoke

MARCH = "2026-03-01 10:00"
# In an hour at 1000 W, 100 s are likely to be delay, and the baseline is likely to be 1250 W.
KNOWN = Effect(1 / 35, 0.8, delay_doubt=Doubt(0.005, 0.005), saving_doubt_w=Doubt(5.0, 5.0))
OPEN = replace(KNOWN, delay_doubt=Doubt(1 / 36, 1 / 45), saving_doubt_w=Doubt(50.0, 30.0))


def own_and_merged(report, tmp_path):
    (tmp_path / "a.json").write_text(report("--by", "job", "--json"))
    return report("--by", "job"), invoke("merge-reports", "--by", "job", tmp_path / "a.json")


def test_a_figure_that_is_known_to_a_point_is_shown_alone(node, tmp_path):
    for text in own_and_merged(node(hour(MARCH, capped_with(KNOWN), jobs=["a"])), tmp_path):
        assert "used 20.0% less energy and took 2.9% more busy time" in text
        assert "% to " not in text


@pytest.mark.parametrize("measure", SlowdownOf)
def test_a_range_takes_the_place_of_a_figure_that_is_not_known(node, tmp_path, measure):
    report = node(hour(MARCH, capped_with(OPEN), terms(slowdown_of=measure), jobs=["a"]))
    for text in own_and_merged(report, tmp_path):
        assert "saved an estimated 0.200 to 0.280 kWh" in text
        assert f"used 16.7% to 21.9% less energy and took 0.0% to 5.3% more {measure.words}" in text
        assert not re.search(r"2\.9%|20\.0%|0\.250", text)
        assert RANGES in text


def test_the_net_saving_is_least_where_the_host_is_kept_on_longest(node):
    # The host's 360 W run for between 0 and 180 s more.
    text = node(hour(MARCH, capped_with(OPEN), terms(host_w=360.0)))()
    assert re.search("Net of the host +0.182 to 0.280 kWh", text)


def test_a_range_that_spans_a_loss_says_so(node):
    text = node(hour(MARCH, capped_with(replace(OPEN, saving_doubt_w=Doubt(300.0, 0.0)))))()
    assert "used from 5.3% more to 20.0% less energy" in text


def test_a_doubt_as_large_as_the_whole_time_or_energy_is_still_shown_as_a_range(node):
    vast = replace(KNOWN, delay_doubt=Doubt(0.0, 1.0), saving_doubt_w=Doubt(1300.0, 0.0))
    text = " ".join(node(hour(MARCH, capped_with(vast), jobs=["a"]))().split())
    assert re.search(r"took 2\.9% to [\d,.]+% more busy time", text)
    assert re.search(r"-[\d,.]+% to 20\.0%", text)


def test_programs_get_the_likeliest_figure_with_its_doubt(node):
    total = json.loads(node(hour(MARCH, capped_with(OPEN)))("--json"))["total"]
    names = ("delay_seconds", "delay_below_seconds", "delay_above_seconds", "saved_below_joules")
    assert [total[f"estimated_{name}"] for name in names] == pytest.approx([100, 100, 80, 50 * 3600])


def test_a_job_that_may_not_have_been_slowed_is_not_told_that_it_was(node):
    text = node(hour(MARCH, capped_with(OPEN), jobs=["a"]))("--job", "a")
    assert "Perhaps, by an estimated 0.0% to 5.3% of its busy time" in text


def test_a_job_whose_slowdown_may_all_be_hidden_is_not_told_that_there_was_none(node):
    text = node(hour(MARCH, capped_with(replace(OPEN, slowdown=0.0)), jobs=["a"]))("--job", "a")
    assert "Perhaps, by an estimated 0.0% to 2.3% of its busy time" in text


def test_the_doubt_of_work_with_no_budget_stays_out_of_the_budgeted_works_figure(node, tmp_path):
    unbudgeted = hour(MARCH, capped_with(OPEN), terms(1, slowdown_budget=math.inf), jobs=["chat"])
    for text in own_and_merged(node(hour(MARCH, capped_with(KNOWN), jobs=["a"]), unbudgeted), tmp_path):
        assert "1.2% to 4.3% more busy time (2.9% where it had a budget" in text


@pytest.mark.parametrize(
    ("effect", "cells", "explained"),
    [(KNOWN, r"20\.0% +2\.9%", False), (OPEN, r"16\.7-21\.9% +0\.0-5\.3%", True)],
)
def test_status_follows_the_same_rule(effect, cells, explained):
    snapshot, (entry,) = full_snapshot(), hour(MARCH, capped_with(effect))
    gpu = replace(snapshot.gpus[0], totals=entry.totals, terms=terms(mode=Mode.CONTROL))
    text = render(node_status(replace(snapshot, gpus=(gpu,), servers=()), (), "", 0.0, simulated=False))
    assert re.search(cells, text)
    assert ("A range means" in text) == explained


def test_a_jobs_record_has_both_ends():
    (entry,) = hour(MARCH, capped_with(OPEN))
    job = replace(full_snapshot().jobs[0], totals=entry.totals)
    record = job_record("42", job, node="a", node_count=1, end_wall_s=0.0, simulated=False, partial=False)
    assert (record["slowdown_low_ratio"], record["slowdown_high_ratio"]) == pytest.approx((0, 180 / 3420))
    ends_j = record["energy_saved_low_joules"], record["energy_saved_high_joules"]
    assert ends_j == pytest.approx((200 * 3600, 280 * 3600))
