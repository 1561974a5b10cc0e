"""Deep idle on a simulated L40S, held against the simulator's truth."""

from random import Random
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import Fault, GpuError
from dvfsd.config.records import Mode, PolicyName
from dvfsd.config.schema import Config, GpuOverride, Match, ServerTarget
from dvfsd.engine.holds import Hold
from dvfsd.gpu.records import Lever
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step, rest
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.server import URL, chat
from dvfsd.sim.specs import H100, L40S
from dvfsd.sim.world import SimControls
from testbed.harness import control, held, tuned
from testbed.serving import ServedNode

WAIT_S = 30.0
ANSWER = Step(KERNELS["decode"], 3.0)


@pytest.fixture
def node_with(tmp_path):
    def build(spec=L40S, **settings):
        return ServedNode(control(**{"deep_idle_after": WAIT_S, **settings}), tmp_path, [spec])

    return build


def causes_during(node, seconds):
    causes = set()
    for _ in range(round(seconds)):
        node.run(1)
        causes.add(node.decisions[0].cause)
    return causes


def totals_of(node):
    return node.engine.ledger.totals(node.node.uuid(0))


@pytest.mark.parametrize("policy", list(PolicyName))
def test_a_card_that_is_held_idle_sleeps_once_the_wait_is_over(node_with, policy):
    node = node_with(policy=policy)
    node.node.start([ANSWER, rest()])
    assert "deep_idle" not in causes_during(node, ANSWER.work_s + WAIT_S)
    node.run(4)
    [card] = node.node.cards
    assert (card.lock_mhz, card.memory_lock_mhz) == ((210, 210), 405)
    assert causes_during(node, 200) == {"deep_idle"}


@pytest.mark.parametrize(
    "settings",
    [
        {"deep_idle_after": Config().deep_idle_after},
        {"gpus": (GpuOverride(Match(index=0), deep_idle_after=Config().deep_idle_after),)},
        {"gpus": (GpuOverride(Match(), lever=Lever.APPLICATION_CLOCKS),)},
        {"latency_sensitive": True},
        {"mode": Mode.OBSERVE},
        {"spec": H100},
    ],
    ids=["by default", "for one GPU", "another lever", "latency_sensitive", "observe", "Hopper"],
)
def test_it_is_off(node_with, settings):
    node = node_with(**settings)
    node.node.start([rest()])
    assert "deep_idle" not in causes_during(node, 2 * WAIT_S)


def test_a_hold_wakes_the_card_and_so_does_the_end_of_its_process(node_with):
    node = node_with()
    [card], run = node.node.cards, node.node.start([rest()])
    node.run(WAIT_S + 5)
    node.engine.set_holds([Hold()])
    node.run(POLL_S)
    assert (card.lock_mhz, card.memory_lock_mhz) == (None, None)
    node.engine.set_holds([])
    node.run(2)
    assert card.memory_lock_mhz == 405
    node.node.stop(run)
    node.run(1.2)
    assert (card.lock_mhz, card.memory_lock_mhz) == (None, None)


def test_a_card_with_a_memory_lock_of_somebody_else_gets_only_the_idle_cap(node_with):
    node = node_with()
    node.node.controls(0).lock_memory(5001, 5001)
    node.node.start([rest()])
    node.run(15)
    assert causes_during(node, 2 * WAIT_S) == {"idle"}
    assert node.node.cards[0].memory_lock_mhz == 5001


def test_a_card_that_refuses_the_lock_goes_back_to_the_idle_cap_and_reports_no_problem(node_with):
    node = node_with()
    node.node.cards[0].spec = replace(L40S, lowest_mem_mhz=None)  # It still lists the clock.
    node.node.start([rest()])
    assert "deep_idle" in {node.run(POLL_S) or node.decisions[0].cause for _ in range(200)}
    assert causes_during(node, WAIT_S) == {"idle"}
    [gpu] = node.engine.snapshot().gpus
    assert (gpu.problem, gpu.write_failures, gpu.refused) == ("", 0, {Lever.MEMORY_LOCK})


@pytest.mark.parametrize("seed", range(5))
def test_work_has_its_clocks_back_within_half_a_second_and_is_billed_for_the_wait(tmp_path, seed):
    node = ServedNode(control(deep_idle_after=WAIT_S), tmp_path, [L40S], str(seed))
    arrival_s = WAIT_S + Random(seed).uniform(5, 6)
    [card], run = node.node.cards, node.node.start([rest(arrival_s), Step(KERNELS["decode"], 1.0)])
    node.run(WAIT_S + 4)
    assert card.memory_lock_mhz == 405
    while card.memory_lock_mhz or card.lock_mhz:
        node.run(POLL_S)
    assert node.now_s - arrival_s < 0.5
    node.run(3)
    delay_s = node.node.finish_s(run) - arrival_s - 1.0
    assert 0 < delay_s < 0.5
    assert node.engine.ledger.job(run.job.id).totals.delay_s == pytest.approx(delay_s, abs=POLL_S)


def test_work_that_a_failed_reset_leaves_crawling_is_booked_as_delay_and_not_as_a_saving(node_with):
    node = node_with()
    node.node.start([rest(WAIT_S + 6), Step(KERNELS["decode"])])
    node.run(WAIT_S + 5)
    with patch.object(SimControls, "unlock_memory", side_effect=GpuError(Fault.OTHER, "no reset")):
        node.run(3)
        before = totals_of(node)
        node.run(10)
    assert node.node.cards[0].memory_lock_mhz == 405
    assert totals_of(node).delay_s - before.delay_s > 9
    assert totals_of(node).saved_j == pytest.approx(before.saved_j)


@pytest.mark.parametrize("power_scale", [0.8, 1.2])
def test_the_saving_that_is_reported_is_this_cards_own(power_scale):
    specs, script = [replace(L40S, power_scale=power_scale)], lambda _now: [ANSWER, rest(240)] * 2
    outcome = tuned(specs, script, control(deep_idle_after=WAIT_S), "deep idle")
    saving = outcome.saving(held(specs, script))
    assert saving > 0.5
    assert outcome.reported_saving == pytest.approx(saving, abs=0.03)


@pytest.mark.parametrize(
    ("targets", "sleeps"),
    [
        ({"time_to_first_token": 3.0}, True),
        ({"time_to_first_token": 0.5}, False),
        ({"time_to_first_token": {"mean": 3.0, "p99": 0.5}}, False),
        ({"time_to_first_token": 3.0, "time_per_token": 0.1}, False),
    ],
)
@pytest.mark.parametrize("latency_sensitive", [False, True])
def test_a_server_sleeps_only_if_every_target_has_room(node_with, targets, sleeps, latency_sensitive):
    node = node_with(servers=(ServerTarget(URL, **targets),), latency_sensitive=latency_sensitive)
    requests = chat(lambda age_s: 1.0, seed=0)
    node.serve([*(next(requests) for _ in range(5)), next(requests)._replace(arrival_s=1000.0)])
    asleep = "deep_idle" in causes_during(node, 3 * WAIT_S)
    assert asleep == (sleeps and not latency_sensitive)
    if asleep:
        assert node.engine.poll_s == POLL_S
        before = totals_of(node)
        node.run(10)
        assert (totals_of(node).saved_j - before.saved_j) / 10 == pytest.approx(105 - 35, rel=0.03)


@pytest.mark.parametrize("spec", [L40S, H100], ids=["L40S", "H100"])
def test_observing_forecasts_what_control_would_save(node_with, spec):
    totals = {}
    for mode in Mode:
        node = node_with(spec, mode=mode)
        node.node.start([ANSWER, rest()])
        node.run(WAIT_S + 10)
        before = totals_of(node)
        node.run(60)
        totals[mode] = totals_of(node).since(before)
    observed = totals[Mode.OBSERVE]
    assert observed.held_idle_j == pytest.approx(observed.energy_j)
    if spec is H100:
        assert observed.predicted_deep_idle_j == 0
    else:
        forecast_j = observed.predicted_likely_j + observed.predicted_deep_idle_j
        assert forecast_j == pytest.approx(totals[Mode.CONTROL].saved_j, rel=0.02)
