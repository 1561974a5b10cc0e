"""The estimator by itself, on windows whose true slowdown is known."""

from itertools import count
from random import Random

import pytest
from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.estimate.clock_gap import SEEN_GAP
from dvfsd.estimate.estimator import PERSISTENT_WINDOWS, Estimator
from dvfsd.estimate.followed import WINDOWS
from dvfsd.estimate.rows import MAX_ROWS
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.sampler.records import Amounts, Observation, WorkDone
from dvfsd.sim.specs import H100
from testbed.scenarios.slowed import terms_for

TOP_MHZ, CAP_MHZ = 1980, 1800
STRETCH = TOP_MHZ / CAP_MHZ - 1
BUSY_W, IDLE_W = 500.0, 120.0


class Job:
    """Streaming, which a cap leaves alone, and Tensor Core work, which follows the clock that really runs."""

    def __init__(self, seed=0):
        self.estimator, self.random, self.seconds = Estimator(terms_for(H100)), Random(seed), count(1)

    def run(self, windows, cap_mhz=None, tensor_share=lambda: 0.5, gap=0.0, pace=1.0, from_gpm=True):
        mhz = cap_mhz or TOP_MHZ
        real_mhz = mhz * (1 - gap)
        for _ in range(windows):
            share = tensor_share()
            speed = self.random.gauss(pace, 0.003) / (1 - share + share * TOP_MHZ / real_mhz)
            dram = speed * ((1 - share) * 0.9 + share * 0.3)
            amounts = Amounts(dram=dram, tensor=speed * share * 0.9 * mhz / real_mhz)
            work = WorkDone(
                1.0,
                1.0,
                500.0 * mhz / TOP_MHZ,
                (mhz,),
                frozenset(),
                mhz / TOP_MHZ,
                amounts,
                Amounts(dram),
                from_gpm,
            )
            self.add(work, cap_mhz)
        return self

    def stream(self, dram, cap_mhz=None, busy_s=1.0, energy_j=BUSY_W):
        """One window of work that only moves bytes, at this share of the peak rate while it is busy."""
        mhz, moved = cap_mhz or TOP_MHZ, Amounts(dram * busy_s * self.random.gauss(1, 0.003))
        work = WorkDone(1.0, busy_s, energy_j, (mhz,), frozenset(), busy_s * mhz / TOP_MHZ, moved, moved)
        self.add(replace(work, from_gpm=True), cap_mhz)

    def utilize(self, rate):
        """One uncapped window on a card without GPM, whose utilization.memory is steady at this rate."""
        moved = Amounts(rate)
        work = WorkDone(1.0, 1.0, BUSY_W, (TOP_MHZ,), frozenset(), 1.0, moved, moved, steady_rate=rate)
        self.add(work, None)

    def add(self, work, cap_mhz):
        end_s = float(next(self.seconds))
        seen = Observation("GPU", end_s - 1, end_s, FULL_SPEED, WorkClass.COMPUTE)
        self.estimator.add(seen, work, cap_mhz, job_busy_s=work.busy_s, attributable=True)

    def impact(self, cap_mhz=CAP_MHZ):
        self.estimator.refit()
        return self.estimator.curve_for(Amounts(dram=0.6, tensor=0.45)).at(cap_mhz)


@pytest.mark.parametrize("gap", [0.0, 0.04, 0.09])
def test_bytes_correct_a_clock_that_is_reported_too_high(gap):
    impact = Job().run(10).run(20, CAP_MHZ, gap=gap).impact()
    assert impact.slowdown == pytest.approx(((1 + STRETCH) / (1 - gap) - 1) / 2, abs=0.007)


def test_a_pipe_whose_cycles_have_all_but_faded_from_the_rows_is_left_out():
    job = Job()
    for cap_mhz in (None, CAP_MHZ) * 20:
        amounts = Amounts(
            job.random.uniform(0.2, 0.8), tensor=1e-160, arithmetic=job.random.uniform(0.2, 0.8)
        )
        mhz = cap_mhz or TOP_MHZ
        job.add(
            WorkDone(1.0, 1.0, BUSY_W, (mhz,), frozenset(), 1.0, amounts, Amounts(amounts.dram), True),
            cap_mhz,
        )
    job.estimator.refit()
    assert 0 <= job.estimator.curve.upper(CAP_MHZ) < 2 * STRETCH


@pytest.mark.parametrize("seed", range(4))
def test_a_clock_gap_stays_in_the_margin_until_steady_bytes_rule_it_out(seed):
    job = Job(seed)
    for _ in range(2):
        for windows, cap_mhz in ((3, None), (5, CAP_MHZ)):
            job.run(windows, cap_mhz, lambda: job.random.uniform(0.2, 0.9))
    # Half of the time goes to Tensor Cores, so the largest gap would add half of itself to the slowdown.
    assert job.impact().margin > SEEN_GAP / 4
    assert Job(seed).run(10).run(40, CAP_MHZ).impact().margin < SEEN_GAP / 10


@pytest.mark.parametrize("seed", range(5))
def test_references_need_not_have_the_mix_of_the_capped_work(seed):
    job = Job(seed)
    for _ in range(5):
        job.run(4, None, lambda: job.random.uniform(0.0, 0.9)).run(
            20, CAP_MHZ, lambda: job.random.uniform(0.0, 0.9)
        )
    assert job.impact().slowdown == pytest.approx(STRETCH / 2, abs=0.01)
    assert job.estimator.changes == 0


def test_the_error_grows_beyond_the_caps_that_were_measured():
    job = Job().run(10).run(20, CAP_MHZ)
    errors = [job.impact(mhz).error for mhz in (CAP_MHZ, 1500, 1200)]
    assert errors == sorted(errors)
    assert errors[0] < 0.01 < errors[-1]


def test_work_that_has_changed_drops_the_old_rows_and_one_odd_window_does_not():
    job = Job().run(10).run(40, CAP_MHZ).run(1, CAP_MHZ, pace=0.7).run(20, CAP_MHZ)
    assert job.estimator.model.has_reference
    job.run(8, CAP_MHZ, pace=0.8)
    assert not job.estimator.model.has_reference
    assert job.estimator.missed_s > 0


def test_windows_without_gpm_are_skipped_unless_it_is_gone_for_good():
    job = Job().run(10).run(2, pace=0.7, from_gpm=False).run(10, CAP_MHZ)
    assert job.impact().slowdown == pytest.approx(STRETCH / 2, abs=0.005)
    assert job.run(5, CAP_MHZ, from_gpm=False).estimator.changes == 1


@pytest.mark.parametrize(
    ("throttles", "saturated", "has_gap"), [({"power"}, 0.0, True), ({"power"}, 1.0, False), ((), 0.0, False)]
)
def test_without_gpm_only_throttled_work_that_is_no_stream_may_pass_the_safe_bound(
    throttles, saturated, has_gap
):
    job, moved = Job(), Amounts(0.4)
    for cap_mhz in [None] * 10 + [CAP_MHZ] * 10:
        clocks_mhz = (cap_mhz or TOP_MHZ - 60,)
        work = WorkDone(1.0, 1.0, BUSY_W, clocks_mhz, frozenset(throttles), 1.0, moved, moved)
        job.add(replace(work, saturated_share=saturated), cap_mhz)
    curve = job.estimator.curve
    assert (curve.at(CAP_MHZ).worst > curve.safe_bound(CAP_MHZ) + 0.01) == has_gap


def test_a_long_job_keeps_its_references_in_bounded_memory():
    job = Job().run(6).run(600, CAP_MHZ)
    assert job.impact().slowdown == pytest.approx(STRETCH / 2, abs=0.005)
    assert job.estimator.model.has_reference
    assert len(job.estimator.model.rows) <= MAX_ROWS


def test_windows_in_which_work_starts_or_stops_do_not_spoil_the_baseline_power():
    job, rise_w = Job(), BUSY_W - IDLE_W
    for _ in range(4):
        # Power lags the counters, so a burst's first window shows too little and its last too much.
        job.stream(0.6, busy_s=0.6, energy_j=IDLE_W + 0.2 * rise_w)
        for _ in range(3):
            job.stream(0.6)
        job.stream(0.6, busy_s=0.4, energy_j=IDLE_W + 0.5 * rise_w)
        for _ in range(2):
            job.stream(0.0, busy_s=0.0, energy_j=IDLE_W)
    job.estimator.refit()
    assert job.estimator.curve.watts(None) == pytest.approx((BUSY_W, IDLE_W), rel=0.015)


@pytest.mark.parametrize("seed", range(3))
def test_windows_that_mix_two_kinds_of_work_are_no_slowdown(seed):
    job, heavy, light = Job(seed), 0.6, 0.1
    for dram in ([heavy] * 4 + [light] * 2) * 3:
        job.stream(dram)
    # The cap slows neither kind, but now the phases end within windows.
    for _ in range(10):
        for dram in (*[heavy] * 3, job.random.uniform(0.3, 0.45), light, job.random.uniform(0.3, 0.45)):
            job.stream(dram, CAP_MHZ)
    job.estimator.refit()
    assert job.estimator.curve_for(Amounts(dram=heavy)).upper(CAP_MHZ) < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_a_heavier_opening_does_not_make_the_later_work_of_a_job_with_phases_opaque(seed):
    job = Job(seed)
    for dram in [0.9] * 4 + ([0.55] * 8 + [0.1] * 3) * 6 + [0.55] * 8:
        job.stream(dram)
    # Only the light phases are opaque, and they have 3 windows in 11.
    assert job.estimator.curve.shares.opaque < 1 / 3


def started_without_gpm(rate):
    job = Job()
    for _ in range(PERSISTENT_WINDOWS):
        job.utilize(rate)
    return job


def test_a_slow_first_window_does_not_make_the_usual_work_another_kind():
    job = started_without_gpm(0.62)
    changes = job.estimator.changes
    for rate in (0.68, 0.69, 0.74, 0.70, 0.75, 0.74):
        job.utilize(rate)
        assert job.estimator.latest == Amounts(rate)
    assert job.estimator.changes == changes


def test_a_far_heavier_kind_of_work_is_followed_once_it_is_common():
    job = started_without_gpm(0.3)
    changes = job.estimator.changes
    for _ in range(2):
        job.utilize(0.7)
    assert (job.estimator.latest, job.estimator.changes) == (Amounts(0.7), changes + 1)


def test_a_well_known_kind_of_work_does_not_turn_into_another_by_small_steps():
    job = started_without_gpm(0.5)
    for _ in range(WINDOWS):
        job.utilize(0.5)
    changes = job.estimator.changes
    for rate in (0.55, *[0.61] * 4):
        job.utilize(rate)
    assert job.estimator.changes == changes + 1


def test_the_curve_soon_follows_the_usual_work_after_a_phase_that_began_with_one_odd_window():
    job = Job().run(70, tensor_share=lambda: 0.1).run(1, tensor_share=lambda: 1.0)
    job.estimator.refit()
    job.estimator.begin_phase()
    odd = job.estimator.curve.at(CAP_MHZ).slowdown
    model = job.estimator.model
    job.run(5, tensor_share=lambda: 0.1)
    assert job.estimator.model is model  # No fit was due.
    assert job.estimator.curve.at(CAP_MHZ).slowdown < 0.7 * odd


def test_one_brief_burst_with_a_false_reading_does_not_rule_its_cap_out():
    job = Job()
    for _ in range(20):
        job.stream(0.6)
    # The cap costs nothing, but the counters miss a tenth of the burst's traffic.
    job.stream(0.54, CAP_MHZ, busy_s=0.06)
    job.estimator.refit()
    impact = job.estimator.curve.at(CAP_MHZ)
    assert impact.slowdown - impact.margin < 0.02
