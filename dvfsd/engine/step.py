"""One GPU's step: observe the card, then carry out its orders.

The daemon's workers take it in real time, and the stepper in simulated time. A step opens the card's controls
only when its orders name a lever, or when the journal holds a setting that must be undone.

A lever is the driver's control that sets a cap. The journal is the record on disk of every setting in force,
by which they can be undone after a crash. A claim is a file lock that lets only one process change a card.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from dvfsd.actuator.actuator import Actuator, ForeignLock
from dvfsd.actuator.journal import CardBusy, Journal
from dvfsd.actuator.restore import restore_card
from dvfsd.base.errors import DvfsdError
from dvfsd.engine.engine import Condition
from dvfsd.engine.orders import HANDS_OFF, Orders
from dvfsd.gpu.protocol import Controls, Gpu
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting
from dvfsd.jobs.records import Job
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import Sampler

# A failed write is retried this often: soon enough for an undo, but without pestering a sick driver.
RETRY_S = 2.0
# Unchanged orders are applied again this often, which writes only if someone else has moved the lever.
RECHECK_S = 1.0
BORROWED = "another dvfsd command, such as `calibrate`, is changing its settings"


class GpuStep:
    def __init__(
        self,
        gpu: Gpu,
        identify: Callable[[int], Job | None],
        controls: Callable[[], Controls],
        journal: Journal,
        clock_s: Callable[[], float],
        earlier: Condition,
    ) -> None:
        """`earlier` is the condition before the driver was last closed. Its counts go on from there."""
        self.tried = HANDS_OFF  # The last orders that were carried out, or that failed.
        self.card = gpu.card
        self._identify = identify
        self._sampler = Sampler(gpu, identify)
        self._clock_s = clock_s
        self._set_at_s: float | None = None  # When the setting in force last changed.
        self._controls = controls
        self._journal = journal
        self._actuator: Actuator | None = None
        # A command that began before this daemon, and so could not ask for the card, is using it.
        self._borrowed = False
        self._retry_s = self._restore_retry_s = -math.inf
        self._problem = self._restore_problem = ""
        self._has_leftovers = False  # `clear_leftovers` has begun an undo, which has not yet succeeded.
        self._clock_changes = earlier.clock_changes
        self._write_failures = earlier.write_failures

    @property
    def setting(self) -> Setting:
        return self._actuator.setting if self._actuator else FULL_SPEED

    @property
    def undo_pending(self) -> bool:
        actuator = self._actuator
        return self._has_leftovers or (actuator is not None and actuator.undo_pending)

    @property
    def condition(self) -> Condition:
        actuator = self._actuator
        refusals = actuator.refusals if actuator else {}
        # A card that refuses the memory lock is tuned as well as before, so that is no problem.
        problems = (why for lever, why in refusals.items() if lever is not Lever.MEMORY_LOCK)
        return Condition(
            write_problem=self._restore_problem or next(problems, self._problem),
            refused=frozenset(refusals),
            other_owner=BORROWED if self._borrowed else actuator.other_owner if actuator else "",
            clock_changes=self._clock_changes + (actuator.clock_changes if actuator else 0),
            write_failures=self._write_failures + (actuator.write_failures if actuator else 0),
        )

    def reopen(self, gpu: Gpu) -> None:
        """Sample afresh, now that the same card has been opened again. Its setting stays in force."""
        self.card, self._sampler = gpu.card, Sampler(gpu, self._identify)

    def poll(self, now_s: float, suspended_s: float = 0.0) -> Observation:
        """`suspended_s` is how long the node has slept since the last poll."""
        observation = self._sampler.poll(now_s, self.setting, self._set_at_s, suspended_s)
        if self._actuator:
            self._actuator.watch(observation)
        return observation

    def obey(self, orders: Orders, now_s: float) -> None:
        """Carry out the orders. A failure raises nothing: it shows in `condition`, and is retried later."""
        # Unchanged orders wait for their next retry. Orders to leave the card alone need no retry, unless a
        # command has borrowed the card and its return must be noticed. Nothing waits if work has come to a
        # card in deep idle, whose memory and SM clocks are locked at their lowest.
        needs_no_retry = orders.lever is None and not self._borrowed
        done = orders == self.tried and (now_s < self._retry_s or needs_no_retry)
        if done and not (self._actuator and self._actuator.must_wake):
            return
        before = self.setting
        try:
            self._borrowed = self._borrowed and self._journal.is_claimed(self.card.uuid)
            if orders.lever is None or self._borrowed:
                self.close()
            else:
                actuator = self._actuator_for(orders.lever)
                if orders.reloads != self.tried.reloads:
                    actuator.refusals.clear()
                actuator.mend_journal()
                with suppress(ForeignLock):  # No write has failed, and the condition names the other owner.
                    actuator.apply(orders.setting)
        except CardBusy:
            self._borrowed, self._problem, self._retry_s = True, "", now_s + RECHECK_S
        except DvfsdError as error:
            self._problem, self._retry_s = str(error), now_s + RETRY_S
        else:
            self._problem, self._retry_s = "", now_s + RECHECK_S
        self.tried = orders
        if self.setting != before:
            self._set_at_s = self._clock_s()  # Read afresh, since a write to the driver takes time.

    def clear_leftovers(self, any_left: bool, now_s: float) -> None:
        """Undo what an earlier run, a failed undo or a dead `calibrate` left, whatever the mode.

        `any_left` says whether the journal has such entries for this card. It may be false while an attempt
        holds the card's claim, so an undo that has begun is retried until it succeeds.
        """
        # While the actuator has a setting in force, the entries are its own and must stay. They only look
        # left over if somebody has deleted the file of its claim.
        if self.setting != FULL_SPEED:
            self._has_leftovers, self._restore_problem = False, ""
        elif (any_left or self._has_leftovers) and now_s >= self._restore_retry_s:
            self._has_leftovers, self._restore_retry_s = True, now_s + RETRY_S
            try:
                with suppress(CardBusy):  # Whoever has claimed it undoes them first.
                    restore_card(self._journal, self.card.uuid, self._controls())
                self._has_leftovers, self._restore_problem = False, ""
            except DvfsdError as error:
                self._restore_problem = f"a setting could not be undone yet: {error}"

    def close(self) -> None:
        """Give up the controls. What cannot be undone stays in the journal for `clear_leftovers`."""
        if actuator := self._actuator:
            self.restore()
            self._actuator = None
            self._clock_changes += actuator.clock_changes
            self._write_failures += actuator.write_failures

    def restore(self) -> None:
        """Undo and set nothing more. It may be called from another thread."""
        if actuator := self._actuator:
            with suppress(DvfsdError):
                actuator.close()

    def wake(self) -> None:
        """End deep idle. Like `restore`, and no other method, it may be called from another thread."""
        if actuator := self._actuator:
            with suppress(DvfsdError):
                actuator.wake()

    def _actuator_for(self, lever: Lever) -> Actuator:
        """Keep the actuator when the lever changes. Closing it would also lift any power limit it has set."""
        if self._actuator is None:
            self._actuator = Actuator(self.card, self._controls(), self._journal, lever)
        self._actuator.switch(self.card, lever)
        return self._actuator
