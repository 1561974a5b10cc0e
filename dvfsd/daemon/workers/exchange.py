"""What the loop and the workers share. Each access is one atomic step, so neither waits for a lock.

Each worker polls one GPU. A tick is a moment at which all of them poll, and the last to report rings the bell
that wakes the loop. The loop then runs a cycle, which gives each GPU its orders. A GPU's condition is what
its worker knows of failed writes and of other programs that set its clock.

Times here are monotonic, but ticks are aligned to the wall clock, so that a job's nodes poll together. The
wall clock's lead is that clock minus the monotonic one.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Set

from dvfsd.base.instant import Instant
from dvfsd.daemon.timing import Bell, next_tick_s
from dvfsd.engine.engine import Condition
from dvfsd.engine.orders import Orders
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import POLL_S, SLOW_POLL_S

MAX_UNREAD = 4096  # This many observations, which is 12 s of 64 GPUs, are kept for a stalled loop.
CLOCK_STEP_S = 0.02  # A smaller change in the lead is only the delay between reading the two clocks.
PAUSE_S = 2 * SLOW_POLL_S  # Cycles are further apart than this only when the loop could not run.


class Exchange:
    def __init__(self, loop_bell: Bell) -> None:
        self.loop_bell = loop_bell
        self.conditions: dict[str, Condition] = {}
        self.orders: Mapping[str, Orders] = {}
        self.orphans: Set[str] = frozenset()  # GPUs with journal entries that no live actuator owns.
        self.cycled_s = time.monotonic()
        self._tick_terms = POLL_S, 0.0  # The time between polls, and the wall clock's lead.
        self.tick_s = self.next_tick_s(self.cycled_s)
        self.awaited: set[int] = set()  # The workers that have yet to poll for that tick.
        self._observations: deque[Observation] = deque(maxlen=MAX_UNREAD)
        self._pause = (0.0, 0.0)  # The start and end of the last time that the loop stood still.

    def awake_s(self, since_s: float, now_s: float) -> float:
        """The time since then, not counting the last pause, since a stopped process hears from no GPU."""
        start_s, end_s = self._pause
        return now_s - since_s - max(end_s - max(start_s, since_s), 0.0)

    def next_tick_s(self, now_s: float) -> float:
        return next_tick_s(now_s, *self._tick_terms)

    # The loop's side.

    def take_observations(self) -> list[Observation]:
        return [self._observations.popleft() for _ in range(len(self._observations))]

    def begin_cycle(self, now_s: float) -> None:
        if now_s - self.cycled_s > PAUSE_S:
            self._pause = (self.cycled_s, now_s)

    def end_cycle(self, now_s: float) -> None:
        self.cycled_s = now_s

    def give(self, orders: Mapping[str, Orders]) -> None:
        self.orders = orders

    def await_tick(self, indices: Iterable[int], now: Instant, poll_s: float) -> None:
        """Have the bell ring once these workers have all polled for the next tick."""
        ahead_s, before_s = now.wall_s - now.monotonic_s, self._tick_terms[1]
        # The wall clock's lead is kept unless that clock has stepped, so that the loop and every worker
        # compute exactly the same `tick_s`, which `report` compares.
        self._tick_terms = poll_s, ahead_s if abs(ahead_s - before_s) > CLOCK_STEP_S else before_s
        self.awaited = set(indices)
        self.tick_s = self.next_tick_s(now.monotonic_s)

    # The workers' side.

    def report(self, index: int, observation: Observation, tick_s: float) -> None:
        self._observations.append(observation)
        if tick_s == self.tick_s and index in self.awaited:
            self.awaited.discard(index)
            if not self.awaited:
                self.loop_bell.ring()

    def note_condition(self, uuid: str, condition: Condition) -> None:
        self.conditions[uuid] = condition

    def note_orphans(self, uuids: Set[str]) -> None:
        self.orphans = uuids
