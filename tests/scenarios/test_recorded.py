"""The closed loop on whole jobs that were recorded on a real H100. The benchmark runs all of them."""

from statistics import fmean

import pytest
from msgspec.structs import replace

from dvfsd.config.records import Mode, SlowdownOf
from testbed.figures import POINT, TARGET_BUDGET, misses
from testbed.harness import control
from testbed.scenarios import recorded, steady
from testbed.scenarios.recorded import EVERYDAY_BATCH, HEAVY, Played, run_recorded, run_synchronous
from testbed.scenarios.teams import Cluster

COUNTERS = pytest.mark.parametrize("gpm", [True, False], ids=["with GPM", "without"])
LIMIT = TARGET_BUDGET + POINT


@COUNTERS
def test_the_jobs_get_most_of_the_best_saving_and_observe_predicts_it(gpm):
    tuned = [run_recorded(Played(name), gpm, control()) for name in HEAVY]
    observed = [run_recorded(Played(name), gpm, control(mode=Mode.OBSERVE)) for name in HEAVY]
    assert misses([recorded.heavy_summary(tuned, gpm)]) == []
    assert misses([steady.node_prediction_row(observed, tuned)]) == []


@COUNTERS
@pytest.mark.parametrize("budget", [TARGET_BUDGET, 0.1])
@pytest.mark.parametrize("name", ["serve_chat_heavy", "rl_rollout_and_update"])
def test_a_job_that_follows_the_clock_whatever_its_counters_look_like_keeps_its_budget(name, budget, gpm):
    assert (
        run_recorded(Played(name, "clock"), gpm, control(slowdown_budget=budget)).slowdown <= budget + POINT
    )


@COUNTERS
@pytest.mark.parametrize("name", ["train_short_steps", "batch_inference"])
def test_a_job_keeps_its_budget_if_a_lock_runs_below_the_reported_clock(name, gpm):
    assert run_recorded(Played(name, "slow lock"), gpm, control()).slowdown <= LIMIT


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("job", "highest"),
    [
        # The range allows for a softer knee than the cap was chosen for.
        (Played("solver_time_steps"), LIMIT + POINT),
        (Played("train_waiting_for_loader", slowdown_of=SlowdownOf.RUN_TIME), LIMIT),
    ],
    ids=["saturated", "overlapping"],
)
def test_a_slowdown_that_no_counter_shows_is_given_as_a_range_that_holds_it(job, highest, seed):
    score = run_recorded(replace(job, seed=seed), False, control())
    slowdown, _ = score.shown
    assert not slowdown.is_known
    assert score.shown_errors[0] <= POINT
    assert slowdown.high <= highest


def test_a_slowdown_that_the_counters_show_is_given_as_one_figure():
    assert all(each.is_known for each in run_recorded(Played("train_short_steps"), True, control()).shown)


@pytest.mark.parametrize("wander", [0.0, 0.1])
@pytest.mark.parametrize("name", EVERYDAY_BATCH)
def test_a_budget_of_run_time_is_kept_and_saves_at_least_as_much_as_one_of_busy_time(name, wander):
    busy, run = (
        run_recorded(Played(name, slowdown_of=of, wander=wander), True, control()) for of in SlowdownOf
    )
    assert run.slowdown <= LIMIT
    assert run.saving >= busy.saving - POINT / 2


def test_a_throttled_card_without_gpm_keeps_its_budget_under_a_slow_lock():
    jobs = [Played("train_accumulate_and_save", "slow lock", seed) for seed in range(4)]
    assert fmean(run_recorded(job, False, control()).slowdown for job in jobs) <= TARGET_BUDGET + POINT / 4


def test_a_job_that_overlaps_with_its_host_comes_to_use_more_than_its_idle_share_allows():
    job = Played("train_waiting_for_loader", duration_s=1800.0, slowdown_of=SlowdownOf.RUN_TIME)
    score, uncapped = run_recorded(job, True, control()), recorded.capped(job)
    extra_busy_s = score.outcome.cards[0].busy_s - uncapped.cards[0].busy_s
    assert extra_busy_s > LIMIT * uncapped.time_s
    assert score.slowdown <= TARGET_BUDGET


@pytest.mark.parametrize("cluster", [Cluster(1, 2), Cluster(3, 1)], ids=str)
def test_jobs_on_several_gpus_keep_their_budget_and_most_of_one_gpus_saving(cluster):
    names = ("batch_inference", "rl_rollout_and_update", "serve_chat_light")
    scores = [run_synchronous(Played(name), True, cluster) for name in names]
    assert max(each.slowdown for each in scores) <= LIMIT
    assert recorded.share_of_best(scores) >= recorded.SHARE_OF_ONE_GPU


@pytest.mark.parametrize("cluster", [Cluster(1, 2), Cluster(2, 1)], ids=str)
def test_a_budget_of_run_time_holds_on_several_gpus(cluster):
    job = Played("host_and_gpu_in_turn", slowdown_of=SlowdownOf.RUN_TIME, wander=0.1)
    assert TARGET_BUDGET / 2 < run_synchronous(job, True, cluster).slowdown <= LIMIT
