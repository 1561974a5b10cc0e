"""Simulated time: the nodes that share it, their jobs, and the driver that each node presents.

This is a discrete-event simulation. A run is one job on its cards, and an event is a moment at which their
activity changes. `SimNode`, `SimGpu` and `SimControls` stand in for NVML's driver, readings and setters.
"""

import heapq
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from itertools import count
from random import Random
from uuid import UUID

from dvfsd.base.errors import Fault, GpuError
from dvfsd.gpu.records import Card, Counter, Lever, Sample
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sim.card import SimCard, Truth
from dvfsd.sim.jobs import Run, Step
from dvfsd.sim.readings import Readings
from dvfsd.sim.specs import CardSpec

# A card is assumed to reach a new clock this long after a setter returns.
SETTING_DELAY_S = 0.03
# Simulated pids go round within the range that Linux uses.
PIDS = range(10_000, 4_000_000)


class World:
    """The simulated nodes and their jobs.

    Nothing runs in the background: each call first plays the events that the clock has passed.
    """

    def __init__(self, clock: Callable[[], float], seed: int = 0) -> None:
        self.random = Random(seed)
        self.now_s = clock()
        self.jobs: dict[int, Job] = {}  # By pid.
        self._clock = clock
        self._lock = threading.RLock()
        # This is a heap of times and actions. The serial number keeps events of the same time in order.
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._started = count()
        self._runs: dict[SimCard, Run] = {}
        # The number of each run's latest event. Its earlier events are ignored.
        self._due: dict[Run, int] = {}
        self._sequels: dict[Run, Callable[[], None]] = {}  # What to call when each run ends.

    def add_node(self, specs: Sequence[CardSpec]) -> "SimNode":
        with self.present():
            cards = [SimCard(spec, self._describe(spec, i), self.now_s) for i, spec in enumerate(specs)]
            return SimNode(self, cards)

    @contextmanager
    def present(self) -> Iterator[float]:
        """Catch up with the clock, and keep other threads out."""
        with self._lock:
            target_s = max(self._clock(), self.now_s)
            while self._events and self._events[0][0] <= target_s:
                self.now_s, _, action = heapq.heappop(self._events)
                action()
            self.now_s = target_s
            yield target_s

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._order), action))

    def start(
        self,
        steps: Iterable[Step],
        cards: Sequence[SimCard],
        job: Job | None = None,
        then: Callable[[], None] | None = None,
    ) -> Run:
        """Start a job on empty cards, of one node or several. Call it in `present()` or from an event."""
        return self.launch(lambda named: Run(named, cards, steps, self.now_s), job, then)

    def launch(
        self, run_of: Callable[[Job], Run], job: Job | None = None, then: Callable[[], None] | None = None
    ) -> Run:
        """Start a job as `start` does, but from a function that makes its Run, and not from steps."""
        pid = self.next_pid()
        run = run_of(job or Job(f"pid-{pid}", JobKind.PROCESS))
        if any(card in self._runs for card in run.cards):
            raise ValueError("a simulated card runs one job at a time")
        self.jobs[pid] = run.job
        for card in run.cards:
            card.set_pids((pid,))
            self._runs[card] = run
        if then:
            self._sequels[run] = then
        self._plan(run)
        return run

    def next_pid(self) -> int:
        return PIDS[next(self._started) % len(PIDS)]

    def runs(self) -> list[Run]:
        return list(self._runs.values())

    def stop(self, run: Run) -> None:
        if run.finish_s is not None:
            return
        run.finish(self.now_s)
        self._due.pop(run, None)
        del self.jobs[run.cards[0].pids[0]]
        for card in run.cards:
            del self._runs[card]
            card.set_pids(())
            card.run(card.empty_point(), self.now_s)
        if then := self._sequels.pop(run, None):
            then()

    def enforce_settings(self, card: SimCard) -> None:
        card.enforce_settings()
        if card in self._runs:
            self._plan(self._runs[card])
        else:
            card.run(card.empty_point(), self.now_s)

    def _plan(self, run: Run) -> None:
        """Set a run's cards going at their present clocks, and schedule its next change, or end the run."""
        again_s = run.plan(self.now_s)
        if again_s is None:
            self.stop(run)
            return
        ticket = self._due[run] = next(self._order)

        def plan_again() -> None:
            if self._due.get(run) == ticket:
                self._plan(run)

        if again_s < math.inf:
            heapq.heappush(self._events, (again_s, ticket, plan_again))

    def _describe(self, spec: CardSpec, index: int) -> Card:
        return Card(
            uuid=f"GPU-{UUID(int=self.random.getrandbits(128))}",
            index=index,
            name=spec.name,
            architecture=spec.architecture,
            board=f"sim-{index}",
            pci_bus_id=f"00000000:{0x10 + index:02X}:00.0",
            minor_number=index,
            simulated=True,
            counters=spec.counters,
            clocks_mhz=spec.clocks_mhz,
            max_sm_mhz=spec.clocks_mhz[-1],
            default_sm_mhz=spec.boost_mhz,
            min_power_limit_w=spec.min_limit_w,
            max_power_limit_w=spec.limit_w,
            default_power_limit_w=spec.limit_w,
            link_capacity_bytes_s=spec.links,
            pcie_gen=spec.pcie_gen,
            pcie_width=16,
            levers=spec.levers,
            memory_range_mhz=(spec.lowest_mem_mhz, spec.mem_mhz) if spec.lowest_mem_mhz else None,
        )


class SimGpu:
    def __init__(self, world: World, card: SimCard, random: Random) -> None:
        self.card = card.card
        self._world = world
        self.readings = Readings(card, random, world.now_s)

    def read(self, counters: Set[Counter]) -> Sample:
        with self._world.present() as now_s:
            return self.readings.read(counters, now_s)


class SimControls:
    def __init__(self, world: World, card: SimCard) -> None:
        self._world = world
        self._card = card

    def lock_clocks(self, min_mhz: int, max_mhz: int) -> None:
        with self._changing(Lever.LOCKED_CLOCKS, valid=min_mhz <= max_mhz):
            self._card.set_lock((min_mhz, max_mhz))

    def unlock_clocks(self) -> None:
        with self._changing(Lever.LOCKED_CLOCKS, valid=True):
            self._card.set_lock(None)

    def memory_clock_mhz(self) -> int:
        with self._world.present():
            return self._card.mem_mhz

    def lock_memory(self, min_mhz: int, max_mhz: int) -> None:
        with self._changing(Lever.MEMORY_LOCK, valid=min_mhz <= max_mhz):
            self._card.set_memory_lock(max_mhz)

    def unlock_memory(self) -> None:
        with self._changing(Lever.MEMORY_LOCK, valid=True):
            self._card.set_memory_lock(None)

    def application_clocks_mhz(self) -> tuple[int, int]:
        return self._card.spec.mem_mhz, self._card.application_mhz

    def set_application_clocks(self, mem_mhz: int, sm_mhz: int) -> None:
        spec = self._card.spec
        with self._changing(
            Lever.APPLICATION_CLOCKS, valid=mem_mhz == spec.mem_mhz and sm_mhz in spec.clocks_mhz
        ):
            self._card.set_application_clock(sm_mhz)

    def power_limit_w(self) -> float:
        return self._card.limit_w

    def set_power_limit(self, limit_w: float) -> None:
        spec = self._card.spec
        with self._changing(Lever.POWER_LIMIT, valid=spec.min_limit_w <= limit_w <= spec.limit_w):
            self._card.set_limit(limit_w)

    @contextmanager
    def _changing(self, lever: Lever, *, valid: bool) -> Iterator[None]:
        """Refuse a setting as the driver would, or else let it take effect after `SETTING_DELAY_S`."""
        spec = self._card.spec
        what = lever.value.replace("_", " ")
        if not (spec.lowest_mem_mhz if lever is Lever.MEMORY_LOCK else lever in spec.levers):
            raise GpuError(Fault.NOT_SUPPORTED, f"The simulated {spec.name} does not support {what}.")
        if not valid:
            raise GpuError(Fault.OTHER, f"The simulated {spec.name} refused that value for its {what}.")
        with self._world.present():
            yield
            self._world.after(SETTING_DELAY_S, lambda: self._world.enforce_settings(self._card))


class SimNode:
    """A driver, with the means to run jobs on it and to learn what they truly did."""

    def __init__(self, world: World, cards: Sequence[SimCard]) -> None:
        self.world = world
        self.cards = cards
        self._gpus = [SimGpu(world, card, Random(card.card.uuid)) for card in cards]

    def connect(self) -> int:
        return len(self.cards)

    def open(self, index: int) -> SimGpu:
        return self._gpus[index]

    def uuid(self, index: int) -> str:
        return self.cards[index].card.uuid

    def controls(self, index: int) -> SimControls:
        return SimControls(self.world, self.cards[index])

    def close(self) -> None:
        """There is nothing to let go of, and settings outlive the driver, as a real card's do."""

    def identify(self, pid: int) -> Job | None:
        return self.world.jobs.get(pid)

    def start(self, steps: Iterable[Step], indices: Sequence[int] = (0,), job: Job | None = None) -> Run:
        with self.world.present():
            return self.world.start(steps, [self.cards[index] for index in indices], job)

    def stop(self, run: Run) -> None:
        with self.world.present():
            self.world.stop(run)

    def finish_s(self, run: Run) -> float | None:
        with self.world.present():
            return run.finish_s

    def remaining_s(self, run: Run) -> float:
        """The time until the job's present step ends, if no clock changes."""
        with self.world.present() as now_s:
            return run.step_ends_s - now_s if run.finish_s is None else 0.0

    def truth(self, index: int) -> Truth:
        with self.world.present() as now_s:
            return self.cards[index].truth(now_s)
