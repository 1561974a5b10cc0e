"""Runs jobs on simulated nodes: under dvfsd's own sampler, engine and actuator, or at clocks held by hand."""

import heapq
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from msgspec import Struct

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.profiles import Profiles, load_profiles
from dvfsd.config.records import Mode, WorkClass
from dvfsd.config.schema import Config
from dvfsd.daemon.timing import next_tick_s
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.ledger.records import Totals
from dvfsd.policy.records import Decision
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.card import SimCard
from dvfsd.sim.jobs import Step
from dvfsd.sim.specs import CardSpec
from dvfsd.sim.work import Work
from dvfsd.sim.world import SimNode, World

JOB_S = 300.0  # At full speed.
POLL_JITTER_S = 0.004  # A real thread wakes late.
# Far longer than any job lasts, even at the lowest clock.
FOREVER_S = 1e6
# A real node keeps its journal in memory too. On a disk, each change of cap would wait for a write.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None

Script = Callable[[Callable[[], float]], Iterable[Step]]  # From a clock to a job's steps.


def control(**settings: object) -> Config:
    return Config(**{"mode": Mode.CONTROL, **settings})


def steady(work: Work, work_s: float = JOB_S, **step: object) -> Script:
    return lambda _now: [Step(work, work_s, **step)]


class Host(Struct, frozen=True):
    specs: tuple[CardSpec, ...]
    config: Config
    starts_s: float = -3.0  # When its daemon starts, counted from the start of the jobs.
    clock_error_s: float = 0.0
    synchronised: bool = True


class Placement(Struct, frozen=True):
    script: Script
    cards: tuple[int, ...] = ()  # Counted across the hosts. Empty: all of them.
    announced: bool = False  # A Slurm job whose prolog has run, instead of a plain process.


class CardOutcome(Struct, frozen=True):
    """One card from the start of its job to the end."""

    energy_j: float
    busy_s: float
    reported: Totals = Totals()
    caps: tuple[tuple[float, int | None], ...] = ()  # Each one written, with the time since the job began.
    reasons: frozenset[str] = frozenset()
    by_class: Mapping[WorkClass, Totals] = {}  # Since its daemon started.


class Outcome(Struct, frozen=True):
    time_s: float
    cards: tuple[CardOutcome, ...]

    @property
    def energy_j(self) -> float:
        return sum(card.energy_j for card in self.cards)

    @property
    def reported_saving(self) -> float:
        reported = [card.reported for card in self.cards]
        return sum(totals.saved_j for totals in reported) / sum(totals.baseline_j for totals in reported)

    def saving(self, uncapped: "Outcome") -> float:
        return 1 - self.energy_j / uncapped.energy_j

    def slowdown(self, uncapped: "Outcome") -> float:
        return self.time_s / uncapped.time_s - 1


@cache
def shipped_profiles() -> Profiles:
    """Whatever this machine has calibrated or installed must not change a score."""
    with TemporaryDirectory() as empty:
        return load_profiles(Config(state_dir=Path(empty), profile_dir=Path(empty)))


class _Clock:
    def __init__(self, now_s: float) -> None:
        self.now_s = now_s

    def __call__(self) -> float:
        return self.now_s


class _Daemon:
    """One node's daemon, less its threads. Simulated time is 0 when the jobs start."""

    def __init__(self, host: Host, node: SimNode, wall_s: float, uptime_s: float, runtime_dir: Path) -> None:
        self.engine = Engine(host.config, shipped_profiles())
        self.node = node
        self.caps: dict[str, list[tuple[float, int | None]]] = {card.card.uuid: [] for card in node.cards}
        self.reasons: dict[str, set[str]] = {uuid: set() for uuid in self.caps}
        self._origin = Instant(uptime_s, wall_s + host.clock_error_s, host.synchronised)
        self._now_s = 0.0
        self._written = dict.fromkeys(self.caps, FULL_SPEED)
        self._stepper = Stepper(self.engine, node.identify, self._note)
        for index in range(len(node.cards)):
            self._stepper.add(node.open(index), node.controls(index), Journal(runtime_dir))

    def cycle(self, now_s: float) -> None:
        self._now_s, origin = now_s, self._origin
        self._stepper.step(
            Instant(origin.monotonic_s + now_s, origin.wall_s + now_s, origin.wall_synchronised)
        )

    def stop(self) -> None:
        self._stepper.close()

    def _note(self, uuid: str, decision: Decision) -> None:
        self.reasons[uuid].add(decision.reason)
        if (setting := self._stepper.setting(uuid)) != self._written[uuid]:
            self._written[uuid] = setting
            self.caps[uuid].append((self._now_s, setting.cap_mhz))


class _Stopwatch:
    """Starts one job, and reads the truth and the daemons' accounts at both of its ends."""

    def __init__(
        self, world: World, placement: Placement, job: Job, daemons: dict[SimCard, _Daemon], wall_s: float
    ) -> None:
        everywhere = list(daemons)
        cards = [everywhere[index] for index in placement.cards] or everywhere
        self._world = world
        self._daemons = {card: daemons[card] for card in cards}
        self._before = [(card.truth(0.0), self._totals(card)) for card in cards]
        self.outcome: Outcome | None = None
        if placement.announced:
            nodes = set(self._daemons.values())
            gpus = Allocation(uuids=tuple(card.card.uuid for card in cards))
            for daemon in nodes:
                daemon.engine.registry.start(
                    Announcement(job.id, wall_s, gpus, node_count=len(nodes)).request()
                )
                daemon.engine.invalidate()
        world.start(placement.script(lambda: world.now_s), cards, job, then=self._stop)

    def _totals(self, card: SimCard) -> Totals:
        return self._daemons[card].engine.ledger.totals(card.card.uuid)

    def _stop(self) -> None:
        cards = []
        for (card, daemon), (truth_before, totals_before) in zip(
            self._daemons.items(), self._before, strict=True
        ):
            truth = card.truth(self._world.now_s)
            cards.append(
                CardOutcome(
                    energy_j=truth.energy_j - truth_before.energy_j,
                    busy_s=truth.busy_s - truth_before.busy_s,
                    reported=self._totals(card).since(totals_before),
                    caps=tuple(daemon.caps[card.card.uuid]),
                    reasons=frozenset(daemon.reasons[card.card.uuid]),
                    by_class=daemon.engine.ledger.class_totals(card.card.uuid),
                )
            )
        self.outcome = Outcome(self._world.now_s, tuple(cards))


def play(hosts: Sequence[Host], placements: Sequence[Placement], seed: str) -> list[Outcome]:
    """Run the jobs to their ends, from a random time of day, under daemons that never talk to each other."""
    random = Random(seed)
    wall_s = random.uniform(1.7e9, 1.9e9)
    clock = _Clock(min(0.0, *(host.starts_s for host in hosts)) - 2)
    world = World(clock, random.getrandbits(64))
    with TemporaryDirectory(dir=IN_MEMORY) as runtime_dir:
        daemons = [
            _Daemon(host, world.add_node(host.specs), wall_s, random.uniform(1e3, 1e6), Path(runtime_dir))
            for host in hosts
        ]
        by_card = {card: daemon for daemon in daemons for card in daemon.node.cards}
        watches: list[_Stopwatch] = []

        def start_jobs() -> None:
            for placement in placements:
                number = random.randrange(10**7)
                job = (
                    Job(str(number), JobKind.SLURM)
                    if placement.announced
                    else Job(f"pid-{number}", JobKind.PROCESS)
                )
                watches.append(_Stopwatch(world, placement, job, by_card, wall_s))

        world.after(-clock.now_s, start_jobs)
        polls = sorted(
            (next_tick_s(host.starts_s - POLL_S, POLL_S, wall_s + host.clock_error_s), index)
            for index, host in enumerate(hosts)
        )
        while not (watches and all(watch.outcome for watch in watches)):
            due_s, index = polls[0]
            heapq.heapreplace(polls, (due_s + daemons[index].engine.poll_s, index))
            clock.now_s = max(clock.now_s, due_s + random.uniform(0, POLL_JITTER_S))
            daemons[index].cycle(clock.now_s)
        for daemon in daemons:
            daemon.stop()
            assert not daemon.engine.snapshot().health.policy_errors, "the policy failed, and logged why"
    return [watch.outcome for watch in watches]


def tuned(specs: Sequence[CardSpec], script: Script, config: Config, seed: str) -> Outcome:
    """One job on all the cards of one node."""
    return play([Host(tuple(specs), config)], [Placement(script)], seed)[0]


def held(specs: Sequence[CardSpec], script: Script, caps_mhz: Sequence[int | None] = ()) -> Outcome:
    """One job with no daemon, and each card under one cap throughout. With no caps, it is the baseline."""
    clock = _Clock(0.0)
    world = World(clock)
    cards = world.add_node(specs).cards
    for card, cap_mhz in zip(cards, caps_mhz, strict=False):
        card.lock_mhz = (0, cap_mhz) if cap_mhz else None
        card.enforce_settings()
    outcomes = []

    def stop() -> None:
        truths = [card.truth(world.now_s) for card in cards]
        outcomes.append(Outcome(world.now_s, tuple(CardOutcome(t.energy_j, t.busy_s) for t in truths)))

    world.start(script(lambda: world.now_s), cards, then=stop)
    clock.now_s = FOREVER_S
    with world.present():
        return outcomes[0]


def best_saving(specs: Sequence[CardSpec], script: Script, budget: float = math.inf) -> float:
    """The most that one clock, held on every card throughout, saves within the budget."""
    uncapped = held(specs, script)
    runs = (held(specs, script, [mhz] * len(specs)) for mhz in specs[0].clocks_mhz)
    return max(run.saving(uncapped) for run in runs if run.slowdown(uncapped) <= budget)


def safe_mhz(spec: CardSpec, budget: float) -> int:
    """The lowest clock that cannot slow any work by more than the budget."""
    return min(mhz for mhz in spec.clocks_mhz if mhz >= spec.boost_mhz / (1 + budget))
