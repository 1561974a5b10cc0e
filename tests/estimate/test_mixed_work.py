"""Jobs whose kinds of kernel come in changing shares: their estimate, and the margin that it leaves."""

from itertools import count
from random import Random
from typing import NamedTuple

import pytest

from dvfsd.config.records import WorkClass
from dvfsd.estimate.estimator import Estimator
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.policy.adaptive.teams.nodes import following
from dvfsd.policy.choose import likely_slowdown, upper_slowdown
from dvfsd.sampler.records import Amounts, Observation, WorkDone
from dvfsd.sim.specs import H100
from testbed.scenarios.slowed import terms_for

TOP_MHZ, CAP_MHZ = 1980, 1860
SEEDS = pytest.mark.parametrize("seed", range(4))


class Kind(NamedTuple):
    """A kind of kernel, by its counters in a second with no cap."""

    dram: float
    tensor: float
    arithmetic: float
    clock_bound: float  # The share of its time that follows the clock.
    uncapped_mhz: int = TOP_MHZ

    def slowdown(self, cap_mhz, gap):
        return self.clock_bound * (self.uncapped_mhz / self.real_mhz(cap_mhz, gap) - 1)

    def real_mhz(self, cap_mhz, gap):
        """The gap opens only under Tensor Core work."""
        return min(cap_mhz or TOP_MHZ, self.uncapped_mhz) * (1 - gap * bool(cap_mhz and self.tensor))


DECODE, UPDATE = Kind(0.67, 0.25, 0.09, 0.4), Kind(0.47, 0.42, 0.2, 0.7)
STREAM, PRODUCTS = Kind(0.85, 0.0, 0.2, 0.0), Kind(0.08, 0.9, 0.03, 1.0)


class Job:
    def __init__(self, kinds, seed, gap=0.0):
        self.kinds, self.gap, self.random = kinds, gap, Random(seed)
        self.estimator, self.seconds = Estimator(terms_for(H100)), count(1)

    def window(self, share, cap_mhz=None, pace_mhz=None):
        """A second with this share of the second kind. With `pace_mhz`, another node has that cap."""
        parts = list(zip(self.kinds, (1 - share, share), strict=True))
        speed = self.random.gauss(1, 0.002) / (1 + self.slowdown(share, pace_mhz or cap_mhz))
        shown = [min(cap_mhz or TOP_MHZ, kind.uncapped_mhz) for kind in self.kinds]
        dram = tensor = arithmetic = 0.0
        for (kind, part), mhz in zip(parts, shown, strict=True):
            overcount = mhz / kind.real_mhz(cap_mhz, self.gap)
            dram += speed * part * kind.dram
            tensor += speed * part * kind.tensor * overcount
            arithmetic += speed * part * kind.arithmetic * overcount
        amounts = Amounts(dram * self.random.gauss(1, 0.002), 0.0, tensor, arithmetic)
        mhz, end_s = shown[round(share)], float(next(self.seconds))
        work = WorkDone(1.0, 1.0, 600.0, (mhz,), frozenset(), 1.0, amounts, Amounts(amounts.dram), True)
        seen = Observation("GPU", end_s - 1, end_s, FULL_SPEED, WorkClass.COMPUTE)
        self.estimator.add(seen, work, cap_mhz, job_busy_s=1.0, attributable=not pace_mhz)

    def rounds(self, shares, rounds=10):
        """Each round has a reference and twenty seconds under the cap. A share lasts for two seconds."""
        for cap_mhz in (None, *[CAP_MHZ] * 10) * rounds:
            share = shares(self.random)
            self.window(share, cap_mhz)
            self.window(share, cap_mhz)
        self.estimator.refit()
        return self

    def slowdown(self, share, cap_mhz=CAP_MHZ):
        first, second = (kind.slowdown(cap_mhz, self.gap) for kind in self.kinds)
        return (1 - share) * first + share * second

    def curve(self, share):
        first, second = self.kinds
        dram, tensor, arithmetic = ((1 - share) * first[i] + share * second[i] for i in range(3))
        return self.estimator.curve_for(Amounts(dram, 0.0, tensor, arithmetic))


def any_share(random):
    return random.random()


def phases(random):
    return float(random.random() < 0.5)


@SEEDS
@pytest.mark.parametrize("gap", [0.0, 0.06])
def test_the_pipes_show_the_clock_gap_where_the_totals_are_too_uneven(gap, seed):
    job = Job((DECODE, UPDATE), seed, gap).rounds(any_share)
    impact = job.curve(0.5).at(CAP_MHZ)
    assert impact.slowdown == pytest.approx(job.slowdown(0.5), abs=0.01)
    assert impact.margin < 0.015


@SEEDS
def test_the_pipes_rule_out_no_gap_under_matrix_products_that_move_few_bytes(seed):
    job = Job((STREAM, PRODUCTS), seed, gap=0.09).rounds(lambda random: random.uniform(0.25, 0.75))
    impact = job.curve(0.5).at(CAP_MHZ)
    assert impact.slowdown + impact.margin > job.slowdown(0.5) - 0.015


@SEEDS
def test_a_phase_that_its_power_limit_holds_below_the_cap_is_not_charged_for_the_other(seed):
    light, heavy = DECODE._replace(clock_bound=1.0), UPDATE._replace(uncapped_mhz=1800)
    job = Job((light, heavy), seed).rounds(phases, rounds=16)
    assert job.curve(0.0).at(CAP_MHZ).slowdown == pytest.approx(job.slowdown(0.0), abs=0.01)
    assert job.curve(1.0).at(CAP_MHZ).slowdown < 0.01


def follower(paces_mhz):
    """A node whose margin keeps it at a high cap, while other nodes have set these paces."""
    job = Job((STREAM, PRODUCTS), 0).rounds(lambda random: random.uniform(0.25, 0.75))
    for pace_mhz in paces_mhz:
        job.window(0.5, 1920, pace_mhz)
    job.estimator.refit()
    return job.curve(0.5)


def test_a_node_needs_no_margin_for_a_cap_that_is_clearly_faster_than_its_job():
    curve = follower([1800] * 20)
    assert likely_slowdown(curve, CAP_MHZ) < 0.04 < upper_slowdown(curve, CAP_MHZ)
    assert upper_slowdown(curve, CAP_MHZ) <= following(curve, CAP_MHZ, 0.04)


def test_a_node_follows_neither_itself_nor_a_brief_probe_of_another():
    curve = follower([1920] * 16 + [1500] * 4)
    assert following(curve, 1920, 0.04) < upper_slowdown(curve, 1905)
