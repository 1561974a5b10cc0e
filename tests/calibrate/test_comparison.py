import pytest
from msgspec.structs import replace

from dvfsd.calibrate.comparison import TOO_SHORT, WORK_CHANGED, Comparison, accuracy, compare_cap
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.simulated import simulated_rig
from dvfsd.gpu.records import Setting
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import H100
from testbed.scenarios.slowed import terms_for

CAP_MHZ = 1200


def watch(cap_mhz, *steps):
    rig = simulated_rig("h100")
    if cap_mhz:
        rig.driver.controls(0).lock_clocks(0, cap_mhz)
    meter, run = Meter(rig.driver.open(0), rig), rig.driver.start(list(steps), [0])
    while rig.driver.finish_s(run) is None:
        meter.poll(Setting(cap_mhz))
        rig.sleep(POLL_S)
    return meter.observations


def compared(uncapped, capped):
    return compare_cap(terms_for(H100), "job", CAP_MHZ, 0.0, uncapped, capped)


def test_the_estimate_does_not_depend_on_when_the_runs_were_made():
    step = Step(KERNELS["decode"], 8)
    uncapped, capped = watch(None, step), watch(CAP_MHZ, step)
    next_day = [replace(seen, start_s=seen.start_s + 86400, end_s=seen.end_s + 86400) for seen in uncapped]
    true = step.work.relative_time(CAP_MHZ / H100.boost_mhz) - 1
    estimate = compared(uncapped, capped).likeliest_ratio
    assert estimate == pytest.approx(true, abs=0.01)
    assert compared(next_day, capped).likeliest_ratio == pytest.approx(estimate)


@pytest.mark.parametrize(("uncapped_s", "capped_s"), [(1.5, 8), (8, 1.5)])
def test_either_run_can_be_too_short(uncapped_s, capped_s):
    work = KERNELS["decode"]
    found = compared(watch(None, Step(work, uncapped_s)), watch(CAP_MHZ, Step(work, capped_s)))
    assert (found.likeliest_ratio, found.upper_ratio, found.remark) == (None, None, TOO_SHORT)


def test_the_profiles_guess_is_not_shown_once_the_references_are_dropped():
    work = KERNELS["decode"]
    slower = replace(work, dram=0.7 * work.dram)
    found = compared(watch(None, Step(work, 20)), watch(CAP_MHZ, Step(work, 20), Step(slower, 20)))
    assert (found.likeliest_ratio, found.remark) == (None, WORK_CHANGED)


def test_the_score_counts_errors_of_both_signs_and_leaves_out_what_has_no_estimate():
    too_high, too_low = Comparison("a", 900, 0.10, 0.11, 0.12), Comparison("a", 800, 0.20, 0.17, 0.19)
    dash = Comparison("a", 700, 0.5, remark=TOO_SHORT)
    score = accuracy([too_high, too_low, dash])
    assert (score.compared, score.covered) == (2, 1)
    assert (score.mean_error_ratio, score.worst_error_ratio) == pytest.approx((0.02, 0.03))
    assert accuracy([dash]) is None
