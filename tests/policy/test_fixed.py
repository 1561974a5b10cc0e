"""Policy `fixed`: a clock for each class, by either kind of lever."""

import pytest
from msgspec.structs import replace

from dvfsd.config.records import PolicyName, WorkClass
from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import FULL_SPEED, Lever
from tests.support.policy import COARSE, COMPUTE, FINE, MEMORY, safe_mhz, started

CLOCKS_MHZ = {WorkClass.MEMORY: 1005, WorkClass.COMPUTE: 1395}
LIMIT_ONLY = replace(COARSE, levers=(Lever.POWER_LIMIT,))
LOW_CLOCKS = dict.fromkeys((WorkClass.COMPUTE, WorkClass.UNKNOWN), 1005)


def fixed(work, **settings):
    return started(work, **{"policy": PolicyName.FIXED, "fixed_clocks_mhz": CLOCKS_MHZ, **settings})


@pytest.mark.parametrize("card", [FINE, COARSE], ids=["with GPM", "without"])
def test_each_class_gets_its_clock_and_keeps_it_whatever_the_budget(card):
    node = fixed(MEMORY, card=card, slowdown_budget=0.0)
    for work, work_class in ((MEMORY, WorkClass.MEMORY), (COMPUTE, WorkClass.COMPUTE)):
        node.gpu.start(work)
        node.run(8).gpu.forget()
        assert set(node.run(30).gpu.caps) == {CLOCKS_MHZ[work_class]}
        assert work_class.value in node.gpu.decision.reason


def test_a_clock_that_the_card_lacks_is_rounded_up():
    assert fixed(MEMORY, fixed_clocks_mhz={WorkClass.MEMORY: 991}).run(8).gpu.setting.cap_mhz == 1005


def test_a_class_whose_clock_is_the_top_one_is_not_locked():
    assert set(fixed(MEMORY, fixed_clocks_mhz={WorkClass.MEMORY: 2000}).run(8).gpu.caps) == {None}


def test_a_blip_of_other_work_does_not_move_the_clock():
    node = fixed(MEMORY).run(8)
    node.gpu.forget()
    for _ in range(5):
        node.gpu.start(COMPUTE)
        node.run(0.4).gpu.start(MEMORY)
        node.run(4)
    assert set(node.gpu.caps) == {1005}


@pytest.mark.parametrize("phase_s", [0.4, 1.0, 1.6])
def test_work_that_flickers_between_classes_does_not_flap_the_clock(phase_s):
    node = fixed(MEMORY)
    while node.now_s < 60:
        for work in (MEMORY, COMPUTE):
            node.gpu.start(work)
            node.run(phase_s)
    assert node.gpu.changes <= 6


def test_a_cap_that_hides_the_evidence_for_its_own_class_stays():
    """At 1005 MHz this work moves too little data to look memory-bound."""
    node = fixed(replace(MEMORY, dram_pct=55, knee_share=1.0)).run(60)
    assert (node.gpu.changes, node.gpu.setting.cap_mhz) == (1, 1005)


@pytest.mark.parametrize("power_budget_w", [None, 280], ids=["alone", "under a power budget"])
def test_latency_sensitive_work_goes_no_lower_than_the_safe_bound(power_budget_w):
    node = fixed(MEMORY, latency_sensitive=True, gpu_power_budget_watts=power_budget_w).run(15)
    assert safe_mhz(COARSE) <= node.gpu.setting.cap_mhz < COARSE.max_sm_mhz


def test_the_saving_comes_from_the_profile_until_the_cap_has_been_measured():
    node = fixed(MEMORY).run_until_capped(COARSE.max_sm_mhz).run(0.4)
    assert node.estimate.effect.source is BaselineSource.PROFILE
    assert node.run(120).estimate.effect.source is BaselineSource.REFERENCE
    assert node.totals.saved_j / node.totals.baseline_j == pytest.approx(node.gpu.saving, abs=0.02)


def test_latency_sensitive_work_whose_first_seconds_were_light_keeps_the_safe_bound():
    node = fixed(replace(COMPUTE, power_share=0.25), latency_sensitive=True, fixed_clocks_mhz=LOW_CLOCKS)
    node.gpu.distort = lambda sample: replace(sample, sm_mhz=min(sample.sm_mhz, 1200))
    node.run(8)
    node.gpu.distort = lambda sample: sample
    node.gpu.start(COMPUTE)
    node.gpu.forget()
    assert 0 < node.run(60).gpu.slowdown <= 0.05


@pytest.mark.parametrize("card", [COARSE, LIMIT_ONLY], ids=["clock", "power limit"])
@pytest.mark.parametrize("fault", ["accepts", "obeys"], ids=["the write fails", "the card ignores it"])
def test_a_setting_that_never_takes_effect_claims_no_saving(card, fault):
    node = fixed(MEMORY, card=card)
    setattr(node.gpu, fault, False)
    assert any(decision.setting != FULL_SPEED for decision in node.run(15).gpu.decisions)
    assert node.totals.saved_j == pytest.approx(0, abs=1e-6)


def test_a_power_limit_brings_the_card_near_the_clock_and_does_not_creep():
    node = fixed(MEMORY, card=LIMIT_ONLY).run(60)
    assert (set(node.gpu.caps), node.gpu.changes) == ({None}, 1)
    assert node.engine.snapshot().gpus[0].observation.sm_mhz == pytest.approx(1005, rel=0.2)
    assert f"{node.gpu.setting.power_limit_w:.0f} W" in node.gpu.decision.reason


def test_a_power_limit_is_never_below_the_cards_lowest():
    card = replace(LIMIT_ONLY, min_power_limit_w=180)
    assert fixed(MEMORY, card=card).run(10).gpu.setting.power_limit_w == 180


def test_a_power_limit_follows_the_class_and_goes_with_the_job():
    node = fixed(MEMORY, card=LIMIT_ONLY).run(10)
    memory_w = node.gpu.setting.power_limit_w
    node.gpu.start(COMPUTE)
    assert node.run(10).gpu.setting.power_limit_w > memory_w
    node.gpu.vacate()
    assert node.run(1.2).gpu.setting == FULL_SPEED


def test_a_new_job_of_the_same_class_gets_a_power_limit_of_its_own():
    node = fixed(replace(MEMORY, power_share=0.55), card=LIMIT_ONLY).run(10)
    node.gpu.start(replace(MEMORY, power_share=0.95), pid=2)
    fresh = fixed(node.gpu.work, card=LIMIT_ONLY).run(10)
    assert node.run(10).gpu.setting == fresh.gpu.setting


def test_the_adaptive_policy_does_not_use_a_power_limit():
    gpu = started(MEMORY, card=LIMIT_ONLY).run(10).gpu
    assert {decision.setting for decision in gpu.decisions} == {FULL_SPEED}
    assert "power limit" in gpu.decision.reason
