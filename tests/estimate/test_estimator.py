"""The estimator by itself, on windows whose true slowdown is known."""

from itertools import count
from random import Random

import pytest

from dvfsd.config.records import WorkClass
from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.rows import MAX_ROWS
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.sampler.records import Amounts, Observation, WorkDone
from dvfsd.sim.specs import H100
from testbed.scenarios.slowed import terms_for

TOP_MHZ, CAP_MHZ = 1980, 1800
STRETCH = TOP_MHZ / CAP_MHZ - 1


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
            end_s = float(next(self.seconds))
            seen = Observation("GPU", end_s - 1, end_s, FULL_SPEED, WorkClass.COMPUTE)
            self.estimator.add(seen, work, cap_mhz, job_busy_s=1.0, attributable=True)
        return self

    def impact(self, cap_mhz=CAP_MHZ):
        self.estimator.refit()
        return self.estimator.curve_for(Amounts(dram=0.6, tensor=0.45)).at(cap_mhz)


@pytest.mark.parametrize("gap", [0.0, 0.04, 0.09])
def test_bytes_correct_a_clock_that_is_reported_too_high(gap):
    impact = Job().run(10).run(20, CAP_MHZ, gap=gap).impact()
    assert impact.slowdown == pytest.approx(((1 + STRETCH) / (1 - gap) - 1) / 2, abs=0.007)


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


def test_a_long_job_keeps_its_references_in_bounded_memory():
    job = Job().run(6).run(600, CAP_MHZ)
    assert job.impact().slowdown == pytest.approx(STRETCH / 2, abs=0.005)
    assert job.estimator.model.has_reference
    assert len(job.estimator.model.rows) <= MAX_ROWS
