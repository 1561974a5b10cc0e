"""Simulated GPUs with toy work whose true speed a test knows, tuned by the daemon's own step and engine.

The cards are those of `dvfsd/sim`. This file adds work that a test can describe in a line, and faults.
"""

from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import Fault, GpuError
from dvfsd.base.instant import Instant
from dvfsd.base.paths import runtime_dir
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.records import Card, Counter, Lever, Link, Sample
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sampler.sampler import EVERY_POLL, POLL_S
from dvfsd.sim.card import SimCard
from dvfsd.sim.jobs import Step
from dvfsd.sim.specs import V100
from dvfsd.sim.work import Activity
from dvfsd.sim.world import SimNode, World
from testbed.harness import shipped_profiles
from tests.support.scripted import FIELDS

BUDGET = 0.05
POINT = 0.01  # How far over its budget a job may end.
WALL_S = 1.8e9

COARSE = Card(
    uuid="GPU-0",
    index=0,
    name="Toy without GPM",
    architecture="volta",
    counters=frozenset(Counter) - {Counter.GPM},
    clocks_mhz=tuple(range(135, 1531, 15)),
    max_sm_mhz=1530,
    min_power_limit_w=100,
    max_power_limit_w=300,
    default_power_limit_w=300,
    link_capacity_bytes_s={Link.PCIE: 16e9, Link.NVLINK: 150e9},
    levers=(Lever.LOCKED_CLOCKS, Lever.POWER_LIMIT),
)
FINE = replace(
    COARSE,
    name="Toy with GPM",
    architecture="hopper",
    counters=frozenset(Counter),
    clocks_mhz=tuple(range(345, 1981, 15)),
    max_sm_mhz=1980,
    min_power_limit_w=200,
    max_power_limit_w=700,
    default_power_limit_w=700,
)


class Work(Struct, frozen=True):
    """What a card does at its top clock."""

    power_share: float  # Of the default limit.
    clock_bound: float = 0.0  # The share of the run time that follows the clock.
    knee_share: float = 0.3  # Of the top clock. Below it, all of the time follows the clock.
    dram_pct: float = 0.0
    pipe_pct: float = 0.0
    busy_pct: int = 100
    sm_pct: float = 98.0
    # Traffic that goes on at the same rate however slow the work gets.
    side_dram_pct: float = 0.0
    side_pcie_share: float = 0.0
    side_nvlink_share: float = 0.0

    def at(self, spec, sm_mhz):
        clock_share, busy = sm_mhz / spec.boost_mhz, self.busy_pct / 100
        speed = min(
            1 / (1 - self.clock_bound + self.clock_bound / clock_share), clock_share / self.knee_share
        )
        return Activity(
            speed=busy * speed,
            power_w=spec.limit_w * self.power_share * (0.3 + 0.7 * clock_share**2.6),
            busy=busy,
            graphics=busy,
            sm=self.sm_pct / 100,
            dram=(self.dram_pct * speed + self.side_dram_pct) / 100,
            fp32=self.pipe_pct / 100 * speed / clock_share,
            pcie_bytes_s=self.side_pcie_share * spec.links[Link.PCIE],
            nvlink_bytes_s=self.side_nvlink_share * spec.links[Link.NVLINK],
        )


IDLE = Work(0.18, busy_pct=0, sm_pct=0)
MEMORY = Work(0.7, clock_bound=0.02, dram_pct=60, pipe_pct=8)
MIXED = Work(0.8, clock_bound=0.3, dram_pct=45, pipe_pct=40)
COMPUTE = Work(0.9, clock_bound=1.0, dram_pct=25, pipe_pct=90)
SIGNAL_FREE = Work(0.8, clock_bound=1.0, dram_pct=0.5, pipe_pct=2)


def _spec_of(card):
    """A simulated model that behaves as the card is described. It has clocks even if the card lists none."""
    spec = replace(
        V100,
        name=card.name,
        clocks_mhz=card.clocks_mhz or COARSE.clocks_mhz,
        boost_mhz=card.max_sm_mhz,
        min_limit_w=card.min_power_limit_w,
        limit_w=card.default_power_limit_w,
        links=card.link_capacity_bytes_s,
        counters=card.counters,
        levers=card.levers,
        averages_power=Counter.GPM in card.counters,
    )
    empty_w, idle_w = (IDLE.at(spec, mhz).power_w for mhz in (spec.clocks_mhz[0], spec.boost_mhz))
    return replace(spec, power=replace(spec.power, empty_w=empty_w, idle_w=idle_w))


class _UnreliableCard(SimCard):
    """Its driver may refuse a setting, or accept one that the card then ignores."""

    accepts = obeys = True

    def set_lock(self, lock_mhz):
        self._accept()
        super().set_lock(lock_mhz)

    def set_application_clock(self, sm_mhz):
        self._accept()
        super().set_application_clock(sm_mhz)

    def set_limit(self, limit_w):
        self._accept()
        super().set_limit(limit_w)

    def enforce_settings(self):
        if self.obeys:
            super().enforce_settings()

    def _accept(self):
        if not self.accepts:
            raise GpuError(Fault.OTHER, "The test has the driver fail this write.")


class ToyGpu:
    """One simulated GPU, with what a test does to it and the truth about how it ran."""

    def __init__(self, card, world, stepper, journal):
        self.card = card
        self.accepts = self.obeys = self.answers = True
        self.distort = lambda sample: sample
        self.work, self._run = IDLE, None
        self._sim = _UnreliableCard(_spec_of(card), card, world.now_s)
        self._node = SimNode(world, [self._sim])
        self._stepper = stepper
        self._truth = self._node.truth(0)
        self.forget()
        stepper.add(self, self._node.controls(0), journal)

    def start(self, work, pid=1):
        """Run this work from now on, as the Slurm job that has the number `pid`."""
        self.vacate()
        self.work, self._run = work, self._node.start([Step(work)], job=Job(str(pid), JobKind.SLURM))

    def vacate(self):
        if self._run:
            self._node.stop(self._run)
        self.work, self._run = IDLE, None

    @property
    def setting(self):
        """As the driver accepted it."""
        return self._stepper.setting(self.card.uuid)

    @property
    def decision(self):
        return self.decisions[-1]

    @property
    def caps(self):
        return [decision.setting.cap_mhz for decision in self.decisions]

    @property
    def usual_mhz(self):
        """The median of the last half minute's caps, which leaves references and probes out."""
        clocks = sorted(cap_mhz or self.card.max_sm_mhz for cap_mhz in self.caps[-polls(30) :])
        return clocks[len(clocks) // 2]

    @property
    def changes(self):
        return sum(one.setting != other.setting for one, other in pairwise(self.decisions))

    @property
    def slowdown(self):
        return self.busy_s / self.work_s - 1

    @property
    def saving(self):
        return 1 - self.energy_j / self.baseline_j

    def forget(self):
        """Judge what follows by itself."""
        self.decisions = []
        self.busy_s = self.work_s = self.energy_j = self.baseline_j = 0.0

    def catch_up(self):
        """Add up what the card has truly done since the last call, and hand it the test's faults."""
        before, now = self._truth, self._node.truth(0)
        self._truth = now
        busy_s, work_s, energy_j = (
            now.busy_s - before.busy_s,
            now.work_s - before.work_s,
            now.energy_j - before.energy_j,
        )
        self.busy_s += busy_s
        self.work_s += work_s
        self.energy_j += energy_j
        at_top = self.work.at(self._sim.spec, self.card.max_sm_mhz)
        self.baseline_j += work_s / at_top.speed * at_top.power_w if at_top.speed else energy_j
        self._sim.accepts, self._sim.obeys = self.accepts, self.obeys

    def read(self, counters):
        # A distortion may work one of these readings out from another, so it is always given them all.
        sample = self.distort(self._node.open(0).read(counters | EVERY_POLL))
        return Sample(**{name: getattr(sample, name) for each in counters for name in FIELDS[each]})


def polls(seconds):
    return round(seconds / POLL_S)


def safe_mhz(card, budget=BUDGET):
    return card.max_sm_mhz / (1 + budget)


class Node:
    """In control mode unless told otherwise. A pid that a test makes up is a job of the same number."""

    def __init__(self, card=COARSE, count=1, wall_s=WALL_S, **settings):
        self.now_s, self.wall_s = 0.0, wall_s
        self.engine = Engine(Config(**{"mode": Mode.CONTROL, **settings}), shipped_profiles())
        world, journal = World(lambda: self.now_s), Journal(Path(mkdtemp(dir=runtime_dir())))
        self._stepper = Stepper(self.engine, lambda pid: world.jobs.get(pid, Job(str(pid), JobKind.SLURM)))
        cards = [replace(card, uuid=f"GPU-{index}", index=index) for index in range(count)]
        self.gpus = [ToyGpu(each, world, self._stepper, journal) for each in cards]
        self.gpu = self.gpus[0]
        self._undelivered = []

    @property
    def totals(self):
        return self.engine.ledger.totals(self.gpu.card.uuid)

    @property
    def estimate(self):
        return self.engine.snapshot().gpus[0].estimate

    @property
    def floors_mhz(self):
        return self.engine.terms[self.gpu.card.uuid].profile.min_clocks_mhz

    def configure(self, **settings):
        self.engine.configure(replace(self.engine.config, **settings), shipped_profiles())

    def step(self, seconds=POLL_S, deliver=True):
        """One poll and one cycle. Observations that are not delivered reach a later cycle."""
        self.now_s += seconds
        self.wall_s += seconds
        for gpu in self.gpus:
            gpu.catch_up()
        self._undelivered += self._stepper.poll(
            self.now_s, [gpu.card.uuid for gpu in self.gpus if gpu.answers]
        )
        observations = self._undelivered if deliver else []
        self._undelivered = [] if deliver else self._undelivered
        decisions = self._stepper.act_on(observations, Instant(self.now_s, self.wall_s))
        for gpu in self.gpus:
            gpu.decisions.append(decisions[gpu.card.uuid])

    def run(self, seconds):
        for _ in range(polls(seconds)):
            self.step()
        return self

    def run_until_capped(self, below_mhz):
        for _ in range(polls(120)):
            if (self.gpu.setting.cap_mhz or below_mhz) < below_mhz:
                return self
            self.step()
        raise AssertionError(f"never capped below {below_mhz:.0f} MHz: {self.gpu.decision.reason}")


def started(*works, card=COARSE, **settings):
    """A node that has just seen one job start, with one of `works` on each GPU."""
    node = Node(card, len(works), **settings).run(3)
    for gpu, work in zip(node.gpus, works, strict=True):
        gpu.forget()
        gpu.start(work)
    return node
