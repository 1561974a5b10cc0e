"""A context that is held but idle is capped. Nothing else that looks quiet is."""

import pytest
from msgspec.structs import replace

from dvfsd.config.records import PolicyName, WorkClass
from dvfsd.gpu.records import FULL_SPEED
from tests.support.policy import BUDGET, COMPUTE, IDLE, MEMORY, POINT, Node, started

POLICIES = pytest.mark.parametrize("policy", list(PolicyName))


@POLICIES
def test_an_empty_gpu_gets_no_cap(policy):
    gpu = Node(policy=policy).run(40).gpu
    assert set(gpu.caps) == {None}
    assert gpu.decision.cause == "empty"


@POLICIES
@pytest.mark.parametrize("work", [IDLE, MEMORY], ids=["idle", "busy"])
def test_a_cap_goes_when_the_last_process_does(policy, work):
    node = started(work, policy=policy).run(20).run_until_capped(1200)
    node.gpu.vacate()
    node.run(1.2).gpu.forget()
    assert set(node.run(20).gpu.caps) == {None}


@POLICIES
def test_an_idle_context_is_capped_after_a_wait_and_released_by_the_first_poll_of_work(policy):
    node = started(COMPUTE, policy=policy).run(1)
    node.gpu.start(IDLE)
    assert "idle" not in {decision.cause for decision in node.run(8).gpu.decisions}
    assert node.run(7).gpu.decision.cause == "idle"
    assert node.gpu.setting.cap_mhz >= node.floors_mhz[WorkClass.IDLE]
    node.gpu.start(COMPUTE)
    node.step()
    assert node.gpu.setting == FULL_SPEED


@POLICIES
def test_time_without_a_process_does_not_count_against_a_job_that_is_starting_up(policy):
    node = Node(policy=policy).run(20)
    node.gpu.start(IDLE)
    assert set(node.run(5).gpu.caps) == {None}


@POLICIES
def test_an_idle_context_is_capped_under_a_power_budget_too(policy):
    assert started(IDLE, policy=policy, gpu_power_budget_watts=280).run(20).gpu.setting.cap_mhz


@POLICIES
def test_a_latency_sensitive_gpu_gets_no_idle_cap(policy):
    assert set(started(IDLE, policy=policy, latency_sensitive=True).run(30).gpu.caps) == {None}


@POLICIES
@pytest.mark.parametrize(
    "readings",
    [
        {"media_active": True},
        {"util_gpu_pct": None},
        {"pids": None},
        {"power_w": 280, "power_instant_w": 280},
    ],
    ids=["video", "no utilization", "no process list", "a busy card's power"],
)
def test_a_gpu_that_cannot_be_seen_to_be_an_idle_context_is_not_capped(policy, readings):
    node = Node(policy=policy)
    node.gpu.start(IDLE)
    node.gpu.distort = lambda sample: replace(sample, **readings)
    assert "idle" not in {decision.cause for decision in node.run(30).gpu.decisions}


def test_rare_short_requests_pay_for_their_wake_ups_from_the_budget():
    node = started(IDLE)
    for _ in range(20):
        node.run(15).gpu.start(COMPUTE)
        node.run(0.6).gpu.start(IDLE)
    assert node.gpu.slowdown <= BUDGET + POINT


@pytest.mark.parametrize("unseen_s", [0.4, 0.6, 0.8])
def test_work_that_ran_under_the_idle_cap_before_utilization_showed_it_is_paid_for(unseen_s):
    node = started(IDLE)
    for _ in range(8):
        assert node.run(30).gpu.decision.cause == "idle"
        node.gpu.start(COMPUTE)
        node.gpu.distort = lambda sample: replace(sample, util_gpu_pct=0, util_mem_pct=0)
        node.run(unseen_s).gpu.distort = lambda sample: sample
        node.run(8).gpu.start(IDLE)
    assert node.gpu.slowdown <= BUDGET + POINT


def test_the_idle_saving_is_no_more_than_the_power_really_fell():
    node = started(IDLE)
    node.gpu.distort = lambda sample: replace(sample, power_w=54, power_instant_w=54)
    assert node.run(30).gpu.decision.cause == "idle"
    assert node.totals.saved_j == pytest.approx(0, abs=1e-6)
