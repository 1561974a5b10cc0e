import math

import pytest
from msgspec.structs import replace

from dvfsd.cli.status_text import render
from dvfsd.config.records import Mode, PolicyName, SlowdownOf
from dvfsd.daemon.control.status import node_status
from dvfsd.engine.snapshot import GpuSnapshot, Snapshot
from dvfsd.estimate.records import Traffic
from dvfsd.ledger.records import Totals
from dvfsd.policy.records import Serving
from tests.support.ledger import terms


def test_time_spent_observing_dilutes_neither_the_saving_nor_the_slowdown():
    totals = Totals(
        busy_s=1105, delay_s=5, energy_j=10_900, baseline_j=11_000, observed_j=10_000, observed_busy_s=1000
    )
    snapshot = Snapshot(0.0, (GpuSnapshot(replace(terms(), mode=Mode.CONTROL), True, totals=totals),))
    [gpu] = node_status(snapshot, (), "", 0.0, simulated=False).gpus
    assert (gpu.saving_ratio, gpu.slowdown_ratio) == pytest.approx((0.1, 0.05))
    assert gpu.energy_joules == 10_900


def shown(*gpus):
    return render(node_status(Snapshot(0.0, gpus), (), "", 0.0, simulated=False))


def test_each_gpus_slowdown_is_in_the_measure_of_its_budget():
    busy = {"busy_s": 153, "tuned_busy_s": 153, "run_busy_s": 50, "tuned_run_busy_s": 50}
    totals = Totals(**busy, delay_s=13, run_s=208, tuned_run_s=208, run_delay_s=8, hidden_delay_s=2)
    text = shown(
        GpuSnapshot(terms(0, mode=Mode.CONTROL), True, totals=totals),
        GpuSnapshot(
            terms(1, mode=Mode.CONTROL, slowdown_budget=0.1, slowdown_of=SlowdownOf.RUN_TIME),
            True,
            totals=totals,
        ),
    )
    assert [row.split()[5] for row in text.splitlines()[2:4]] == ["3.0%", "4.0%"]
    assert "Budget: 5% of busy time (GPU 0), 10% of run time (GPU 1)." in text
    assert "GPU 0: earlier work, with a budget of run time, took 4.0% more run time." in text


def test_a_servers_gpu_is_said_to_have_a_target_and_not_an_unlimited_budget():
    served = terms(0, mode=Mode.CONTROL, slowdown_budget=math.inf, serving=Serving(Traffic.REPLIES, 0.5))
    text = shown(GpuSnapshot(served, True), GpuSnapshot(terms(1, mode=Mode.CONTROL), True))
    assert "unlimited" not in text
    assert "Budget: 5% of busy time (GPU 1)." in text
    assert "GPU 0: a latency target takes the place of the budget" in text


def test_gpus_share_one_line_on_their_earlier_work():
    def earlier(index, delay_s):
        totals = Totals(run_s=100 + delay_s, tuned_run_s=100 + delay_s, run_delay_s=delay_s)
        return GpuSnapshot(terms(index, mode=Mode.CONTROL), True, totals=totals)

    text = shown(earlier(0, 4), earlier(1, 2), earlier(2, 3))
    assert [line for line in text.splitlines() if "earlier" in line] == [
        "GPU 0-2: earlier work, with a budget of run time, took 2.0% to 4.0% more run time, "
        "depending on the GPU."
    ]


def test_observing_shows_the_prediction_under_each_measure():
    totals = Totals(
        energy_j=100, observed_j=100, compared_j=100, predicted_busy_time_j=8, predicted_run_time_j=21
    )
    text = shown(GpuSnapshot(terms(), True, totals=totals))
    assert "8% with a budget of busy time, 21% with one of run time" in text


def test_it_says_where_policy_fixed_ignores_the_budget():
    fixed = [terms(index, policy=PolicyName.FIXED, latency_sensitive=index == 2) for index in range(3)]
    text = shown(*(GpuSnapshot(each, True) for each in [*fixed, terms(3)]))
    assert "GPU 0-1: `policy: fixed` ignores the budget." in text
    assert "ignores" not in shown(GpuSnapshot(terms(), True))


def test_observing_a_server_credits_its_prediction_to_the_target_and_not_to_a_budget():
    def observed(gpu_terms, saved_j):
        predicted = {"predicted_busy_time_j": saved_j, "predicted_run_time_j": saved_j}
        return GpuSnapshot(gpu_terms, True, totals=Totals(energy_j=100, compared_j=100, **predicted))

    text = shown(observed(terms(0, serving=Serving(Traffic.REPLIES, 0.5)), 30), observed(terms(1), 8))
    assert "Budget: 5% of busy time (GPU 1)." in text
    assert "GPU 0: a latency target takes the place of the budget in the prediction." in text
    assert "Predicted saving on GPU 0: 30% under a latency target." in text
    assert "Predicted saving on GPU 1: 8% with a budget of busy time" in text
