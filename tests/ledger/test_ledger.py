import collections
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from dvfsd.config.records import Mode, SlowdownOf, WorkClass
from dvfsd.estimate.records import Effect
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.ledger import ledger as module
from dvfsd.ledger.ledger import Ledger
from dvfsd.ledger.records import Totals
from dvfsd.policy.records import Estimate, Prediction
from dvfsd.sampler.records import Gap
from tests.support.ledger import CAP, CAPPED, HELD, UNCAPPED, capped_with, observed, terms, window


def test_baseline_and_delay_follow_from_the_effect():
    ledger = Ledger()
    booking = capped_with(Effect(slowdown=0.25, energy_ratio=0.8))
    ledger.add(window(seconds=10, busy_share=0.5, energy_j=800, setting=CAP), *booking, terms(), 0)
    totals = ledger.totals("GPU-0")
    tuned = {"tuned_j": 800, "tuned_busy_s": 5}
    assert totals == Totals(10, 5, delay_s=1, capped_s=10, energy_j=800, baseline_j=1000, **tuned)
    assert totals.slowdown == 0.25


@pytest.mark.parametrize(
    ("booking", "setting", "tuned_j", "observed_j"),
    [
        (UNCAPPED, FULL_SPEED, 1000, 0),  # A reference, or work that is best left at full speed.
        (HELD, FULL_SPEED, 0, 0),
        (observed(0.1, 0.2), FULL_SPEED, 0, 1000),
        (observed(0.1, 0.2), CAP, 1000, 0),  # The job has just opted out, and its cap is not lifted yet.
    ],
)
def test_work_is_tuned_when_dvfsd_chose_its_clock(booking, setting, tuned_j, observed_j):
    ledger = Ledger()
    ledger.add(window(setting=setting), *booking, terms(mode=Mode.CONTROL), 0)
    totals = ledger.totals("GPU-0")
    assert (totals.tuned_j, totals.observed_j, totals.control_s) == (tuned_j, observed_j, 1)


def test_work_that_was_left_alone_does_not_dilute_the_tuned_figures():
    ledger, on = Ledger(), terms(mode=Mode.CONTROL, host_w=100)
    ledger.add(window(seconds=5, energy_j=800, setting=CAP), *capped_with(Effect(0.25, 0.8)), on, 0)
    ledger.add(window(seconds=500), *HELD, on, 0)
    ledger.add(window(seconds=500), *observed(0.125, 0.5, likely=0.25), terms(), 0)
    totals = ledger.totals("GPU-0")
    assert (
        totals.tuned_saving,
        totals.slowdown_in(SlowdownOf.BUSY_TIME).tuned_ratio,
        totals.host_delay_j,
    ) == (0.2, 0.25, 100)
    assert totals.predicted_likely_j == 125_000


def test_a_saving_may_be_negative():
    ledger = Ledger()
    ledger.add(window(energy_j=125, setting=CAP), *capped_with(Effect(0.3, 1.25)), terms(), 0)
    assert ledger.totals("GPU-0").saved_j == -25


def test_a_window_at_full_speed_is_credited_with_nothing():
    ledger = Ledger()
    ledger.add(window(), *capped_with(Effect(0.3, 0.5)), terms(), 0)
    assert (ledger.totals("GPU-0").saved_j, ledger.totals("GPU-0").delay_s) == (0, 0)


def test_a_prediction_is_never_a_saving():
    ledger = Ledger()
    ledger.add(window(), *observed(0.125, 0.25), terms(), 0)
    ledger.add(window(busy_share=0.5), *observed(0, 0.125, has_signal=False), terms(), 0)
    totals = ledger.totals("GPU-0")
    assert (totals.saved_j, totals.delay_s, totals.capped_s) == (0, 0, 0)
    assert (totals.observed_j, totals.predicted_low_j, totals.predicted_high_j) == (2000, 125, 375)
    assert (totals.no_signal_s, totals.observed_busy_s) == (0.5, 1.5)


def test_classes_and_gpus_are_kept_apart():
    ledger = Ledger()
    for gpu, work_class in [(0, WorkClass.MEMORY), (1, WorkClass.IDLE), (0, WorkClass.COMPUTE)] * 2:
        ledger.add(window(gpu, work_class=work_class), *UNCAPPED, terms(gpu), 0)
    by_class = {work_class: totals.energy_j for work_class, totals in ledger.class_totals("GPU-0").items()}
    assert by_class == {WorkClass.MEMORY: 2000, WorkClass.COMPUTE: 2000}
    assert [ledger.totals(f"GPU-{gpu}").energy_j for gpu in range(3)] == [4000, 2000, 0]


def test_jobs_that_share_a_gpu_sum_to_what_it_used():
    ledger = Ledger()
    ledger.add(window(jobs=["a", "b", "b", "c", "d"]), *UNCAPPED, terms(), 0)
    assert [job.totals.energy_j for job in ledger.recent_jobs()] == [250] * 4


@pytest.mark.parametrize("jobs", [None, ()])
def test_unattributed_energy_is_still_counted(jobs):
    ledger = Ledger()
    ledger.add(window(jobs=jobs), *UNCAPPED, terms(), 0)
    assert ledger.totals("GPU-0").energy_j == 1000
    assert [(entry.job, entry.totals.energy_j) for entry in ledger.drain()] == [(None, 1000)]


def test_a_finished_job_leaves_the_list_but_can_still_be_asked_for():
    ledger = Ledger()
    for gpu in (0, 1):
        ledger.add(window(gpu, jobs=["7"]), *UNCAPPED, terms(gpu, slowdown_budget=0.1), 0)
    ledger.add(window(start_s=60), *UNCAPPED, terms(), 0)
    assert [job.job.id for job in ledger.recent_jobs()] == ["7"]
    ledger.add(window(start_s=600), *UNCAPPED, terms(), 0)
    assert ledger.recent_jobs() == ()
    job = ledger.job("7")
    assert (job.uuids, job.totals.energy_j, job.slowdown_budget) == (("GPU-0", "GPU-1"), 2000, 0.1)


def test_memory_is_bounded_and_a_long_job_outlives_many_short_ones():
    ledger = Ledger()
    count = 3 * module.MAX_JOBS
    for number in range(count):
        ledger.add(window(start_s=number, jobs=["long", str(number)]), *UNCAPPED, terms(), number)
    assert sum(ledger.job(str(number)) is not None for number in range(count)) <= module.MAX_JOBS
    assert sum(entry.totals.energy_j for entry in ledger.drain()) == 1000 * count
    assert ledger.job("long").totals.energy_j == 500 * count
    assert ledger.totals("GPU-0").energy_j == 1000 * count


@pytest.mark.parametrize("jobs_per_gpu", [100, 200, 600])
def test_crowded_gpus_keep_their_totals_and_every_job_its_own(jobs_per_gpu):
    ledger = Ledger()
    for second in range(6):
        for gpu in range(8):
            setting = Setting(900 + 15 * second)
            seen = window(gpu, second, jobs=[f"{gpu}-{n}" for n in range(jobs_per_gpu)], setting=setting)
            ledger.add(seen, *CAPPED.under(setting=setting), terms(gpu), 0)
    by_job = collections.Counter()
    for entry in ledger.drain():
        by_job[entry.job] += entry.totals.energy_j
    expected_j = [pytest.approx(6000 / jobs_per_gpu)] * 8 * jobs_per_gpu
    assert list(by_job.values()) == [job.totals.energy_j for job in ledger.recent_jobs()] == expected_j
    assert bool(ledger.losses.merged_entries) == (jobs_per_gpu == 600)


def test_reading_changes_nothing():
    ledger = Ledger()
    for second, jobs in enumerate([["a"], ["a", "b"]]):
        ledger.add(window(start_s=second, jobs=jobs), *UNCAPPED, terms(), 0)

    def state():
        return pickle.dumps({name: value for name, value in vars(ledger).items() if name != "_backlog"})

    before = state()
    assert ledger.totals("GPU-0").energy_j == ledger.class_totals("GPU-0")[WorkClass.MEMORY].energy_j == 2000
    assert [job.totals.energy_j for job in ledger.recent_jobs()] == [ledger.job("a").totals.energy_j, 500]
    assert ledger.totals("GPU-1") == Totals()
    assert state() == before


def test_a_gap_is_counted_and_its_metered_energy_goes_to_no_job_and_no_saving():
    ledger = Ledger()
    ledger.add(window(jobs=["7"], setting=CAP), *CAPPED, terms(), 0)
    ledger.add(window(start_s=41, seconds=0, jobs=["7"], setting=CAP, gap=Gap(40, 2000)), *CAPPED, terms(), 0)
    ledger.add(
        window(start_s=50, jobs=["7"], setting=CAP), *CAPPED, terms(), 0
    )  # Nine seconds never arrived.
    totals = ledger.totals("GPU-0")
    assert (totals.gap_s, totals.seconds, totals.busy_s) == (49, 2, 2)
    assert (totals.energy_j, totals.saved_j) == (4000, 500)
    assert {entry.job and entry.job.id: entry.totals.energy_j for entry in ledger.drain()} == {
        "7": 2000,
        None: 2000,
    }


def test_entries_are_by_hour_and_are_handed_over_once():
    ledger = Ledger()
    for wall_s in (3598, 3599, 3600, 10):  # The last is a wall clock that stepped back.
        ledger.add(window(), *UNCAPPED, terms(), wall_s)
    assert [(entry.hour_wall_s, entry.totals.seconds) for entry in ledger.drain()] == [(0, 3), (3600, 1)]
    assert ledger.drain() == []


ANY = st.floats(-1e6, 1e6, allow_subnormal=False).map(lambda x: round(x, 6)) | st.sampled_from(
    [math.nan, math.inf, -math.inf]
)
STEPS = st.tuples(
    st.builds(
        window,
        seconds=st.floats(-1, 5),
        jobs=st.none() | st.lists(st.sampled_from("abc")),
        work_class=st.sampled_from(WorkClass),
        busy_share=st.none() | ANY,
        energy_j=st.none() | ANY,
    ),
    st.builds(Effect, ANY, ANY, overlap=ANY),
    st.none() | st.builds(Prediction, ANY, ANY, st.booleans()),
    st.sampled_from(SlowdownOf),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(STEPS, max_size=15))
def test_counters_never_fall_whatever_arrives(steps):
    ledger, before = Ledger(), Totals()
    for seen, effect, prediction, measure in steps:
        ledger.add(seen, Estimate(effect, prediction), CAPPED.in_force, terms(slowdown_of=measure), 0)
        after = ledger.totals("GPU-0")
        assert all(old <= new < math.inf for old, new in zip(astuple(before), astuple(after), strict=True))
        before = after
    assert sum(job.totals.energy_j for job in ledger.recent_jobs()) <= before.energy_j * (1 + 1e-12)
    assert sum(entry.totals.energy_j for entry in ledger.drain()) == pytest.approx(before.energy_j)


def test_a_requeued_job_starts_a_new_account_and_history_keeps_both_runs():
    ledger = Ledger()
    ledger.add(window(jobs=["7"], energy_j=100.0), *UNCAPPED, terms(), 0.0)
    ledger.forget_job("7")
    ledger.add(window(start_s=1.0, jobs=["7"], energy_j=30.0), *UNCAPPED, terms(), 1.0)
    assert ledger.job("7").totals.energy_j == 30
    assert sum(entry.totals.energy_j for entry in ledger.drain()) == ledger.totals("GPU-0").energy_j == 130


def test_run_time_counts_a_jobs_waits_but_no_gpu_that_it_never_uses_and_no_time_without_it():
    ledger = Ledger()
    work = capped_with(Effect(0.25, 0.8, overlap=0.5))
    script = [(UNCAPPED, 0.0, ["7"]), (work, 0.5, ["7"]), (HELD, 0.0, ["7"]), (UNCAPPED, 0.0, [])]
    for number, (booking, busy_share, jobs) in enumerate(script):
        used = window(0, 10 * number, 10, jobs, busy_share=busy_share, setting=booking.in_force.setting)
        ledger.add(used, *booking, terms(0, slowdown_of=SlowdownOf.RUN_TIME), 0)
        unused = window(1, 10 * number, 10, jobs, busy_share=0.0)
        ledger.add(unused, *UNCAPPED, terms(1, slowdown_of=SlowdownOf.RUN_TIME), 0)
    for totals in (ledger.job("7").totals, ledger.totals("GPU-0")):
        assert (totals.run_s, totals.tuned_run_s, totals.delay_s, totals.run_delay_s) == (30, 20, 1, 0.5)
        assert (totals.slowdown_of, totals.slowdown) == (SlowdownOf.RUN_TIME, 0.5 / 29.5)
        assert totals.slowdown_in(SlowdownOf.BUSY_TIME).ratio is None


@pytest.mark.parametrize(
    ("after", "windows", "run_s"), [(None, 1, 0), ([], 5, 0), (None, 5, 5)], ids=["tail", "no job", "hidden"]
)
def test_a_gpu_that_is_busy_after_its_job_has_run_time_only_if_a_hidden_job_goes_on(after, windows, run_s):
    ledger, on = Ledger(), terms(slowdown_of=SlowdownOf.RUN_TIME)
    for number, jobs in enumerate([["7"], *[after] * windows]):
        ledger.add(
            window(0, number, 1, jobs, setting=CAP), *capped_with(Effect(0.1, 0.8, overlap=0.3)), on, 0
        )
    (no_job,) = (entry.totals for entry in ledger.drain() if entry.job is None)
    assert no_job.run_s == run_s
    assert no_job.slowdown_in(SlowdownOf.BUSY_TIME).tuned_ratio is None
