"""The adaptive policy against the true speed of toy GPUs."""

import math
from itertools import groupby, takewhile
from statistics import median

import pytest
from msgspec.structs import replace

from dvfsd.config.records import PolicyName, SlowdownOf, WorkClass
from dvfsd.engine.holds import Hold
from dvfsd.estimate.estimator import Estimator
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.policy.adaptive.account import MAX_ALLOWANCE
from dvfsd.policy.adaptive.slots import STEP_S, slot_at
from dvfsd.policy.adaptive.teams import nodes
from tests.support.policy import (
    BUDGET,
    COARSE,
    COMPUTE,
    FINE,
    IDLE,
    MEMORY,
    MIXED,
    POINT,
    SIGNAL_FREE,
    WALL_S,
    Node,
    Work,
    polls,
    safe_mhz,
    started,
)

CARDS = pytest.mark.parametrize("card", [FINE, COARSE], ids=["with GPM", "without"])


def lowest_mhz(gpu):
    return min(filter(None, gpu.caps), default=gpu.card.max_sm_mhz)


@CARDS
def test_memory_bound_work_is_capped_deeply_and_its_saving_is_reported_truly(card):
    node = started(MEMORY, card=card).run(120)
    assert node.gpu.usual_mhz < 0.8 * card.max_sm_mhz
    assert node.gpu.slowdown <= BUDGET
    assert node.totals.saved_j / node.totals.baseline_j == pytest.approx(node.gpu.saving, abs=0.025)
    assert f"{node.run_until_capped(safe_mhz(card)).gpu.setting.cap_mhz} MHz" in node.gpu.decision.reason


def test_a_configured_floor_holds_for_probes_too_and_a_raised_one_applies_at_once():
    node = started(MEMORY, min_clocks_mhz={WorkClass.MEMORY: 1200}).run(60).run_until_capped(1215)
    assert lowest_mhz(node.gpu) == 1200
    node.configure(min_clocks_mhz={WorkClass.MEMORY: 1350})
    node.gpu.forget()
    assert lowest_mhz(node.run(30).gpu) == 1350


def test_host_power_makes_the_cap_shallower():
    alone, hosted = (
        started(MIXED, slowdown_budget=0.25, host_watts_per_gpu=watts).run(90).gpu.usual_mhz
        for watts in (0, 600)
    )
    assert hosted > 1.1 * alone


def test_host_power_that_outweighs_any_saving_leaves_the_card_at_full_speed():
    gpu = started(COMPUTE, host_watts_per_gpu=2000).run(60).gpu
    assert gpu.usual_mhz == COARSE.max_sm_mhz


def test_the_safe_bound_is_weighed_against_the_host_by_what_the_card_really_draws():
    light = replace(COMPUTE, power_share=0.25)
    gpu = started(light, latency_sensitive=True, host_watts_per_gpu=200).run(30).gpu
    host_j = 200 * (gpu.busy_s - gpu.work_s)
    assert gpu.baseline_j - gpu.energy_j - host_j >= -1e-6


@pytest.mark.parametrize(
    ("card", "side_dram_pct"), [(FINE, 1.5), (COARSE, 1.5), (COARSE, 8)], ids=["GPM", "faint", "weak"]
)
def test_a_polling_kernels_traffic_is_not_taken_for_progress(card, side_dram_pct):
    polling = Work(0.4, clock_bound=1.0, side_dram_pct=side_dram_pct, sm_pct=18)
    assert lowest_mhz(started(polling, card=card).run(90).gpu) >= safe_mhz(card)


def test_faint_traffic_vouches_for_only_a_part_of_the_time():
    polling = Work(0.8, clock_bound=1.0, side_dram_pct=6)
    assert started(polling, card=FINE).run(120).gpu.slowdown <= 1.5 * BUDGET


@pytest.mark.parametrize("budget", [0.02, 0.03])
def test_a_slowdown_cannot_hide_in_the_rounding_of_a_low_memory_counter(budget):
    """It reads 21 with no cap, and goes on doing so until the work is 5% slower."""
    gpu = started(replace(COMPUTE, dram_pct=21.49 / 1.28), slowdown_budget=budget).run(150).gpu
    assert gpu.slowdown <= budget + POINT


def test_a_deep_cap_is_raised_at_the_first_second_of_work_that_no_counter_follows():
    node = started(MEMORY).run(70).run_until_capped(safe_mhz(COARSE, 0.4))
    node.gpu.start(SIGNAL_FREE)
    assert (node.run(2.2).gpu.setting.cap_mhz or COARSE.max_sm_mhz) >= safe_mhz(COARSE)


def test_steady_traffic_does_not_vouch_for_the_arithmetic_beside_it():
    gpu = started(replace(COMPUTE, dram_pct=0, side_dram_pct=40), card=FINE).run(120).gpu
    assert gpu.slowdown <= BUDGET + POINT


@CARDS
@pytest.mark.parametrize(
    "transfer",
    [
        {"side_pcie_share": 0.8, "side_dram_pct": 1.5},
        # 135 GB/s over a V100's NVLinks is 15% of its memory bandwidth, and both directions make it 30%.
        {"side_nvlink_share": 0.9, "side_dram_pct": 30},
    ],
    ids=["PCIe", "NVLink"],
)
def test_a_transfer_does_not_vouch_for_the_compute_that_it_overlaps(card, transfer):
    gpu = started(replace(COMPUTE, dram_pct=0, **transfer), card=card).run(120).gpu
    assert gpu.slowdown <= BUDGET + POINT


@pytest.mark.parametrize("knee_share", [0.75, 0.85])
def test_a_memory_counter_stuck_at_100_is_not_taken_for_full_speed(knee_share):
    gpu = started(Work(0.7, knee_share=knee_share, dram_pct=92)).run(180).gpu
    assert gpu.slowdown <= BUDGET + POINT
    assert gpu.usual_mhz < safe_mhz(COARSE)


def test_a_budget_of_zero_slows_nothing():
    for work in (MEMORY, COMPUTE, SIGNAL_FREE):
        assert set(started(work, slowdown_budget=0.0).run(70).gpu.caps) == {None}


@pytest.mark.parametrize("budget", [0.0, 0.02])
def test_a_budget_lowered_in_the_middle_of_a_job_applies_at_once(budget):
    node = started(MIXED, slowdown_budget=0.2).run(60).run_until_capped(safe_mhz(COARSE, 0.3))
    node.configure(slowdown_budget=budget)
    node.gpu.forget()
    assert node.run(5).gpu.slowdown <= budget + 2 * POINT
    assert node.run(85).gpu.slowdown <= budget + POINT


def test_a_budget_raised_in_the_middle_of_a_job_is_used():
    node = started(MIXED, slowdown_budget=0.02).run(40)
    node.configure(slowdown_budget=0.1)
    node.run(90).gpu.forget()
    assert 0.05 < node.run(30).gpu.slowdown < 0.15


def test_a_new_job_inherits_nothing():
    """The second job looks just like the first at full speed, but is bound by the clock."""
    node = started(MEMORY).run(60).run_until_capped(safe_mhz(COARSE, 0.3))
    node.gpu.start(replace(MEMORY, clock_bound=1.0), pid=2)
    node.run(1.2).gpu.forget()
    assert set(node.run(1).gpu.caps) == {None}
    assert node.run(90).gpu.slowdown <= BUDGET + POINT
    assert lowest_mhz(node.gpu) > safe_mhz(COARSE, 0.3)


def test_a_cap_is_given_up_when_work_that_looks_the_same_cannot_bear_it():
    node = started(MEMORY).run(40)
    node.gpu.start(replace(MEMORY, clock_bound=1.0))
    node.gpu.forget()
    assert node.run(200).gpu.slowdown <= BUDGET + POINT


def test_short_jobs_are_not_slowed_past_a_small_budget_by_their_probes():
    node = started(COMPUTE, slowdown_budget=0.01)
    for pid in range(1, 9):
        node.gpu.start(COMPUTE, pid)
        node.run(8)
    assert node.gpu.slowdown <= 0.01 + POINT


@CARDS
def test_the_cap_is_raised_within_seconds_when_the_work_changes_and_the_delay_is_paid_back(card):
    node = started(MEMORY, card=card).run(70).run_until_capped(safe_mhz(card, 0.25))
    node.gpu.start(COMPUTE)
    node.gpu.forget()
    assert (node.run(5).gpu.setting.cap_mhz or card.max_sm_mhz) > safe_mhz(card, 0.1)
    assert node.run(120).gpu.slowdown <= BUDGET + 3 * POINT  # It may spend what the first work left unspent.


def test_a_job_that_was_already_running_starts_at_the_safe_bound_and_is_tuned_later():
    just_after_its_slot_s = next(WALL_S + s for s in range(120) if 3 <= slot_at("1", WALL_S + s)[1] < 4)
    node = Node(wall_s=just_after_its_slot_s)
    node.gpu.start(MEMORY, pid=1)
    caps = node.run(60).gpu.caps
    first_joint_reference = next(
        poll for poll in range(polls(3), polls(60)) if caps[poll - 1] and not caps[poll]
    )
    assert min(filter(None, caps[:first_joint_reference])) >= safe_mhz(COARSE)
    node.run_until_capped(safe_mhz(COARSE, 0.3))


@pytest.mark.parametrize("fault", ["accepts", "obeys"], ids=["the write fails", "the card ignores it"])
@pytest.mark.parametrize("work", [MEMORY, SIGNAL_FREE], ids=["with a signal", "without"])
def test_a_cap_that_never_takes_effect_claims_no_saving(fault, work):
    node = started(work)
    setattr(node.gpu, fault, False)
    node.run(60)
    assert any(node.gpu.caps)
    assert node.totals.saved_j / node.totals.baseline_j == pytest.approx(0, abs=0.005)


def test_a_hold_releases_the_cap_at_once_and_tuning_resumes_after_it():
    node = started(MEMORY).run_until_capped(safe_mhz(COARSE))
    node.engine.set_holds([Hold("GPU-0", reason="a profiler")])
    node.gpu.forget()
    assert set(node.run(5).gpu.caps) == {None}
    assert "a profiler" in node.gpu.decision.reason
    node.engine.set_holds([])
    node.run_until_capped(safe_mhz(COARSE))


@pytest.mark.parametrize("reading", [None, 255], ids=["missing", "impossible"])
def test_a_bad_reading_now_and_then_does_not_wipe_the_jobs_account(reading):
    node = started(COMPUTE, slowdown_budget=0.02)
    for _ in range(20):
        node.run(7)
        node.gpu.distort = lambda sample: replace(sample, util_gpu_pct=reading)
        node.step()
        node.gpu.distort = lambda sample: sample
    assert node.gpu.slowdown <= 0.02 + POINT


@CARDS
def test_a_missing_reading_every_half_minute_costs_nothing_that_was_learned(card):
    clean, faulty = started(MEMORY, card=card).run(150), started(MEMORY, card=card)
    for _ in range(5):
        faulty.run(29.8)
        faulty.gpu.distort = lambda sample: replace(sample, util_gpu_pct=None, util_mem_pct=None)
        faulty.step()
        faulty.gpu.distort = lambda sample: sample
    assert faulty.gpu.saving > 0.95 * clean.gpu.saving > 0.1


def test_latency_sensitive_work_that_starts_lightly_at_a_low_clock_is_not_held_near_that_clock():
    """The toy's driver gives no default clock."""
    node = started(replace(COMPUTE, power_share=0.25, busy_pct=20, dram_pct=5), latency_sensitive=True)
    node.gpu.distort = lambda sample: replace(sample, sm_mhz=min(sample.sm_mhz, 1200))
    node.run(8)
    node.gpu.distort = lambda sample: sample
    node.gpu.start(
        replace(COMPUTE, dram_pct=50)
    )  # Enough for a counter in whole percents to resolve a point.
    node.gpu.forget()
    node.run(20)
    assert lowest_mhz(node.gpu) >= safe_mhz(COARSE)
    assert node.run(70).totals.slowdown == pytest.approx(node.gpu.slowdown, abs=POINT)


def test_a_lost_reading_of_the_power_limit_costs_a_throttled_card_nothing():
    def saving(lost):
        node = started(MEMORY, card=FINE)
        node.gpu.distort = lambda sample: replace(
            sample, event_reasons=0x4, power_limit_w=None if lost and node.now_s % 30 > 26 else 700
        )
        return node.run(120).gpu.saving

    assert saving(lost=True) > 0.95 * saving(lost=False) > 0.1


def test_traffic_that_falls_only_between_the_busy_polls_is_no_signal():
    node = started(Work(0.4, busy_pct=30))
    node.gpu.distort = lambda sample: (
        replace(sample, util_gpu_pct=0, util_mem_pct=30) if polls(node.now_s) % 5 == 0 else sample
    )
    assert lowest_mhz(node.run(20).gpu) >= safe_mhz(COARSE)


def test_a_probe_that_was_over_budget_long_ago_does_not_keep_the_job_at_full_speed():
    node = started(COMPUTE, card=FINE, slowdown_budget=0.005).run(30)
    node.gpu.start(MEMORY)
    assert node.run(600).gpu.usual_mhz < safe_mhz(FINE)


def test_probes_are_recorded_under_their_own_cause():
    node = started(MIXED).run(90)
    entries = node.engine.ledger.drain()
    assert {each.cause for each in entries if each.setting.cap_mhz == lowest_mhz(node.gpu)} == {"probe"}
    kept = [each for each in entries if each.setting.cap_mhz == node.gpu.usual_mhz]
    assert {each.cause for each in kept} - {"probe"} == {"measured"}
    assert sum(each.totals.seconds for each in kept if each.cause == "probe") < 3  # It was passed once.


def test_a_tiny_budget_still_finds_the_caps_that_cost_nothing():
    gpu = started(replace(MEMORY, clock_bound=0.0), card=FINE, slowdown_budget=0.005).run(240).gpu
    assert "probe" in {decision.cause for decision in gpu.decisions}
    assert gpu.usual_mhz < 0.9 * FINE.max_sm_mhz


@pytest.mark.parametrize(
    "works",
    [
        (SIGNAL_FREE, MEMORY, MEMORY),
        (MEMORY, MEMORY, SIGNAL_FREE),
        (replace(MEMORY, clock_bound=1.0), MEMORY, MEMORY),
        (MEMORY, replace(MIXED, clock_bound=1.0, dram_pct=30)),
    ],
    ids=["no signal, first", "no signal, last", "alike at full speed", "fewer bytes, but no slack"],
)
def test_a_clock_bound_gpu_is_not_outvoted_by_its_peers(works):
    node = started(*works).run(150)
    assert max(gpu.slowdown for gpu in node.gpus) <= BUDGET + POINT


def test_gpus_with_smaller_shares_of_the_work_are_probed_at_once_and_the_busiest_is_not():
    shares = (0.6, 0.8, 1.0)
    node = started(*(replace(MEMORY, dram_pct=60 * share) for share in shares))
    node.run_until_capped(COARSE.max_sm_mhz)
    assert [bool(gpu.setting.cap_mhz) for gpu in node.gpus] == [True, True, False]


def test_light_work_after_throttled_work_is_not_held_below_the_throttled_clock():
    node = started(SIGNAL_FREE)
    node.gpu.distort = lambda sample: replace(sample, event_reasons=0x4, sm_mhz=min(sample.sm_mhz, 1200))
    node.run(30)  # Well before the next reference.
    assert node.gpu.setting.cap_mhz < 1200
    node.gpu.distort = lambda sample: sample
    node.gpu.start(replace(SIGNAL_FREE, power_share=0.4))
    assert (node.run(5).gpu.setting.cap_mhz or COARSE.max_sm_mhz) >= safe_mhz(COARSE)


def test_gpus_may_join_and_leave_a_job():
    node = started(MIXED, MIXED, MIXED)
    first, second, third = node.gpus
    third.vacate()
    node.run(25)
    third.start(MIXED)
    node.run(25)
    first.vacate()
    second.answers = False
    node.run(70)
    assert (first.setting, second.setting) == (FULL_SPEED, FULL_SPEED)
    assert third.usual_mhz < safe_mhz(COARSE)
    assert third.slowdown <= BUDGET + POINT


def test_observations_that_arrive_in_batches_tune_the_job_as_well():
    prompt, batched = started(MIXED).run(120), started(MIXED)
    for poll in range(polls(120)):
        batched.step(deliver=poll % 2 == 0)
    assert batched.gpu.slowdown <= BUDGET + POINT
    assert batched.gpu.saving == pytest.approx(prompt.gpu.saving, abs=0.03)


@pytest.mark.parametrize("policy", list(PolicyName))
def test_a_card_that_lists_no_clocks_is_left_alone_and_says_why(policy):
    gpu = started(MEMORY, card=replace(COARSE, clocks_mhz=()), policy=policy).run(10).gpu
    assert set(gpu.caps) == {None}
    assert gpu.decision.cause == "no_lever"


def test_a_gpu_that_seems_to_wait_for_another_gives_up_its_cap_when_its_own_work_changes():
    node = started(COMPUTE, MEMORY).run(100)
    follower = node.gpus[1]
    assert follower.usual_mhz < safe_mhz(COARSE, 0.3)
    follower.start(replace(MEMORY, clock_bound=1.0))
    follower.forget()
    node.run(200)
    assert follower.slowdown <= BUDGET + 2 * POINT  # It may spend what the first work left unspent.


def test_a_gpu_that_joins_a_job_or_is_released_from_a_hold_takes_a_reference_first():
    node = started(MEMORY, slowdown_budget=math.inf).run(60).run_until_capped(safe_mhz(COARSE))
    node.engine.set_holds([Hold("GPU-0", reason="a profiler")])
    node.run(20).engine.set_holds([])
    assert node.run(1).gpu.decision.cause == "reference"
    assert node.run(3).gpu.setting.cap_mhz


def test_a_raised_floor_holds_for_a_gpu_that_stands_by_while_another_is_probed():
    node = started(COMPUTE, replace(MEMORY, clock_bound=0.0, dram_pct=20), card=FINE).run(1)
    probed, other = node.gpus
    while not (probed.decision.cause == "probe" and probed.setting.cap_mhz and other.setting.cap_mhz):
        node.step()
        assert node.now_s < 120
    node.configure(min_clocks_mhz=dict.fromkeys(WorkClass, 1950))
    node.step()
    other.forget()
    node.run(10)
    assert lowest_mhz(other) >= 1950


def test_a_waiting_gpu_that_falls_idle_does_not_keep_its_peer_in_the_first_reference():
    node = started(MEMORY, replace(MEMORY, busy_pct=50, dram_pct=30)).run(5)
    node.gpus[1].start(IDLE)
    node.run_until_capped(safe_mhz(COARSE))


def test_a_new_power_limit_does_not_charge_the_job_again_for_its_past_caps():
    node = started(MEMORY, card=FINE).run(120)
    before = node.gpu.saving
    node.gpu.distort = lambda sample: replace(sample, power_limit_w=480)
    node.gpu.forget()
    assert node.run(100).gpu.saving > 0.8 * before


def test_a_thermal_flag_that_did_not_hold_the_clock_down_costs_nothing():
    node = started(MEMORY, card=FINE).run(60).run_until_capped(1500).run(2)
    node.gpu.distort = lambda sample: replace(sample, event_reasons=0x20)
    node.step()
    node.gpu.distort = lambda sample: sample
    node.gpu.forget()
    assert lowest_mhz(node.run(3).gpu) == max(node.gpu.caps, key=lambda mhz: mhz or math.inf)
    assert node.run(60).gpu.saving > 0.45


def test_a_phase_with_no_signal_gets_the_safe_bound_and_the_next_one_gets_its_cap_back():
    node = started(MEMORY).run(70).run_until_capped(safe_mhz(COARSE, 0.4))
    node.gpu.start(replace(COMPUTE, dram_pct=20))
    assert node.run(4).gpu.decision.cause == "safe_bound"
    node.run(16).gpu.start(MEMORY)
    node.gpu.forget()
    assert lowest_mhz(node.run(3).gpu) < safe_mhz(COARSE, 0.3)


@pytest.mark.parametrize("clock_bound", [0.1, 0.15, 0.2])
def test_the_cap_comes_back_soon_after_a_moment_of_hard_work(clock_bound):
    usual = replace(MEMORY, clock_bound=clock_bound)
    node = started(usual, card=FINE).run(400)
    before_mhz = node.gpu.usual_mhz
    node.run_until_capped(1.05 * before_mhz).gpu.start(SIGNAL_FREE)
    node.run(2).gpu.start(usual)
    node.gpu.forget()
    assert lowest_mhz(node.run(5).gpu) < 1.1 * before_mhz


def test_a_lower_cap_that_was_tried_on_other_work_does_not_vouch_for_a_job_on_several_gpus():
    node = started(MEMORY, MEMORY, card=FINE, slowdown_budget=0.02).run(20)
    for gpu in node.gpus:
        gpu.start(COMPUTE)
    assert node.run(100).gpu.slowdown <= 0.02 + POINT


def test_a_cap_that_suited_a_low_power_limit_is_lifted_with_that_limit():
    node = started(SIGNAL_FREE)
    node.gpu.distort = lambda sample: replace(
        sample, event_reasons=0x4, sm_mhz=min(sample.sm_mhz, 1200), power_limit_w=150
    )
    node.run(30)  # Well before the next reference.
    assert node.gpu.setting.cap_mhz < 1200
    node.gpu.distort = lambda sample: replace(sample, power_limit_w=300)
    assert (node.run(5).gpu.setting.cap_mhz or COARSE.max_sm_mhz) >= safe_mhz(COARSE)


@pytest.mark.parametrize("budget", [0.2, 0.3])
def test_a_surplus_that_is_being_spent_is_not_taken_for_a_change_of_work(budget):
    node = started(MEMORY, card=FINE, slowdown_budget=budget).run(60)
    node.gpu.start(replace(MEMORY, clock_bound=0.7))
    node.run(200)
    assert node.totals.saved_j / node.totals.baseline_j == pytest.approx(node.gpu.saving, abs=POINT)


def test_with_no_budget_the_slowdown_of_changed_work_is_reported_before_any_reference():
    node = started(MEMORY, slowdown_budget=math.inf).run(60)
    node.gpu.start(SIGNAL_FREE)
    node.gpu.forget()
    before = node.totals
    delay_s = node.run(20).totals.delay_s - before.delay_s
    assert "reference" not in {decision.cause for decision in node.gpu.decisions}
    assert delay_s == pytest.approx(node.gpu.busy_s - node.gpu.work_s, rel=0.15)


def test_a_slowdown_over_the_budget_is_explained_by_the_surplus():
    node = started(MEMORY, card=FINE)
    node.run(100).gpu.start(MIXED)
    reasons = {node.run(1).gpu.decision.reason for _ in range(60)}
    assert any(reason.endswith("from budget that it left unspent.") for reason in reasons)


@CARDS
def test_work_that_is_too_brief_to_measure_does_not_inherit_a_deep_cap(card):
    node = started(MEMORY, card=card).run(60).run_until_capped(safe_mhz(card, 0.3))
    node.gpu.start(Work(0.25, clock_bound=1.0, busy_pct=4, dram_pct=0.5, pipe_pct=3))
    node.run(20).gpu.forget()
    assert node.run(100).gpu.slowdown <= BUDGET + POINT


def test_steady_traffic_does_not_vouch_for_faint_floating_point_work():
    gpu = started(replace(SIGNAL_FREE, side_dram_pct=30), card=FINE).run(240).gpu
    assert gpu.slowdown <= BUDGET + POINT


def test_a_new_measure_opens_a_new_account():
    work = replace(MIXED, busy_pct=30, dram_pct=15, pipe_pct=12)
    node = started(work, card=FINE, slowdown_of=SlowdownOf.RUN_TIME)
    assert node.run(120).gpu.slowdown > 2 * BUDGET
    node.configure(slowdown_of=SlowdownOf.BUSY_TIME)
    node.run(1).gpu.forget()
    assert BUDGET / 3 < node.run(90).gpu.slowdown <= BUDGET + POINT


def test_a_job_that_stops_waiting_for_its_host_keeps_its_budget_of_run_time():
    node = started(
        replace(COMPUTE, busy_pct=30, dram_pct=8, pipe_pct=27), card=FINE, slowdown_of=SlowdownOf.RUN_TIME
    )
    node.run(200).gpu.start(COMPUTE)
    node.run(15).gpu.forget()
    assert BUDGET / 3 < node.run(200).gpu.slowdown <= BUDGET + POINT


def test_a_fault_in_the_policy_costs_one_job_its_caps_and_is_logged_and_counted(monkeypatch, caplog):
    node = started(MEMORY, MEMORY)
    node.gpus[1].start(MEMORY, pid=2)
    add = Estimator.add

    def faulty(estimator, seen, *arguments, **options):
        add(estimator, seen, *arguments, **options)
        assert seen.uuid != "GPU-0", "a planted fault"

    node.run(60).run_until_capped(safe_mhz(COARSE))
    with monkeypatch.context() as patch:
        patch.setattr(Estimator, "add", faulty)
        node.run(30)
    assert (node.gpu.setting, node.gpu.decision.cause) == (FULL_SPEED, "error")
    assert node.gpus[1].usual_mhz < safe_mhz(COARSE)
    assert node.engine.snapshot().health.policy_errors == caplog.text.count("The policy failed") == 1
    node.gpu.start(MEMORY, pid=3)
    node.run_until_capped(safe_mhz(COARSE))


@pytest.mark.parametrize(
    ("first", "second"),
    [(MEMORY, COMPUTE), (replace(MEMORY, dram_pct=30), MEMORY)],
    ids=["another class", "more bytes"],
)
def test_a_jobs_next_process_is_not_charged_again_for_the_work_of_the_last(first, second):
    node = Node(FINE).run(3)
    announcement = Announcement("1", node.wall_s, Allocation(uuids=(FINE.uuid,)), node_count=1)
    node.engine.registry.start(announcement.request())
    node.engine.invalidate()
    node.gpu.start(first)
    node.run(150).gpu.vacate()
    node.run(3).gpu.forget()
    node.gpu.start(second)
    # The first process left a surplus, so the second has at least the room that a new job would have.
    assert node.run(40).gpu.saving > 0.9 * started(second, card=FINE).run(40).gpu.saving > 0
    assert node.gpu.slowdown <= MAX_ALLOWANCE * BUDGET


def one_of_two(node):
    """The node, told that its job has another."""
    gpus = Allocation(uuids=(node.gpu.card.uuid,))
    node.engine.registry.start(Announcement("1", node.wall_s, gpus, node_count=2).request())
    node.engine.invalidate()
    return node


@CARDS
def test_a_node_plans_to_spend_what_its_references_leave(card, monkeypatch):
    def slowdown():
        return one_of_two(started(MIXED, card=card)).run(180).gpu.slowdown

    planned = slowdown()
    monkeypatch.setattr(nodes, "headroom", lambda *_: 0.0)
    unplanned = slowdown()
    assert unplanned < planned <= BUDGET + POINT


def test_only_a_job_on_several_nodes_begins_with_a_long_reference():
    alone, one = started(MEMORY), one_of_two(started(MEMORY))
    assert alone.run(STEP_S + 1).gpu.setting.cap_mhz
    assert not any(one.run(0.5).gpu.setting.cap_mhz for _ in range(round(2 * nodes.FIRST_REFERENCE_S) - 1))
    assert one.run(STEP_S + 1).gpu.setting.cap_mhz


def test_a_moment_of_work_before_a_pause_does_not_move_the_end_of_a_nodes_first_reference():
    def uncapped_s(first):
        node = one_of_two(started(first)).run(0.5)
        node.gpu.start(IDLE)
        node.run(5).gpu.start(MEMORY)
        return sum(0.25 for _ in takewhile(lambda _: not node.run(0.25).gpu.setting.cap_mhz, range(80)))

    assert uncapped_s(MEMORY) == pytest.approx(uncapped_s(IDLE), abs=0.5)
    assert uncapped_s(MEMORY) >= nodes.FIRST_REFERENCE_S - 0.5


def test_a_node_learns_from_every_window_of_a_probe_that_lasts_two_steps(monkeypatch):
    windows, add = [], Estimator.add

    def noted(estimator, seen, work, cap_mhz, **how):
        windows.append((cap_mhz, how["attributable"]))
        add(estimator, seen, work, cap_mhz, **how)

    monkeypatch.setattr(Estimator, "add", noted)
    node = one_of_two(started(MEMORY, card=COARSE))
    node.run(60)
    unbroken = [len(list(same)) for (cap_mhz, learned), same in groupby(windows) if cap_mhz and learned]
    assert median(unbroken) > STEP_S + 1


def test_a_node_whose_terms_change_during_a_probe_stays_in_step_with_the_others():
    def caps(**settings):
        node = one_of_two(started(MEMORY, card=COARSE)).run(nodes.FIRST_REFERENCE_S + 1.5)
        node.configure(**settings)
        return [node.run(0.5).gpu.setting.cap_mhz for _ in range(20)]

    undisturbed = caps()
    assert len(set(undisturbed)) > 1
    assert caps(host_watts_per_gpu=1) == undisturbed


def test_a_node_with_a_small_budget_leaves_a_shallow_cap_as_soon_as_a_hard_phase_begins():
    settings = {"slowdown_budget": 0.02, "min_clocks_mhz": dict.fromkeys(WorkClass, safe_mhz(COARSE, 0.08))}
    node = one_of_two(started(MEMORY, card=COARSE, **settings)).run(20)
    assert node.gpu.setting.cap_mhz < safe_mhz(COARSE, 0.06)
    node.gpu.start(SIGNAL_FREE)
    assert node.run(3).gpu.setting.cap_mhz > safe_mhz(COARSE, 0.04)


def test_a_node_does_not_keep_probing_where_a_saturated_counter_masks_the_cost():
    # At this budget the cap lies between two probe clocks, so the node has a deeper one to try.
    node = one_of_two(started(Work(0.7, clock_bound=0.15, dram_pct=91), slowdown_budget=0.055))
    deepest_mhz = lowest_mhz(node.run(150).gpu)
    node.gpu.forget()
    assert lowest_mhz(node.run(150).gpu) > deepest_mhz
