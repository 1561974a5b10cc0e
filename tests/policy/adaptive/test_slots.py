"""References fall in slots of the wall clock, on which a job's nodes agree without talking."""

import pytest
from msgspec.structs import replace

from dvfsd.policy.adaptive.slots import ROUND_S, YOUNG_S
from tests.support.policy import BUDGET, COARSE, MEMORY, MIXED, POINT, WALL_S, Node, polls, safe_mhz, started

SETTLED_S = 60


def uncapped_polls(node, seconds):
    node.gpu.forget()
    return {poll for poll, cap_mhz in enumerate(node.run(seconds).gpu.caps) if cap_mhz is None}


def test_nodes_that_began_a_job_at_different_times_lift_their_caps_together():
    early = started(MEMORY, wall_s=WALL_S - 37).run(37 + SETTLED_S)
    late = started(MEMORY, wall_s=WALL_S + 0.05).run(SETTLED_S)
    these, those = uncapped_polls(early, 180), uncapped_polls(late, 180)
    assert 0 < len(these) < polls(180) / 10
    assert len(these & those) >= 0.8 * len(these | those)


def test_different_jobs_do_not_all_lift_their_caps_at_once():
    node = started(*[MEMORY] * 4)
    for pid, gpu in enumerate(node.gpus, 1):
        gpu.start(MEMORY, pid)
    node.run(SETTLED_S + 100)
    caps = list(zip(*(gpu.caps[polls(SETTLED_S) :] for gpu in node.gpus), strict=True))
    assert all(None in gpu.caps[polls(SETTLED_S) :] for gpu in node.gpus)
    assert all(any(together) for together in caps)


@pytest.mark.parametrize("step_s", [-WALL_S, -3600.5, -2.0, 31.0, 86_400.0])
def test_a_step_of_the_wall_clock_costs_neither_the_budget_nor_the_references(step_s):
    node = started(MIXED).run(SETTLED_S)
    node.wall_s += step_s
    assert 0 < len(uncapped_polls(node, 130)) < polls(130) / 5
    assert node.gpu.slowdown <= BUDGET + POINT


@pytest.mark.parametrize("late", [False, True], ids=["prompt", "no observation in the cycle after a release"])
def test_work_that_drifts_away_from_its_reference_stays_within_budget(late):
    """The work moves 12% more data, too gradually to be a surprise, which would hide as much slowdown."""
    node = started(MIXED).run(1)
    for poll in range(polls(300)):
        node.gpu.start(replace(MIXED, dram_pct=MIXED.dram_pct * (1 + 0.12 * poll / polls(300))))
        before, after = (decision.setting.cap_mhz for decision in node.gpu.decisions[-2:])
        node.step(deliver=not (late and before and not after))
    assert node.gpu.slowdown <= BUDGET + POINT


@pytest.mark.parametrize("gap", ["doubt", "silence"])
def test_after_a_gap_in_its_readings_a_job_is_not_probed_outside_its_slot(gap):
    """Its other nodes are still capped then, so any cap would look free."""
    undisturbed, node = (started(MEMORY).run(SETTLED_S) for _ in range(2))
    while uncapped_polls(undisturbed, 15):
        node.run(15)
    node.gpu.answers = gap != "silence"
    node.gpu.distort = lambda sample: replace(sample, util_gpu_pct=255)
    node.run(3)
    node.gpu.answers, node.gpu.distort = True, lambda sample: sample
    node.gpu.forget()
    below_safe = {cap_mhz for cap_mhz in node.run(12).gpu.caps if cap_mhz and cap_mhz < safe_mhz(COARSE)}
    assert below_safe <= set(undisturbed.gpu.caps)


def test_an_old_job_takes_fewer_references_and_all_in_slots_that_a_young_one_takes_too():
    old = started(MEMORY, wall_s=WALL_S - YOUNG_S).run(YOUNG_S + SETTLED_S)
    young = started(MEMORY).run(SETTLED_S)
    these, those = uncapped_polls(old, 220), uncapped_polls(young, 220)
    assert 0 < len(these) < len(those) / 2
    assert len(these & those) >= 0.8 * len(these)


def test_a_daemon_that_starts_under_a_job_probes_only_after_slots_that_an_old_job_takes():
    """The job's other nodes may be skipping the rest, and their caps would make any cap here look free."""
    for wall_s in (WALL_S, WALL_S + ROUND_S, WALL_S + 2 * ROUND_S):
        old = started(MEMORY, wall_s=wall_s - YOUNG_S - 3).run(YOUNG_S)
        late = Node(COARSE, 1, wall_s=wall_s)
        late.gpu.start(MEMORY)
        first_shared = min(uncapped_polls(old, 150))
        late.run(170)
        below_safe = [poll for poll, mhz in enumerate(late.gpu.caps) if mhz and mhz < safe_mhz(COARSE)]
        assert min(below_safe) > first_shared
