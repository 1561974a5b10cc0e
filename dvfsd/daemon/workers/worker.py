"""One GPU's thread. It makes all of that GPU's calls, so a call that hangs stops nothing else."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import partial

from dvfsd.actuator.journal import Journal
from dvfsd.daemon.timing import Bell, next_tick_s, suspended_s
from dvfsd.daemon.workers.writer import HANDS_OFF, Orders, Writer
from dvfsd.engine.engine import Condition
from dvfsd.errors import DvfsdError
from dvfsd.gpu.protocol import Driver
from dvfsd.records import Card, Counter, Job, Observation
from dvfsd.sampler.sampler import POLL_S, Sampler

log = logging.getLogger(__name__)

SILENCE_S = 3.0  # Rides out a slow call or a few bad readings, and still shows a bad card within 5 s.
REOPEN_S = 2.0  # A lost GPU is tried this often.
STALL_S = 5.0  # After this long without a cycle, nobody is watching over the caps.
MAX_UNREAD = 4096  # Observations kept for a loop that has stalled: 12 s of 64 GPUs.


@dataclass
class Exchange:
    """What the loop and the workers share. Each access is one atomic step, so neither waits for a lock."""

    loop_bell: Bell
    observations: deque[Observation] = field(default_factory=partial(deque, maxlen=MAX_UNREAD))
    conditions: dict[str, Condition] = field(default_factory=dict)
    orders: dict[str, Orders] = field(default_factory=dict)
    orphans: Set[str] = frozenset()  # GPUs with journal entries that no actuator answers for.
    cycled_s: float = field(default_factory=time.monotonic)
    pause: tuple[float, float] = (0.0, 0.0)  # The start and end of the last time that the loop stood still.
    poll_s: float = POLL_S
    tick_s: float = 0.0
    awaited: set[int] = field(default_factory=set)  # The workers that have yet to poll for that tick.

    def awake_s(self, since_s: float, now_s: float) -> float:
        """The time since then, less the pause, in which a stopped process could not hear from any GPU."""
        start_s, end_s = self.pause
        return now_s - since_s - max(end_s - max(start_s, since_s), 0.0)

    def polled(self, index: int, tick_s: float) -> None:
        if tick_s == self.tick_s and index in self.awaited:
            self.awaited.discard(index)
            if not self.awaited:
                self.loop_bell.ring()


class Worker:
    def __init__(
        self,
        index: int,
        driver: Driver,
        identify: Callable[[int], Job | None],
        journal: Journal,
        exchange: Exchange,
    ) -> None:
        self.index = index
        self.card: Card | None = None
        self.writer: Writer | None = None
        self.bell = Bell()
        self.thread = threading.Thread(target=self._run, name=f"gpu-{index}", daemon=True)
        self._driver = driver
        self._identify = identify
        self._journal = journal
        self._exchange = exchange
        self._stopping = False
        self._error = ""
        self._answered_s = self._believed_s = time.monotonic()

    def stop(self) -> None:
        self._stopping = True
        self.bell.ring()

    def trouble(self, now_s: float) -> str:
        """Why the GPU counts as down, if it does."""
        if self._error:
            return self._error
        if self._exchange.awake_s(self._answered_s, now_s) > SILENCE_S:
            return "a call to the driver has hung. Look for an Xid in `dmesg`."
        if self._exchange.awake_s(self._believed_s, now_s) > SILENCE_S:
            return "its readings are missing or impossible. Compare them with `nvidia-smi`."
        return ""

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._attempt(self._serve)
                if not self._stopping:
                    self.bell.wait(REOPEN_S)
                    self._attempt(self._write)  # A card that cannot be read may still let its cap go.
        finally:
            self._close_writer()

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except DvfsdError as error:
            self._error = str(error)
        except Exception as error:  # A bug that one card's readings trip must cost only that card.
            if self._error != (problem := f"dvfsd failed on it with {error!r}. Please report this."):
                log.exception("GPU %d: internal error", self.index)
            self._error = problem

    def _serve(self) -> None:
        """Poll on every tick, and obey new orders as soon as the bell tells of them."""
        gpu = self._driver.open(self.index)
        sampler, writer = Sampler(gpu, self._identify), self._writer_for(gpu.card)
        self.card = gpu.card
        slept_s = suspended_s()
        tick_s = next_tick_s(time.monotonic(), self._exchange.poll_s)
        while not self._stopping:
            self.bell.wait(tick_s - time.monotonic())
            if (now_s := time.monotonic()) >= tick_s:
                slept_before_s, slept_s = slept_s, suspended_s()
                observation = sampler.poll(now_s, writer.setting, writer.set_at_s, slept_s - slept_before_s)
                writer.watch(observation)
                self._report(gpu.card, observation, tick_s)
                tick_s = next_tick_s(time.monotonic(), self._exchange.poll_s)
            self._write()

    def _report(self, card: Card, observation: Observation, tick_s: float) -> None:
        if _believable(card, observation):
            self._believed_s = observation.end_s
        self._answered_s, self._error = observation.end_s, ""
        self._exchange.observations.append(observation)
        self._exchange.polled(self.index, tick_s)

    def _write(self) -> None:
        if (writer := self.writer) is None:
            return
        exchange, uuid, now_s = self._exchange, writer.card.uuid, time.monotonic()
        writer.clear_leftovers(uuid in exchange.orphans, now_s)
        orders = HANDS_OFF if self._stopping else exchange.orders.get(uuid, HANDS_OFF)
        writer.obey(orders.unwatched() if now_s - exchange.cycled_s > STALL_S else orders, now_s)
        exchange.conditions[uuid] = writer.condition

    def _writer_for(self, card: Card) -> Writer:
        """One writer outlasts a card's lapses, so that a failed read does not lift a power budget."""
        if self.writer is None or self.writer.card.uuid != card.uuid:
            self._close_writer()
            earlier = self._exchange.conditions.get(card.uuid, Condition())
            self.writer = Writer(card, partial(self._driver.controls, self.index), self._journal, earlier)
        self.writer.card = card
        return self.writer

    def _close_writer(self) -> None:
        if writer := self.writer:
            writer.close()
            self._exchange.conditions[writer.card.uuid] = writer.condition


def _believable(card: Card, observation: Observation) -> bool:
    """Everything rests on utilization. A card without it, as under MIG, is judged by what it has."""
    if Counter.UTILIZATION in card.counters:
        return observation.busy_share is not None
    return (observation.power_w, observation.sm_mhz, observation.temp_c) != (None, None, None)
