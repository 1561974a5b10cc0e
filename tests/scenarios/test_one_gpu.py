"""The sampler, policy, actuator and ledger in a closed loop with one simulated GPU."""

import math
from random import Random
from statistics import fmean

import pytest
from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Mode, SlowdownOf, WorkClass
from dvfsd.sampler.records import UTILIZATION_PER_BANDWIDTH
from dvfsd.sampler.work import MIN_MEMORY_SHARE
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS, Kernel
from dvfsd.sim.specs import H100, V100
from testbed.cards import P100
from testbed.figures import POINT, misses
from testbed.harness import control, held, safe_mhz, tuned
from testbed.harness import steady as steady_job
from testbed.scenarios import dynamics, steady
from testbed.sweeps import with_gpm
from tests.support.policy import Work

BUDGET = 0.05
CARDS = pytest.mark.parametrize("spec", [H100, V100], ids=["with GPM", "without"])


def run(spec, kernel, **settings):
    config = control(**settings)
    outcome = tuned([spec], steady_job(KERNELS[kernel]), config, kernel)
    return steady.score(kernel, spec, KERNELS[kernel], outcome, config.slowdown_budget)


@CARDS
def test_steady_jobs_get_most_of_the_best_saving_within_budget_and_are_told_the_truth(spec):
    scores = [run(spec, kernel) for kernel in ("stream", "stencil", "decode", "training", "fp32")]
    assert misses([steady.summary(scores, BUDGET, targets_gpm=spec is H100)]) == []


@pytest.mark.parametrize("budget", [0.02, 0.1])
def test_other_budgets_are_used_and_kept(budget):
    assert budget / 2 < run(V100, "training", slowdown_budget=budget).slowdown < budget + 0.01


def test_application_clocks_serve_as_the_lever():
    result = run(P100, "decode")
    assert result.saving > result.best / 2
    assert result.slowdown < BUDGET + 0.01


@pytest.mark.parametrize("kernel", ["fp32", "stream"])
def test_with_no_budget_a_kernel_lands_at_its_least_energy_clock(kernel):
    assert misses([steady.unlimited_row(kernel, False, [run(V100, kernel, slowdown_budget=math.inf)])]) == []


def test_latency_sensitive_work_stays_at_the_safe_bound():
    caps = run(H100, "stream", latency_sensitive=True).outcome.cards[0].caps
    assert {cap_mhz for _, cap_mhz in caps} == {safe_mhz(H100, BUDGET), None}


@CARDS
def test_observe_writes_nothing_and_predicts_what_control_saves(spec):
    kernels = ("stream", "training", "fp32")
    observed = [run(spec, kernel, mode=Mode.OBSERVE) for kernel in kernels]
    assert [each.saving for each in observed] == pytest.approx([0] * 3, abs=1e-9)
    assert (
        misses([steady.prediction_row(spec is H100, observed, [run(spec, kernel) for kernel in kernels])])
        == []
    )


@CARDS
@pytest.mark.parametrize("phase_s", [0.4, 4.0, 15.0, 40.0])
def test_phases_stay_within_budget_and_long_ones_beat_the_safe_clock(spec, phase_s):
    assert misses([dynamics.phases_case("", spec, [KERNELS["stream"], KERNELS["fp32"]], phase_s, 0)]) == []


@CARDS
@pytest.mark.parametrize("latency_sensitive", [False, True])
def test_a_servers_busy_time_stays_within_budget(spec, latency_sensitive):
    assert misses([dynamics.serving_case(spec, 0.6, latency_sensitive, 0)]) == []


@pytest.mark.parametrize(
    "spec", [H100, V100, replace(V100, refresh_s=1.0)], ids=["GPM", "without", "slow refresh"]
)
def test_an_idle_context_is_capped_and_promptly_released(spec):
    assert misses([dynamics.idle_case(spec, 0)]) == []


@pytest.mark.parametrize("name", dynamics.THROTTLED)
def test_a_throttled_card_is_judged_against_the_clock_that_it_holds(name):
    assert misses([dynamics.throttled_case(name, 0)]) == []


@pytest.mark.parametrize("name", [name for name in dynamics.THROTTLED if "limit" in name])
@pytest.mark.parametrize("job_s", [10, 30])
def test_a_jobs_first_seconds_under_a_power_limit_are_reported_truly(name, job_s):
    spec, kernel = dynamics.THROTTLED[name]
    script = steady_job(KERNELS[kernel], job_s)
    uncapped = held([spec], script)
    for seed in range(3):
        run = tuned([spec], script, control(), str(seed))
        assert run.reported_saving == pytest.approx(run.saving(uncapped), abs=POINT)
        assert run.cards[0].reported.slowdown == pytest.approx(run.slowdown(uncapped), abs=POINT)


def test_the_energy_of_a_hot_cards_sprints_is_taken_off_its_saving():
    assert run(dynamics.THROTTLED["H100 with poor cooling, training"][0], "training").reporting_error < 0.01


def phased(spec, phase_s, seed):
    def script(_now):
        return [Step(KERNELS[kernel], phase_s) for kernel in ("stream", "fp32")] * round(150 / phase_s)

    return held([spec], script), tuned([spec], script, control(), str(seed))


@pytest.mark.parametrize("spec", [H100, V100], ids=["with GPM", "without"])
@pytest.mark.parametrize("phase_s", [2.0, 3.0, 5.0, 8.0])
def test_the_slowdown_and_the_saving_of_short_phases_are_reported_truly(spec, phase_s):
    uncapped, run = phased(spec, phase_s, 0)
    assert run.cards[0].reported.slowdown == pytest.approx(run.slowdown(uncapped), abs=0.01)
    assert run.reported_saving == pytest.approx(run.saving(uncapped), abs=0.015)


@pytest.mark.parametrize("spec", [H100, V100], ids=["with GPM", "without"])
def test_each_class_is_booked_with_its_own_slowdown(spec):
    kernels = {WorkClass.MEMORY: KERNELS["stream"], WorkClass.COMPUTE: KERNELS["fp32"]}
    phase_s, slowdowns = 8.0, {work_class: [] for work_class in kernels}

    def script(now):
        for work_class, kernel in [*kernels.items()] * 19:
            began_s = now()
            yield Step(kernel, phase_s)
            slowdowns[work_class].append((now() - began_s) / phase_s - 1)

    by_class = tuned([spec], script, control(), "0").cards[0].by_class
    for work_class, true in slowdowns.items():
        assert by_class[work_class].slowdown == pytest.approx(fmean(true), abs=1.5 * POINT)
    assert by_class[WorkClass.COMPUTE].slowdown > 2 * by_class[WorkClass.MEMORY].slowdown


class BelowItsClock(Struct, frozen=True):
    """Work that under any cap runs 9% below the clock which the card reports."""

    kernel: Kernel

    def at(self, spec, sm_mhz):
        return self.kernel.at(spec, sm_mhz if sm_mhz >= spec.boost_mhz else 0.91 * sm_mhz)


def test_a_clock_gap_that_uneven_bytes_cannot_rule_out_is_held_against_the_budget():
    def slowdown(seed):
        random, steps = Random(seed), []
        for _ in range(20):
            tensor = replace(KERNELS["tensor"], intensity=0.6, dram=random.uniform(0.05, 0.4))
            steps += [Step(work, random.uniform(1, 8)) for work in (BelowItsClock(tensor), KERNELS["stream"])]
        run = tuned([H100], lambda _now: steps, control(), str(seed))
        return run.slowdown(held([H100], lambda _now: steps))

    # The bytes' noise lasts for a whole phase, so now and then they rule the gap out by chance.
    slowdowns = list(map(slowdown, range(60)))
    assert fmean(each > BUDGET + POINT for each in slowdowns) <= 1 / 6
    assert max(slowdowns) <= BUDGET + 2 * POINT
    assert fmean(slowdowns) <= BUDGET + POINT / 2


@pytest.mark.parametrize("clock_bound", [0.5, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_work_that_utilization_barely_shows_is_not_probed_far_past_its_budget(clock_bound, seed):
    dram_pct = 1.01 * 100 * MIN_MEMORY_SHARE / UTILIZATION_PER_BANDWIDTH
    script = steady_job(Work(0.8, clock_bound, dram_pct=dram_pct, pipe_pct=40), 60)
    uncapped, run = held([V100], script), tuned([V100], script, control(), str(seed))
    lowest_mhz = min(cap_mhz for _, cap_mhz in run.cards[0].caps if cap_mhz)
    assert held([V100], script, [lowest_mhz]).slowdown(uncapped) <= 4 * BUDGET
    assert run.slowdown(uncapped) <= BUDGET + POINT


@pytest.mark.parametrize(("knee", "sharpness"), [(0.7, 6), (0.8, 6), (0.88, 8)])
def test_the_range_holds_the_slowdown_of_a_stream_with_a_soft_knee(knee, sharpness):
    kernel = replace(KERNELS["stream"], knee=knee, sharpness=sharpness)
    spec = with_gpm(H100, False)
    script = steady_job(replace(kernel, dram=0.92 * kernel.relative_time(math.inf)))
    run = tuned([spec], script, control(), "soft knee")
    shown = run.cards[0].reported.slowdown_in(SlowdownOf.BUSY_TIME).ranged()
    assert shown.low - POINT <= run.slowdown(held([spec], script)) <= shown.high + POINT / 2
