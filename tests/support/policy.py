"""A node of toy GPUs whose true speed a test knows, in a closed loop with the real sampler and engine."""

from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.instant import Instant
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Gpm, Lever, Link, Sample, Traffic
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sampler.sampler import POLL_S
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

    def speed(self, clock_share):
        return min(1 / (1 - self.clock_bound + self.clock_bound / clock_share), clock_share / self.knee_share)

    def power(self, clock_share):
        return self.power_share * (0.3 + 0.7 * clock_share**2.6)


IDLE = Work(0.18, busy_pct=0, sm_pct=0)
MEMORY = Work(0.7, clock_bound=0.02, dram_pct=60, pipe_pct=8)
MIXED = Work(0.8, clock_bound=0.3, dram_pct=45, pipe_pct=40)
COMPUTE = Work(0.9, clock_bound=1.0, dram_pct=25, pipe_pct=90)
SIGNAL_FREE = Work(0.8, clock_bound=1.0, dram_pct=0.5, pipe_pct=2)


class ToyGpu:
    """It is its own actuator, so that a test can have it refuse or ignore a setting."""

    other_owner = ""

    def __init__(self, card):
        self.card = card
        self.work, self.pid = IDLE, None
        self.distort = lambda sample: sample
        self.setting = FULL_SPEED  # As the driver accepted it.
        self.accepts = self.obeys = self.answers = True
        self.decisions = []
        self.busy_s = self.work_s = self.energy_j = self.baseline_j = 0.0

    def start(self, work, pid=1):
        self.work, self.pid = work, pid

    def vacate(self):
        self.work, self.pid = IDLE, None

    def apply(self, setting):
        if self.accepts:
            self.setting = setting

    def watch(self, observation):
        """Nobody else sets a toy's clock."""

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

    def _mhz(self):
        card, setting = self.card, self.setting if self.obeys else FULL_SPEED
        if self.pid is None:
            return min(card.clocks_mhz, default=card.max_sm_mhz)
        mhz = setting.cap_mhz or card.max_sm_mhz
        while setting.power_limit_w and self._watts(mhz) > setting.power_limit_w and mhz > card.clocks_mhz[0]:
            mhz -= 15
        return mhz

    def _watts(self, mhz):
        return self.card.default_power_limit_w * self.work.power(mhz / self.card.max_sm_mhz)

    def advance(self, seconds):
        mhz, top_mhz = self._mhz(), self.card.max_sm_mhz
        speed = self.work.speed(mhz / top_mhz) if self.work.busy_pct else 1.0
        self.busy_s += seconds * self.work.busy_pct / 100
        self.work_s += seconds * self.work.busy_pct / 100 * speed
        self.energy_j += seconds * self._watts(mhz)
        self.baseline_j += seconds * speed * self._watts(top_mhz if self.pid else mhz)

    def read(self, counters):
        card, work, mhz = self.card, self.work, self._mhz()
        clock_share = mhz / card.max_sm_mhz
        speed = work.speed(clock_share)
        dram_pct = work.dram_pct * speed + work.side_dram_pct
        shares = {Link.PCIE: work.side_pcie_share, Link.NVLINK: work.side_nvlink_share}
        links = {link: Traffic(0, share * card.link_capacity_bytes_s[link]) for link, share in shares.items()}
        sample = self.distort(
            Sample(
                util_gpu_pct=work.busy_pct,
                util_mem_pct=min(100, round(1.28 * dram_pct)),
                sm_mhz=mhz,
                power_w=self._watts(mhz),
                power_instant_w=self._watts(mhz),
                event_reasons=0,
                temp_c=50,
                power_limit_w=self.setting.power_limit_w or card.default_power_limit_w,
                pids=(self.pid,) if self.pid else (),
                media_active=False,
                pcie=links[Link.PCIE],
                nvlink=links[Link.NVLINK],
                gpm=Gpm(
                    graphics_pct=work.busy_pct,
                    sm_pct=work.sm_pct,
                    dram_pct=dram_pct,
                    fp32_pct=work.pipe_pct * speed / clock_share,
                    links=links,
                ),
            )
        )
        return Sample(**{name: getattr(sample, name) for each in counters for name in FIELDS[each]})


def polls(seconds):
    return round(seconds / POLL_S)


def safe_mhz(card, budget=BUDGET):
    return card.max_sm_mhz / (1 + budget)


class Node:
    """In control mode unless told otherwise. Each pid is a Slurm job of the same number."""

    def __init__(self, card=COARSE, count=1, wall_s=WALL_S, **settings):
        self.now_s, self.wall_s = 0.0, wall_s
        self.engine = Engine(Config(**{"mode": Mode.CONTROL, **settings}), shipped_profiles())
        self.gpus = [ToyGpu(replace(card, uuid=f"GPU-{index}", index=index)) for index in range(count)]
        self.gpu = self.gpus[0]
        self._stepper = Stepper(self.engine, lambda pid: Job(str(pid), JobKind.SLURM))
        self._undelivered = []
        for gpu in self.gpus:
            self._stepper.attach(gpu, gpu)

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
            gpu.advance(seconds)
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
