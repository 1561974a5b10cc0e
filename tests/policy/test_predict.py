"""What `observe` says that `control` would save."""

import math

import pytest
from msgspec.structs import replace

from dvfsd.config.records import Mode, PolicyName
from dvfsd.gpu.records import FULL_SPEED, Lever
from dvfsd.sim.jobs import Step, rest
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import H100
from testbed.harness import control, held, tuned
from testbed.scenarios.recorded import Played
from tests.support.policy import COARSE, COMPUTE, IDLE, MEMORY, MIXED, SIGNAL_FREE, Node, started


def observed(work, **settings):
    return started(work, mode=Mode.OBSERVE, **settings).run(15)


def prediction(work, **settings):
    return observed(work, **settings).estimate.prediction


@pytest.mark.parametrize("policy", list(PolicyName))
@pytest.mark.parametrize("work", [MEMORY, COMPUTE, IDLE], ids=["memory", "compute", "idle"])
def test_a_range_is_predicted_while_nothing_is_set_or_counted_as_saved(policy, work):
    node = observed(work, policy=policy)
    totals = node.totals
    assert {decision.setting for decision in node.gpu.decisions} == {FULL_SPEED}
    assert (totals.saved_j, totals.delay_s) == (0, 0)
    assert 0 < totals.predicted_low_j < totals.predicted_high_j < totals.energy_j


def test_memory_bound_work_promises_more_than_compute_bound_work():
    assert prediction(MEMORY).high_share > 1.5 * prediction(COMPUTE).high_share


def test_a_job_that_follows_another_at_once_is_not_promised_what_that_one_was():
    node = observed(MEMORY).run(30)
    node.gpu.start(COMPUTE, pid=2)
    assert node.run(12).estimate.prediction.high_share == pytest.approx(
        prediction(COMPUTE).high_share, rel=0.1
    )


def test_the_promise_recovers_soon_after_a_spell_of_work_that_is_too_brief_to_measure():
    def script(_now):
        return [Step(KERNELS["decode"], 55.0), *[Step(KERNELS["decode"], 0.002), rest(0.098)] * 50] * 10

    totals = tuned([H100], script, control(mode=Mode.OBSERVE), "0").cards[0].reported
    saving = tuned([H100], script, control(), "0").saving(held([H100], script))
    assert totals.predicted_low_j < saving * totals.observed_j < totals.predicted_high_j


def test_a_larger_budget_promises_more():
    small, large, unlimited = (prediction(MIXED, slowdown_budget=budget) for budget in (0.02, 0.1, math.inf))
    assert small.high_share < large.high_share <= unlimited.high_share <= 1


def test_latency_sensitive_work_is_promised_only_the_safe_bound():
    assert prediction(MEMORY, latency_sensitive=True).high_share < prediction(MEMORY).high_share / 2


def test_busy_time_with_no_usable_signal_is_counted():
    blind, seen = observed(SIGNAL_FREE).totals, observed(MEMORY).totals
    assert blind.no_signal_s == pytest.approx(blind.observed_busy_s)
    assert seen.no_signal_s < 0.1 * seen.observed_busy_s


def test_an_empty_gpu_is_promised_nothing():
    totals = Node(mode=Mode.OBSERVE).run(30).totals
    assert totals.predicted_high_j < 0.001 * totals.energy_j


@pytest.mark.parametrize(
    ("work", "settings"),
    [
        (MEMORY, {"card": replace(COARSE, levers=())}),
        (MEMORY, {"card": replace(COARSE, levers=(Lever.POWER_LIMIT,))}),
        (MEMORY, {"card": replace(COARSE, clocks_mhz=())}),
        (MEMORY, {"slowdown_budget": 0.0}),
        (IDLE, {"slowdown_budget": 0.0}),
        (IDLE, {"latency_sensitive": True}),
        (SIGNAL_FREE, {"host_watts_per_gpu": 2000}),
    ],
    ids=["no lever", "power limit", "no clocks", "no budget", "idle, no budget", "idle, latency", "host"],
)
def test_nothing_is_promised_where_control_would_set_nothing(work, settings):
    assert set(started(work, **settings).run(15).gpu.caps) == {None}
    assert prediction(work, **settings).low_share == 0


@pytest.mark.parametrize("host_w", [0, 300])
def test_the_prediction_counts_the_host_as_control_does(host_w):
    """The simulated H100 follows its profile closely enough for the two to be compared."""
    runs = [
        tuned(
            [H100],
            Played("batch_inference").steps,
            control(mode=mode, slowdown_budget=0.25, host_watts_per_gpu=host_w),
            "",
        )
        for mode in Mode
    ]
    seen = runs[0].cards[0].reported
    assert seen.predicted_low_j < runs[1].saving(runs[0]) * seen.energy_j < seen.predicted_high_j


def test_run_time_is_predicted_to_add_nothing_for_work_that_no_counter_follows():
    """`control` holds such work at the safe bound under either measure."""
    seen = prediction(replace(COMPUTE, busy_pct=30, dram_pct=3), card=COARSE)
    assert seen.signal_share == 0
    assert seen.run_time_share == pytest.approx(seen.busy_time_share, abs=0.005)


def test_both_measures_are_predicted_but_run_time_never_for_latency_sensitive_work():
    waiting = replace(COMPUTE, busy_pct=30, dram_pct=8)
    batch, sensitive = prediction(waiting), prediction(waiting, latency_sensitive=True)
    assert batch.likely_share == batch.busy_time_share < batch.run_time_share / 1.5
    assert sensitive.busy_time_share == sensitive.run_time_share > 0
