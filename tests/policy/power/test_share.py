"""The power policy with real actuators on simulated cards, whose workers run in any order."""

from random import Random

import pytest
from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.matching import for_card
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode, PolicyName, Profile
from dvfsd.config.schema import Config, Match, PowerGroup
from dvfsd.engine.engine import Condition
from dvfsd.engine.orders import Orders
from dvfsd.engine.step import GpuStep
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.policy.power.budgets import power_budgets
from dvfsd.policy.power.limits import PLAN_S
from dvfsd.policy.power.share import PowerState, share_power
from dvfsd.policy.records import Decision, Terms
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step, rest
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import GTX_1080_TI, H100, V100
from dvfsd.sim.world import World
from testbed.harness import Host, Placement, control, play, shipped_profiles, steady
from testbed.outsiders import limit_from_controller

HUNGRY, LIGHT = Step(KERNELS["tensor"]), Step(KERNELS["host_transfer"])
PAIR = PowerGroup("pair", 500, (Match(index=0), Match(index=1)))


class Node:
    """Simulated cards that each take the daemon's own step, with only the power policy to decide for them.

    `Stepper` would not do, since it runs the whole engine and applies every decision at once. These tests
    dictate the clock policy's decisions, and delay, drop or reorder the writes of single cards.
    """

    def __init__(self, runtime_dir, config, specs=(H100,) * 4, seed=0):
        self.now_s = 0.0
        self.config = config
        self.sim = World(lambda: self.now_s, seed).add_node(specs)
        self.cards = [card.card for card in self.sim.cards]
        self.terms = {
            c.uuid: Terms(c, Profile("", {}, {}, {}), c.levers[0], Mode.CONTROL) for c in self.cards
        }
        self.steps = [self._step(card.index, Journal(runtime_dir)) for card in self.cards]
        self.clock_decisions = dict.fromkeys(self.terms, Decision(FULL_SPEED, "Full speed."))
        self.decisions = self.clock_decisions
        self.state = PowerState()
        self.observations = []

    def _step(self, index, journal):
        gpu, controls = self.sim.open(index), self.sim.controls(index)
        return GpuStep(gpu, self.sim.identify, lambda: controls, journal, lambda: self.now_s, Condition())

    @property
    def limits_w(self):
        return [card.limit_w for card in self.sim.cards]

    def start(self, *steps):
        return [self.sim.start([step], [index]) for index, step in enumerate(steps)]

    def poll(self, index):
        self.observations.append(self.steps[index].poll(self.now_s))

    def apply(self, index, setting):
        self.steps[index].obey(Orders(self.cards[index].levers[0], setting), self.now_s)
        assert not self.steps[index].condition.write_problem

    def decide(self):
        budgets = power_budgets(self.config, self.cards)
        self.state, self.decisions = share_power(
            self.state, budgets, self.terms, self.observations, self.clock_decisions, Instant(self.now_s, 0)
        )
        self.observations = []

    def setting(self, index):
        return self.decisions[self.cards[index].uuid].setting

    def reason(self, index):
        return self.decisions[self.cards[index].uuid].reason

    def run(self, for_s, silent=(), deaf=()):
        """A silent card is neither polled nor written. A deaf one is polled, but not written."""
        for _ in range(round(for_s / POLL_S)):
            self.now_s += POLL_S
            awake = [card.index for card in self.cards if card.index not in silent]
            for index in awake:
                self.poll(index)
            self.decide()
            for index in set(awake) - set(deaf):
                self.apply(index, self.setting(index))


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path, Config(gpu_power_budget_watts=1600))
    node.runs = node.start(HUNGRY, HUNGRY, LIGHT, LIGHT)
    return node


def test_watts_that_a_controller_withholds_are_not_given_away_as_it_may_return_them(node):
    limit_from_controller(node.sim, 0, 150)
    node.run(3 * PLAN_S)
    assert sum(node.limits_w) <= 1600
    limit_from_controller(node.sim, 0)
    node.run(3 * PLAN_S)
    assert node.limits_w == [600, 600, 200, 200]


def test_watts_go_to_the_hungry_cards_and_follow_them(node):
    node.run(3 * PLAN_S)
    assert node.limits_w == [600, 600, 200, 200]
    assert node.reason(0) == "Limited to 600 W, its share of the 1600 W power budget 'node'."
    assert node.reason(2) == "Full speed; the 1600 W power budget 'node' limits it to 200 W."

    for run in node.runs:
        node.sim.stop(run)
    node.start(LIGHT, rest(1e6), HUNGRY, HUNGRY)
    node.run(4 * PLAN_S)
    assert node.limits_w == [200, 200, 600, 600]


def test_steady_work_keeps_its_limits(tmp_path):
    node = Node(tmp_path, Config(gpu_power_budget_watts=2000))
    node.start(HUNGRY, HUNGRY, Step(KERNELS["decode"]), Step(KERNELS["launches"]))
    node.run(6 * PLAN_S)
    settled_w = node.limits_w
    for _ in range(60):
        node.run(1)
        assert node.limits_w == settled_w


def test_a_group_and_the_node_bind_together(node):
    node.config = replace(node.config, power_groups=(PAIR,))
    node.run(3 * PLAN_S)
    assert node.limits_w[:2] == [250, 250]
    assert sum(node.limits_w) == 1600
    assert "'pair'" in node.reason(0)


def test_limits_lapse_with_the_budget(node):
    node.run(1)
    assert sum(node.limits_w) <= 1600
    node.config = Config()
    node.run(POLL_S)
    assert node.limits_w == [700] * 4


def test_a_sites_limit_is_never_exceeded_and_its_watts_go_elsewhere(node):
    node.sim.controls(0).set_power_limit(450)
    node.run(3 * PLAN_S)
    assert node.limits_w[:2] == [450, 700]
    node.sim.controls(1).set_power_limit(300)
    node.run(3 * PLAN_S)
    assert node.limits_w[:2] == [450, 300]
    assert sum(node.limits_w) == 1600


@pytest.mark.parametrize("trouble", ["silent", "deaf", "observed", "no lever"])
def test_a_card_that_cannot_be_limited_counts_in_full(node, trouble):
    uuid = node.cards[3].uuid
    if trouble == "observed":
        node.terms[uuid] = replace(node.terms[uuid], mode=Mode.OBSERVE)
    if trouble == "no lever":
        node.terms[uuid] = replace(node.terms[uuid], card=replace(node.cards[3], levers=()))
    node.run(4 * PLAN_S, **({trouble: [3]} if trouble in ("silent", "deaf") else {}))
    assert node.limits_w == [350, 350, 200, 700]


def test_a_budget_that_observed_cards_put_out_of_reach_says_so(node):
    for card in node.cards[2:]:
        node.terms[card.uuid] = replace(node.terms[card.uuid], mode=Mode.OBSERVE)
    node.run(1)
    assert node.limits_w == [200, 200, 700, 700]
    assert "200 W too low" in node.reason(0)


def test_the_clock_policys_cap_and_lower_limit_are_kept(node):
    node.terms = {uuid: replace(terms, policy=PolicyName.FIXED) for uuid, terms in node.terms.items()}
    node.clock_decisions |= {
        node.cards[0].uuid: Decision(Setting(power_limit_w=250), "Fixed."),
        node.cards[2].uuid: Decision(Setting(cap_mhz=1005), "Capped."),
    }
    node.run(3 * PLAN_S)
    assert node.limits_w[:2] == [250, 700]
    assert node.reason(0) == "Fixed."
    assert node.setting(2).cap_mhz == 1005


@pytest.mark.parametrize("seed", range(12))
def test_limits_never_sum_to_more_than_a_budget_in_any_order_of_writes(tmp_path, seed):
    random = Random(seed)
    config = Config(gpu_power_budget_watts=random.uniform(1250, 1500), power_groups=(PAIR,))
    node = Node(tmp_path, config, (H100, V100, H100, GTX_1080_TI, V100), seed)
    node.sim.controls(2).set_power_limit(random.choice([400, 512.5, 700]))
    found_w = node.limits_w
    for card in node.cards:
        works = [KERNELS[random.choice(["tensor", "host_transfer", "decode"])] for _ in range(100)]
        node.sim.start([Step(work, random.uniform(2, 15)) for work in works], [card.index])
    node.run(1)

    # A worker takes the latest decision, and may stall for seconds before it writes it and polls.
    taken = {}
    wakes_s = [0.0] * len(node.cards)
    seen_w = set()
    while node.now_s < 120:
        node.now_s += POLL_S / 2
        if random.random() < 0.5:
            node.decide()
        for index in random.sample(range(len(node.cards)), len(node.cards)):
            if node.now_s < wakes_s[index]:
                continue
            if index in taken:
                node.apply(index, taken.pop(index))
                node.poll(index)
            else:
                taken[index] = node.setting(index)
            wakes_s[index] = node.now_s + (random.uniform(0, 8) if random.random() < 0.01 else 0)

            assert sum(node.limits_w) <= config.gpu_power_budget_watts
            assert sum(node.limits_w[:2]) <= PAIR.watts
            assert node.limits_w[index] <= found_w[index]
            assert (node.setting(index).power_limit_w or 0) <= found_w[index]
            seen_w.add(tuple(node.limits_w))
    assert len(seen_w) > 10


def test_an_old_reading_does_not_confirm_a_lowering_while_a_raise_may_be_in_flight(node):
    node.config = Config(gpu_power_budget_watts=1600, power_groups=(PAIR,))
    node.run(3 * PLAN_S)
    node.config = Config(gpu_power_budget_watts=1600)
    node.run(1, deaf=[0])
    in_flight = node.setting(0)
    assert in_flight.power_limit_w > node.limits_w[0]

    node.config = Config(gpu_power_budget_watts=1600, power_groups=(PAIR,))
    node.run(1, silent=[0])
    node.poll(0)
    node.run(1, silent=[0])
    node.apply(0, in_flight)
    assert sum(node.limits_w) <= 1600


def test_memory_bound_work_gives_up_the_watts_that_buy_it_nothing(tmp_path):
    node = Node(tmp_path, Config(gpu_power_budget_watts=500), (V100, V100))
    config = Config(state_dir=tmp_path, profile_dir=tmp_path)
    profile = load_profiles(config).for_card(node.cards[1], for_card(config, node.cards[1]))
    node.terms = {uuid: replace(terms, profile=profile) for uuid, terms in node.terms.items()}
    node.start(HUNGRY, Step(KERNELS["stream"]))
    node.run(12 * PLAN_S)
    assert node.limits_w[0] > node.limits_w[1] + 100
    assert node.sim.truth(1).work_s > 0.95 * node.now_s


def test_spare_watts_go_first_to_cards_that_their_limit_holds_back_and_stay_there(tmp_path):
    node = Node(tmp_path, Config(gpu_power_budget_watts=640), (V100,) * 4)
    profile = shipped_profiles().for_card(node.cards[0], for_card(node.config, node.cards[0]))
    node.terms = {uuid: replace(terms, profile=profile) for uuid, terms in node.terms.items()}
    node.start(*[Step(KERNELS["stencil"])] * 2, LIGHT, LIGHT)
    node.run(6 * PLAN_S)
    wanted_w = KERNELS["stencil"].at(V100, V100.boost_mhz).power_w
    assert wanted_w > node.config.gpu_power_budget_watts / 4
    for _ in range(60):
        node.run(1)
        assert min(node.limits_w[:2]) > wanted_w


@pytest.mark.parametrize("kernel", ["fp32", "decode"])
def test_a_limit_does_not_follow_an_adaptive_cap_down_and_throttle_the_next_reference(kernel):
    def light_job(slowdown_budget):
        host = Host((V100, V100), control(gpu_power_budget_watts=480, slowdown_budget=slowdown_budget))
        jobs = [Placement(steady(KERNELS[name], 90), (i,)) for i, name in enumerate([kernel, "tensor"])]
        return play([host], jobs, "ratchet")[0]

    limited, tuned = light_job(0.0), light_job(0.2)
    assert tuned.slowdown(limited) <= 0.2
    assert tuned.saving(limited) > 0.1
    assert len(tuned.cards[0].caps) < 20  # One survey and a few references. Each moved limit costs a survey.
