"""The closed loop on whole jobs that were recorded on a real H100. The benchmark runs all of them."""

import pytest

from dvfsd.records import Mode
from testbed.figures import POINT, TARGET_BUDGET, misses
from testbed.harness import control
from testbed.scenarios import recorded, steady
from testbed.scenarios.recorded import Played, run_recorded
from testbed.scenarios.teams import Cluster

JOBS = [Played(name) for name in ("serve_chat_medium", "rl_rollout_and_update", "train_short_steps")]
COUNTERS = pytest.mark.parametrize("gpm", [True, False], ids=["with GPM", "without"])


@COUNTERS
def test_serving_and_training_get_most_of_the_best_saving_and_observe_predicts_it(gpm):
    tuned = [run_recorded(job, gpm, control()) for job in JOBS]
    observed = [run_recorded(job, gpm, control(mode=Mode.OBSERVE)) for job in JOBS]
    assert misses([recorded.summary(tuned, TARGET_BUDGET, gpm)]) == []
    assert misses([steady.node_prediction_row(observed, tuned)]) == []


@COUNTERS
def test_a_server_that_follows_the_clock_whatever_its_counters_look_like_keeps_its_budget(gpm):
    assert run_recorded(Played("serve_chat_heavy", "clock"), gpm, control()).slowdown <= TARGET_BUDGET + POINT


def test_phases_that_run_faster_than_the_mean_clock_are_charged_what_they_lose():
    job = Played("rl_rollout_and_update", "clock", seed=2)
    assert run_recorded(job, True, control()).slowdown <= TARGET_BUDGET


def test_a_large_slowdown_does_not_pass_for_dips_of_the_memory_counter():
    job = Played("serve_chat_heavy", "clock", seed=1)
    assert run_recorded(job, False, control(slowdown_budget=0.1)).slowdown <= 0.1 + POINT


def test_a_job_whose_estimates_are_good_gets_nearly_all_of_its_budget():
    runs = [run_recorded(Played(name), True, control()) for name in ("batch_inference", "train_short_steps")]
    assert sum(run.credited for run in runs) >= 0.935 * sum(run.best for run in runs)


def test_the_gpu_whose_estimate_errs_lowest_does_not_take_the_job_over_its_budget():
    row = recorded.synchronous_case("rl_rollout_and_update", True, Cluster(1, 2), 1, duration_s=180.0)
    assert float(row["Slowdown"].text.rstrip("%")) <= 100 * TARGET_BUDGET


def test_a_recording_keeps_its_budget_as_one_job_on_several_nodes():
    assert misses([recorded.synchronous_case("batch_inference", True, Cluster(3, 1), 0)]) == []


def test_a_node_that_joins_late_finds_its_way_down_to_the_pace_setters_cap():
    assert misses([recorded.synchronous_case("serve_chat_light", True, Cluster(2, 1), 0)]) == []


def test_nodes_probe_past_the_delay_that_the_others_cause():
    row = recorded.synchronous_case("rl_rollout_and_update", True, Cluster(3, 1), 0)
    assert float(row["Share of one GPU's"].text.rstrip("%")) >= 82  # Well above the benchmark's aim of 75.
