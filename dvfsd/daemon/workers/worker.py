"""One GPU's thread. It makes all of that GPU's calls, so a call that hangs stops nothing else.

It polls the GPU at each tick, a moment that all workers share, and carries out the orders of the daemon's
loop. The exchange holds what passes between the two threads.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.daemon.timing import Bell, suspended_s
from dvfsd.daemon.workers.exchange import Exchange
from dvfsd.engine.engine import Condition
from dvfsd.engine.orders import HANDS_OFF
from dvfsd.engine.step import GpuStep
from dvfsd.gpu.protocol import Driver, Gpu
from dvfsd.gpu.records import Card, Counter
from dvfsd.jobs.records import Job
from dvfsd.sampler.records import Observation

log = logging.getLogger(__name__)

# A GPU with no usable reading for this long is down. That outlasts a slow call or a few bad readings, and
# still shows a bad card within 5 s.
SILENCE_S = 3.0
REOPEN_S = 2.0  # A lost GPU is opened again this often.
STALL_S = 5.0  # After this long without a cycle, the loop counts as stalled, and the worker lifts its cap.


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
        self.step: GpuStep | None = None
        self.bell = Bell()
        self.thread = threading.Thread(target=self._run, name=f"gpu-{index}", daemon=True)
        self._driver = driver
        self._identify = identify
        self._journal = journal
        self._exchange = exchange
        self._stopping = False
        self._error = ""
        self._answered_s = self._usable_s = time.monotonic()

    def stop(self) -> None:
        self._stopping = True
        self.bell.ring()

    def trouble(self, now_s: float) -> str:
        """Why the GPU counts as down, if it does."""
        if self._error:
            return self._error
        if self._exchange.awake_s(self._answered_s, now_s) > SILENCE_S:
            return "a call to the driver has hung. Look for an Xid in `dmesg`."
        if self._exchange.awake_s(self._usable_s, now_s) > SILENCE_S:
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
            self._close_step()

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
        step = self._step_for(gpu)
        self.card = gpu.card
        slept_s = suspended_s()
        tick_s = self._exchange.next_tick_s(time.monotonic())
        while not self._stopping:
            self.bell.wait(tick_s - time.monotonic())
            if (now_s := time.monotonic()) >= tick_s:
                slept_before_s, slept_s = slept_s, suspended_s()
                self._report(gpu.card, step.poll(now_s, slept_s - slept_before_s), tick_s)
                tick_s = self._exchange.next_tick_s(time.monotonic())
            self._write()

    def _report(self, card: Card, observation: Observation, tick_s: float) -> None:
        if _is_usable(card, observation):
            self._usable_s = observation.end_s
        self._answered_s, self._error = observation.end_s, ""
        self._exchange.report(self.index, observation, tick_s)

    def _write(self) -> None:
        """Undo any setting left over in the journal, carry out the latest orders, and report the result."""
        if (step := self.step) is None:
            return
        exchange, uuid, now_s = self._exchange, step.card.uuid, time.monotonic()
        step.clear_leftovers(uuid in exchange.orphans, now_s)
        orders = HANDS_OFF if self._stopping else exchange.orders.get(uuid, HANDS_OFF)
        # With a stalled loop nothing checks the slowdown, so only a power budget's limit is kept.
        step.obey(orders.unwatched() if now_s - exchange.cycled_s > STALL_S else orders, now_s)
        exchange.note_condition(uuid, step.condition)

    def _step_for(self, gpu: Gpu) -> GpuStep:
        """The object that polls this card and carries out its orders.

        It is kept when the same card is opened again, so that a failed read lifts no power limit.
        """
        if self.step and self.step.card.uuid == gpu.card.uuid:
            self.step.reopen(gpu)
            return self.step
        self._close_step()
        controls = partial(self._driver.controls, self.index)
        # The card's counts of clock changes and failed writes go on from where its last step left them.
        earlier = self._exchange.conditions.get(gpu.card.uuid, Condition())
        self.step = GpuStep(gpu, self._identify, controls, self._journal, time.monotonic, earlier)
        return self.step

    def _close_step(self) -> None:
        if step := self.step:
            step.close()
            self._exchange.note_condition(step.card.uuid, step.condition)


def _is_usable(card: Card, observation: Observation) -> bool:
    """Whether the observation has a utilization or, on a card without one (as under MIG), any reading."""
    if Counter.UTILIZATION in card.counters:
        return observation.busy_share is not None
    return (observation.power_w, observation.sm_mhz, observation.temp_c) != (None, None, None)
