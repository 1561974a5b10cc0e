"""The same closed loop for jobs that span cards and nodes, and for nodes whose cards differ."""

from random import Random

import pytest
from msgspec import Struct
from msgspec.structs import replace

from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import IDLE, KERNELS
from dvfsd.sim.specs import H100, V100
from testbed.figures import POINT, TARGET_BUDGET, misses
from testbed.harness import control, held, safe_mhz, steady, tuned
from testbed.scenarios import recorded, teams

TWO_CARDS, V100_STAGES, H100_STAGES = teams.SLACK


@pytest.mark.parametrize(
    ("spec", "cluster", "waiting"),
    [
        (V100, teams.Cluster(1, 3), "spinning"),
        (H100, teams.Cluster(2, 1), "spinning"),
        (V100, teams.Cluster(2, 1, announced=False), "idle"),
        (V100, teams.Cluster(2, 1, observers=1), "spinning"),
        (H100, teams.Cluster(2, 1, synchronised=False), "spinning"),
    ],
    ids=lambda value: getattr(value, "architecture", str(value)),
)
def test_a_synchronous_job_does_not_ratchet_past_its_budget(spec, cluster, waiting):
    assert misses([teams.synchronous_case("training", spec, KERNELS["training"], cluster, waiting, 0)]) == []


def test_a_node_that_joins_late_does_not_take_the_others_slowdown_for_its_own():
    row = teams.synchronous_case("stencil", H100, KERNELS["stencil"], teams.Cluster(2, 1), "spinning", 0)
    assert misses([row]) == []


@pytest.mark.parametrize("name", ["serve_chat_light", "solver_time_steps"])
def test_no_node_with_noisy_counters_slows_its_job_by_probing_far_below_the_best_cap(name):
    job = recorded.Played(name, duration_s=120.0)
    score = recorded.run_synchronous(job, False, teams.Cluster(6, 1))
    lowest_mhz = min(cap_mhz for card in score.outcome.cards for _, cap_mhz in card.caps if cap_mhz)
    assert lowest_mhz > 0.8 * recorded.best_cap_mhz(job, TARGET_BUDGET)
    assert 0 < score.slowdown <= TARGET_BUDGET + POINT


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("phases_s", [(15.0, 15.0), (20.0, 100.0)], ids=str)
def test_probes_of_a_memory_bound_phase_do_not_vouch_for_the_next_phase(nodes, gpus, phases_s):
    cluster = teams.Cluster(nodes, gpus, late_starts=False)
    assert misses([teams.phases_case(H100, cluster, 0.02, phases_s, 0)]) == []


def test_the_power_of_a_phase_that_no_counter_follows_is_not_the_baseline_of_another():
    assert misses([teams.phases_case(V100, teams.Cluster(1, 1), 0.05, (15.0, 15.0), 0)]) == []


@pytest.mark.parametrize("name", [TWO_CARDS, V100_STAGES])
def test_a_wait_that_falls_across_the_edge_of_a_window_is_no_slowdown(name):
    assert misses([teams.slack_case(name, "fp32", "idle", True, 0)]) == []


@pytest.mark.parametrize(("kernel", "is_known"), [("fp64", False), ("stencil", True)])
def test_every_stage_is_given_the_range_of_the_one_that_sets_the_pace(kernel, is_known):
    run = tuned([V100] * 2, steady(KERNELS[kernel], shares=(1.0, 0.6), waiting=IDLE), control(), "0")
    for card in run.cards:
        slowdown = card.reported.slowdown_in(card.reported.slowdown_of).ranged()
        assert slowdown.is_known == is_known
        assert slowdown.high <= TARGET_BUDGET + POINT


@pytest.mark.parametrize("seed", range(2))
def test_polls_that_miss_a_stages_waits_do_not_inflate_its_saving(seed):
    iteration = Step(KERNELS["tensor"], 0.39, (1.0, 0.78), IDLE, one_iteration=True)
    specs, steps = [V100] * 2, [iteration] * 700
    run = tuned(specs, lambda _now: steps, control(), str(seed))
    assert run.reported_saving == pytest.approx(run.saving(held(specs, lambda _now: steps)), abs=2 * POINT)


@pytest.mark.parametrize("seed", range(8))
def test_a_stage_whose_work_no_counter_follows_still_tries_the_clocks_that_its_slack_covers(seed):
    specs, shares = teams.SLACK[V100_STAGES]
    script = steady(KERNELS["fp32"], 60.0, shares=shares, waiting=IDLE)
    run = tuned(specs, script, control(), str(seed))
    for card, share in zip(run.cards, shares, strict=True):
        assert min(cap_mhz for _, cap_mhz in card.caps if cap_mhz) <= share * V100.boost_mhz
    assert run.slowdown(held(specs, script)) <= TARGET_BUDGET


class OnItsOwnCard(Struct, frozen=True):
    """Work that is decoding on an H100, and FP32 arithmetic on any other card."""

    def at(self, spec, sm_mhz):
        return KERNELS["decode" if spec == H100 else "fp32"].at(spec, sm_mhz)


@pytest.mark.parametrize("seed", range(2))
def test_a_gpu_that_only_moves_fewer_bytes_than_its_peer_stops_probing_once_that_delays_the_job(seed):
    specs, script = [H100, replace(H100, power_scale=1.01)], steady(OnItsOwnCard(), 120.0, shares=(1.0, 0.95))
    run = tuned(specs, script, control(), str(seed))
    assert min(cap_mhz for _, cap_mhz in run.cards[1].caps if cap_mhz) > 0.8 * H100.boost_mhz
    assert run.slowdown(held(specs, script)) <= TARGET_BUDGET + POINT


def test_stages_that_spin_do_not_give_up_their_slack_for_the_pace_setters_delay():
    assert misses([teams.slack_case(H100_STAGES, "training", "spinning", True, 0)]) == []


@pytest.mark.parametrize("seed", range(4))
def test_equal_gpus_share_every_cap_though_each_samples_their_bursts_at_its_own_moments(seed):
    random, specs = Random(seed), [replace(V100, refresh_s=1.0)] * 4
    longest_s = {KERNELS["decode"]: 0.8, KERNELS["tensor"]: 0.3, IDLE: 1.0}
    steps = [Step(work, random.uniform(0.1, most_s)) for _ in range(45) for work, most_s in longest_s.items()]
    run = tuned(specs, lambda _now: steps, control(), str(seed))
    assert len({card.caps for card in run.cards}) == 1
    assert any(cap_mhz for _, cap_mhz in run.cards[0].caps)


@pytest.mark.parametrize("waiting", teams.WAYS_OF_WAITING)
@pytest.mark.parametrize("spec", [H100, V100], ids=lambda spec: spec.architecture)
def test_a_job_whose_gpus_swap_their_shares_keeps_its_budget_and_goes_on_saving(spec, waiting):
    def script(_now):
        parts = ((60, (1.0, 0.6)), (200, (0.6, 1.0)))
        return [Step(KERNELS["training"], *part, teams.WAYS_OF_WAITING[waiting]) for part in parts]

    specs = [spec] * 2
    uncapped, run = held(specs, script), tuned(specs, script, control(), "0")
    assert run.slowdown(uncapped) <= TARGET_BUDGET + POINT
    assert run.saving(uncapped) > held(specs, script, [safe_mhz(spec, TARGET_BUDGET)] * 2).saving(uncapped)
    # The first GPU has the slack for most of the job, so it should save the most.
    first, second = (
        one.energy_j / other.energy_j for one, other in zip(run.cards, uncapped.cards, strict=True)
    )
    assert first < second


@pytest.mark.parametrize(
    ("name", "waiting", "long_iterations"),
    [
        (TWO_CARDS, "spinning", False),
        (TWO_CARDS, "spinning", True),
        (TWO_CARDS, "idle", True),
        (V100_STAGES, "idle", False),
        (V100_STAGES, "idle", True),
        (H100_STAGES, "spinning", False),
    ],
)
def test_a_card_with_slack_slows_until_it_just_keeps_up(name, waiting, long_iterations):
    assert misses([teams.slack_case(name, "training", waiting, long_iterations, 0)]) == []


@pytest.mark.parametrize(
    "name", ["PCIe to a V100", "CPU-GPU link of a GH200", "Collective on 4 H100s, NVLink"]
)
def test_transfers_are_capped_as_far_as_their_link_rate_holds(name):
    assert misses([teams.transfer_case(name, 0.05, 0)]) == []


def test_cards_of_one_model_each_get_their_own_true_baseline():
    assert misses(teams.mixed_case("23% apart", 0)) == []


def test_a_mixed_node_tunes_the_cards_that_it_can_and_says_why_not_the_others():
    rows = teams.mixed_case("mixed", 0)
    assert misses(rows) == []
    assert ["power limit" in row["Why not"] for row in rows] == [True] * 2 + [False] * 6
