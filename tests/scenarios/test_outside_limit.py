"""A power limit that someone else sets or lifts in the middle of a job."""

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.records import Mode, PolicyName, WorkClass
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.world import World
from testbed.cards import RTX_2080_TI
from testbed.harness import control, shipped_profiles
from testbed.outsiders import limit_from_controller

WORK_S, CHANGE_S = 100.0, 35.0
SETTERS = {
    "controller": lambda node, limit_w: limit_from_controller(node, 0, limit_w),
    "administrator": lambda node, limit_w: node.controls(0).set_power_limit(limit_w),
}
WHO = pytest.mark.parametrize("setter", SETTERS)
CHANGES = pytest.mark.parametrize("limits_w", [(120, 250), (250, 120)], ids=["lifted", "imposed"])


def run(tmp_path, setter, limits_w, **settings):
    """The job's run time, and the slowdown that is reported for it."""
    now_s = 0.0
    node = World(lambda: now_s).add_node([RTX_2080_TI])
    stepper = Stepper(Engine(control(**settings), shipped_profiles()), node.identify)
    stepper.add(node.open(0), node.controls(0), Journal(tmp_path))
    SETTERS[setter](node, limits_w[0])
    node.world.after(CHANGE_S, lambda: SETTERS[setter](node, limits_w[1]))
    job = node.start([Step(KERNELS["fp32"], WORK_S)])
    while node.finish_s(job) is None:
        now_s += POLL_S
        stepper.step(Instant(now_s, 1.8e9 + now_s))
    stepper.close()
    return node.finish_s(job), stepper.engine.ledger.totals(node.uuid(0)).slowdown


def slowdowns(tmp_path, setter, limits_w, **settings):
    """The true one, against the same limits with no cap, and the reported one."""
    untuned_s, _ = run(tmp_path, setter, limits_w, mode=Mode.OBSERVE)
    tuned_s, reported = run(tmp_path, setter, limits_w, **settings)
    return tuned_s / untuned_s - 1, reported


@WHO
@CHANGES
def test_the_adaptive_policy_keeps_its_budget_and_tells_the_truth(tmp_path, setter, limits_w):
    true, reported = slowdowns(tmp_path, setter, limits_w, slowdown_budget=0.05)
    assert true < 0.06
    assert reported == pytest.approx(true, abs=0.02)


@WHO
@CHANGES
def test_a_fixed_clock_is_judged_against_what_the_card_would_hold_now(tmp_path, setter, limits_w):
    settings = {"policy": PolicyName.FIXED, "fixed_clocks_mhz": {WorkClass.COMPUTE: 1100}}
    true, reported = slowdowns(tmp_path, setter, limits_w, **settings)
    assert reported == pytest.approx(true, rel=0.3)
