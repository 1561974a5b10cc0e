"""The loop: take the workers' observations, step the engine, hand out orders.

It alone touches the engine. Other threads post events to it, and it waits for none of them.

The engine makes every decision, and one pass of it is a cycle. A worker is the thread that polls one GPU and
carries out its orders. A hold is a demand that GPUs run at full speed. One kind of hold detaches the daemon,
which then closes the driver. Another lends a GPU to a command, and that GPU gets no orders.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.config.load import config_hash
from dvfsd.config.schema import Config
from dvfsd.daemon.early_holds import resolved
from dvfsd.daemon.timing import Clock
from dvfsd.daemon.workers.pool import WorkerPool
from dvfsd.daemon.workers.worker import SILENCE_S, Worker
from dvfsd.engine.engine import Condition, Engine, ProfileSource
from dvfsd.engine.holds import Hold
from dvfsd.engine.orders import orders_for
from dvfsd.engine.snapshot import Health, Snapshot
from dvfsd.gpu.records import Card
from dvfsd.ledger.records import HistoryLosses
from dvfsd.policy.records import Decision
from dvfsd.servers.scrapers import Scrapers

log = logging.getLogger(__name__)

T = TypeVar("T")

# A cycle waits this long for a slow poll, since reading PCIe throughput blocks for 42 ms. New work may take
# 200 ms to show in utilization and 200 ms more to be polled, so with this an idle cap is still lifted within
# 0.5 s.
GRACE_S = 0.07
ASK_TIMEOUT_S = 3.0  # The loop answers at once, unless it has stalled.
# After these times, a reader makes do with the snapshot of a second or so ago. A scrape must be quick, while
# a command must show what the last command did, even on a node whose cores are all busy.
SCRAPE_PATIENCE_S = 0.04
COMMAND_PATIENCE_S = 1.0

_NO_CONDITION_YET = Condition()


class Loop:
    def __init__(self, engine: Engine, pool: WorkerPool, scrapers: Scrapers) -> None:
        self.engine = engine
        self.pool = pool
        self.reload_problem = ""  # Why the last reload was refused.
        self.holds: tuple[Hold, ...] = ()
        self._scrapers = scrapers
        self._started = False
        self._reloads = 0
        # The part of the daemon's health that other threads report to the loop.
        self._noted = Health(config_hash=config_hash(engine.config))
        self._clock = Clock()
        self.now = self._clock.now()
        self._exchange = pool.exchange
        self._events: deque[Callable[[], None]] = deque()
        self._cards: dict[str, Card] = {}
        self._snapshot = Snapshot(self.now.wall_s, health=self._noted)
        self._detached = False  # This is as of the last cycle, so that a snapshot agrees with itself.
        self._lag_s = 0.0
        self._cycles = 0

    def publish(self) -> Snapshot:
        """On the loop's thread, return a snapshot of the last cycle.

        Most cycles have no reader, so a snapshot is built only when it is asked for.
        """
        if self._snapshot.health.cycles != self._cycles:
            self._snapshot = self.engine.snapshot(self._health())
        return self._snapshot

    def latest(self, patience_s: float = COMMAND_PATIENCE_S) -> Snapshot:
        """From another thread, return the newest snapshot that can be had in this time.

        If the loop has stalled, its GPUs are marked as down, so that they do not go on looking well.
        """
        if time.monotonic() - self._exchange.cycled_s > SILENCE_S:
            time.sleep(GRACE_S)  # If the whole process was stopped, the loop is waking just now too.
        if (age_s := time.monotonic() - self._exchange.cycled_s) > SILENCE_S:
            old = self._snapshot
            gpus = tuple(replace(gpu, up=False, problem="the daemon's loop has stalled.") for gpu in old.gpus)
            return replace(old, gpus=gpus, health=replace(old.health, loop_lag_s=age_s, stalled=True))
        if self._snapshot.health.cycles != self._cycles:
            with suppress(DvfsdError):
                self.ask(self.publish, patience_s)
        return self._snapshot

    def latest_for_scrape(self) -> Snapshot:
        return self.latest(SCRAPE_PATIENCE_S)

    def post(self, event: Callable[[], None]) -> None:
        """From any thread, have the loop run this between two cycles."""
        self._events.append(event)
        self._exchange.loop_bell.ring()

    def ask(self, question: Callable[[], T], timeout_s: float | None = ASK_TIMEOUT_S) -> T:
        """From another thread, have the loop run this, and wait for its result. A timeout cancels nothing."""
        outcome: SimpleQueue[T | DvfsdError] = SimpleQueue()

        def event() -> None:
            try:
                outcome.put(question())
            except DvfsdError as error:
                outcome.put(error)

        self.post(event)
        try:
            answer = outcome.get(timeout=timeout_s)
        except Empty:
            raise DvfsdError(
                "the daemon's loop has stalled or is stopping, and will do this if it recovers. See its log."
            ) from None
        if isinstance(answer, DvfsdError):
            raise answer
        return answer

    def change(self, action: Callable[[], T], timeout_s: float | None = ASK_TIMEOUT_S) -> T:
        """Do as `ask` does, and then run a cycle, so that the workers have their new orders on return."""

        def act_and_cycle() -> T:
            result = action()
            self._cycle()
            self.publish()
            return result

        return self.ask(act_and_cycle, timeout_s)

    def start(self) -> None:
        """Begin giving orders. Until then nothing is set, since the daemon's start may yet be refused."""
        self._started = True

    def adopt(self, config: Config, profiles: ProfileSource, digest: str) -> None:
        self.engine.configure(config, profiles)
        self._reloads, self.reload_problem = self._reloads + 1, ""
        self._noted = replace(self._noted, config_hash=digest, config_valid=True)

    def note_refused_reload(self, why: str) -> None:
        self.reload_problem = why
        self._noted = replace(self._noted, config_valid=False)

    def note_history(self, problem: str, losses: HistoryLosses) -> None:
        losses += self.engine.ledger.losses
        self._noted = replace(self._noted, history_problem=problem, history_losses=losses)

    def note_pods(self, problem: str) -> None:
        self._noted = replace(self._noted, pods_problem=problem)

    def note_lost_record(self) -> None:
        self._noted = replace(self._noted, lost_job_records=self._noted.lost_job_records + 1)

    def set_holds(self, holds: tuple[Hold, ...]) -> None:
        self.holds = tuple(resolved(hold, self.engine.cards) for hold in holds)
        self.engine.set_holds(self.holds)
        self.pool.want_detached(any(hold.detach for hold in holds))

    def turn(self) -> None:
        """Sleep until there is something to do, and do it. The sleep ends `GRACE_S` after the next poll."""
        exchange = self._exchange
        due_s = exchange.tick_s
        exchange.loop_bell.wait(due_s + GRACE_S - time.monotonic())
        while self._events:
            self._events.popleft()()
        # A cycle runs once every worker that is well has polled, or else when the grace period is over.
        if time.monotonic() >= due_s + (GRACE_S if exchange.awaited else 0):
            self._lag_s = time.monotonic() - due_s
            self._cycle()
            now_s = self.now.monotonic_s
            well = [worker.index for worker in self.pool.workers if not worker.trouble(now_s)]
            exchange.await_tick(well, self.now, self.engine.poll_s)

    def _cycle(self) -> None:
        self._detached = self.pool.detached
        exchange, workers = self._exchange, self.pool.workers
        observations = exchange.take_observations()
        self.now = self._clock.now()
        exchange.begin_cycle(self.now.monotonic_s)
        self._drop_lapsed_holds()
        self._note_conditions(workers)
        self._scrapers.follow(self.engine.servers, self.engine.server_demands)
        of_known_cards = [each for each in observations if each.uuid in self._cards]
        decisions = self.engine.cycle(of_known_cards, self.now, self._scrapers.take())
        exchange.end_cycle(self.now.monotonic_s)
        self._give_orders(workers, decisions)
        self._cycles += 1

    def _drop_lapsed_holds(self) -> None:
        if lapsed := [hold for hold in self.holds if hold.lapsed(self.now.monotonic_s)]:
            log.info("the hold on %s has ended", ", ".join(hold.target(self.engine.cards) for hold in lapsed))
            self.set_holds(tuple(hold for hold in self.holds if hold not in lapsed))

    def _note_conditions(self, workers: tuple[Worker, ...]) -> None:
        """Add each new card to the engine, and tell it which cards are down and how their writes fare."""
        troubles = {}
        for worker in workers:
            if (card := worker.card) and worker.thread.is_alive():
                if card != self._cards.get(card.uuid):
                    self._admit(card)
                troubles[card.uuid] = worker.trouble(self.now.monotonic_s)
        absent = "detached from the driver until `dvfsd resume`." if self._detached else "it is not open."
        for uuid in self._cards:
            condition = self._exchange.conditions.get(uuid, _NO_CONDITION_YET)
            down = troubles.get(uuid, absent)
            self.engine.set_condition(uuid, replace(condition, down=down) if down else condition)

    def _admit(self, card: Card) -> None:
        """Add a card to the engine. Any other card at its index has been removed, or has moved to another."""
        for other in [each for each in self._cards.values() if each.index == card.index]:
            if other.uuid != card.uuid:
                del self._cards[other.uuid]
                self.engine.remove(other.uuid)
        self._cards[card.uuid] = card
        self.engine.add(card)
        self.set_holds(self.holds)  # One of them may have named this card before it answered.

    def _give_orders(self, workers: tuple[Worker, ...], decisions: dict[str, Decision]) -> None:
        before = self._exchange.orders
        orders = {
            uuid: each
            for uuid, each in orders_for(self.engine, decisions, self._reloads).items()
            if self._started and not any(hold.lend and hold.covers(uuid) for hold in self.holds)
        }
        if orders != before:
            self._exchange.give(orders)
            for worker in workers:
                if (card := worker.card) and orders.get(card.uuid) != before.get(card.uuid):
                    worker.bell.ring()

    def _health(self) -> Health:
        pool, workers, now_s = self.pool, self.pool.workers, self.now.monotonic_s
        opening = (
            "" if workers or pool.detached or self._detached else "the NVIDIA driver has not answered yet."
        )
        # A restore is pending where a worker's undo failed, and on each orphan, which is a GPU with settings
        # that no live process answers for. Orphans are read first, since one that a worker takes up is then
        # sure to be in one of the two sets.
        orphans = self._exchange.orphans
        undoing = {step.card.uuid for worker in workers if (step := worker.step) and step.undo_pending}
        known = {card.index for card in self._cards.values()}
        return replace(
            self._noted,
            driver_problem=pool.problem or opening,
            detached=self._detached,
            loop_lag_s=self._lag_s,
            cycles=self._cycles,
            pending_restores=len(orphans | undoing),
            unopened_gpus={
                w.index: why for w in workers if w.index not in known and (why := w.trouble(now_s))
            },
        )
