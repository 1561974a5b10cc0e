"""The only code that imposes a setting on a GPU: the journal first, then the driver.

A lever is one of the driver's controls, such as locked clocks or the power limit, and its position is the
value that it has. A claim is a lock on a file, which makes this the only process that changes the card. A
card is asleep while it is in deep idle, with its memory and SM clocks locked at their lowest.

A cap is a ceiling on the SM clock. The journal is the record on disk of each lever that dvfsd has moved, by
which it can be put back after a crash.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from msgspec.structs import replace

from dvfsd.actuator import levers
from dvfsd.actuator.journal import Entry, Journal, JournalError, Position
from dvfsd.actuator.owner import Lock, Owner, watch
from dvfsd.actuator.restore import undo_entries
from dvfsd.actuator.sleep import Sleep, watch_sleep
from dvfsd.base.errors import DvfsdError, Fault, GpuError
from dvfsd.gpu.protocol import Controls
from dvfsd.gpu.records import FULL_SPEED, Card, Lever, Setting
from dvfsd.sampler.records import Observation

CLOCK_LEVERS = (Lever.LOCKED_CLOCKS, Lever.APPLICATION_CLOCKS)
# A write that fails in one of these ways changed nothing, and would fail again.
REFUSALS = (Fault.NOT_SUPPORTED, Fault.NO_PERMISSION)


class ForeignLock(DvfsdError):
    """A cap was not set, since it would have erased a lock that the driver shows."""


class Actuator:
    """Sets and undoes one card's settings. One thread uses it, though any thread may close it."""

    def __init__(self, card: Card, controls: Controls, journal: Journal, lever: Lever) -> None:
        self.clock_changes = 0
        self.write_failures = 0
        self.refusals: dict[Lever, str] = {}
        self._card = card
        self._controls = controls
        self._journal = journal
        self._lever = lever
        # The journal's entries are kept here too, so that an undo works even if their files are gone.
        self._entries: dict[Lever, Entry] = {}
        self._failed_undos: set[Lever] = set()
        self._sleep = Sleep()  # No work has been seen yet, so deep idle is allowed.
        self._asleep = False  # The last setting was deep idle, whether or not its memory lock was made.
        # Somebody else's clock lock is noticed in two ways, since neither is enough alone. `_owner` infers it
        # from the clock readings, which works on any driver but takes seconds. `_foreign_lock` is the locked
        # range that the driver reports just before a write, which is immediate, but not sure to show a lock.
        self._owner = Owner()
        self._foreign_lock: Position | None = None
        self._claim: BinaryIO | None = None
        self._in_flight = threading.Lock()
        self._closed = False

    @property
    def setting(self) -> Setting:
        """What is in force, which may differ from what was asked for."""
        lock = self._applied(Lever.LOCKED_CLOCKS) if self._owner.lock is Lock.OURS else None
        clocks = lock or self._applied(Lever.APPLICATION_CLOCKS)
        limit, memory = self._applied(Lever.POWER_LIMIT), self._applied(Lever.MEMORY_LOCK)
        return Setting(
            cap_mhz=clocks[-1] if clocks else None,
            power_limit_w=limit[0] / 1000 if limit else None,
            memory_mhz=memory[-1] if memory else None,
        )

    @property
    def other_owner(self) -> str:
        """A clause that says how another program controls the clock, or an empty string if none does."""
        if lock := self._foreign_lock:
            return "something else has locked its clock between {} and {} MHz".format(*lock)
        return self._owner.problem

    @property
    def undo_pending(self) -> bool:
        return bool(self._failed_undos)

    @property
    def may_be_asleep(self) -> bool:
        return self._asleep or Lever.MEMORY_LOCK in self._entries

    @property
    def must_wake(self) -> bool:
        """Whether work has come to a card in deep idle. The next `apply` wakes it, whatever it is given."""
        return self.may_be_asleep and not self._sleep.is_allowed

    def watch(self, observation: Observation) -> None:
        """Take in an observation, to notice another owner of the clock, or work on a card in deep idle."""
        self._owner = watch(self._owner, self._card, observation)
        self._sleep = watch_sleep(self._sleep, self._card, observation)

    def switch(self, card: Card, lever: Lever) -> None:
        """Use this description of the card and this lever from the next `apply`. A power limit stays."""
        self._card, self._lever = card, lever

    def apply(self, setting: Setting) -> None:
        with self._call():
            if not self._closed:
                self._apply(setting)

    def wake(self) -> None:
        """From any thread, end deep idle on a card whose readings have stopped. A power limit stays."""
        if not self.may_be_asleep or not self._in_flight.acquire(blocking=False):
            return
        try:
            # Act as if work had just been seen, so that deep idle is refused until new readings show it idle.
            self._sleep = Sleep(idle_s=0.0)
            self._apply(Setting(power_limit_w=self.setting.power_limit_w))
        finally:
            self._in_flight.release()
            if self._closed:
                self.close()

    def mend_journal(self) -> None:
        """Write the claim and the entries again, if somebody has deleted their files.

        If that fails, lift the settings, since nothing could undo them after a crash.
        """
        uuid = self._card.uuid
        with self._call():
            try:
                if self._claim is not None and not self._journal.is_valid(self._claim, uuid):
                    stale, self._claim = self._claim, self._journal.claim(uuid)
                    stale.close()
                for entry in self._entries.values():
                    if not self._journal.has(entry):
                        self._journal.write(entry)
            except DvfsdError:
                with suppress(DvfsdError):
                    self._apply(FULL_SPEED)
                raise

    def close(self) -> None:
        """Undo everything and set nothing more. What cannot be undone is left to the journal."""
        self._closed = True
        if not self._in_flight.acquire(blocking=False):
            return
        try:
            self._apply(FULL_SPEED)
        finally:
            self._entries.clear()
            self._failed_undos.clear()
            self._release_claim()
            self._in_flight.release()

    def __enter__(self) -> "Actuator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Hold the lock for one call, and afterwards finish any `close` that came in the meantime."""
        try:
            with self._in_flight:
                yield
        finally:
            if self._closed:
                self.close()  # A close that found this call in flight has left the undoing to it.

    def _apply(self, setting: Setting) -> None:
        # The card has had work since deep idle was decided, so both of deep idle's clock locks are dropped.
        if setting.memory_mhz and not self._sleep.is_allowed:
            setting = Setting(power_limit_w=setting.power_limit_w)
        self._asleep = setting.memory_mhz is not None
        before_mhz = self.setting.cap_mhz
        try:
            if setting != FULL_SPEED:
                self._take_claim()
            # The memory lock slows work the most, so it is the first to be lifted and the last to be set.
            _do_all(
                partial(self._lift_memory_lock, wanted=self._asleep),
                partial(self._steer, Lever.POWER_LIMIT, setting.power_limit_w),
                partial(self._steer_clock, setting.cap_mhz),
            )
            if setting.memory_mhz:
                self._lock_memory(setting.memory_mhz)
        except DvfsdError as error:
            self.write_failures += not isinstance(error, ForeignLock)
            raise
        finally:
            self.clock_changes += self.setting.cap_mhz != before_mhz
            if setting == FULL_SPEED and not self._entries:
                self._release_claim()

    def _lift_memory_lock(self, *, wanted: bool) -> None:
        """Undo the memory lock unless deep idle still wants it. If another has replaced it, forget it."""
        if self._sleep.lock_is_replaced:
            self._forget(Lever.MEMORY_LOCK)
        elif not wanted or Lever.MEMORY_LOCK in self._failed_undos:
            self._undo(Lever.MEMORY_LOCK)

    def _lock_memory(self, memory_mhz: int) -> None:
        """Lock the memory clock for deep idle, unless that could erase or mask somebody else's lock.

        A card that refuses this lock can still use its other levers, so the refusal is recorded, not raised.
        """
        lever = Lever.MEMORY_LOCK
        if lever in self._entries or lever in self.refusals or self.other_owner:
            return
        if self.setting.cap_mhz is None:
            # The SM clock may be under somebody's lock. Slow memory pulls that clock down, which would hide
            # their lock from the check that keeps dvfsd from erasing it.
            return
        if not self._card.is_full_memory_clock(self._controls.memory_clock_mhz()):
            return  # The low clock may be somebody's lock, which dvfsd's would erase.
        try:
            self._steer(lever, memory_mhz)
        except DvfsdError:
            with suppress(DvfsdError):  # The write may have landed all the same.
                self._undo(lever)
            if lever not in self.refusals:
                raise

    def _follow_other_owner(self) -> None:
        """Forget a lock that another has replaced, and see if one that the driver showed is still there."""
        if self._owner.lock is Lock.THEIRS:
            self._forget(Lever.LOCKED_CLOCKS)
        if self._foreign_lock and not self._closed:
            self._foreign_lock = levers.foreign_lock(self._controls, self._card, None)

    def _steer_clock(self, cap_mhz: int | None) -> None:
        self._follow_other_owner()
        for lever in CLOCK_LEVERS:
            if lever is not self._lever:
                self._undo(lever)
        if self._lever not in CLOCK_LEVERS:
            if cap_mhz is not None:
                raise DvfsdError(f"GPU {self._card.index} has no lever for its clock. See `dvfsd doctor`.")
            return
        # A lock that may not be dvfsd's is left alone until `close`, which does reset it. Only a lock needs
        # this care, since the other levers can be read to see whose they are.
        if self._lever is Lever.LOCKED_CLOCKS and self._owner.lock is Lock.UNSURE and not self._closed:
            return
        # `problem` is set once another owner is confirmed, and lifts any cap. `suspect` only says that the
        # card ran slowly with no cap, as it would under a lock that a first cap would erase. Once dvfsd has
        # written a cap, such a lock is gone already, so holding back the next cap would protect nothing.
        is_first_cap = self._lever not in self._entries
        if self._owner.problem or (self._owner.suspect and is_first_cap):
            cap_mhz = None
        try:
            self._steer(self._lever, cap_mhz)
        except DvfsdError:
            if cap_mhz is not None:
                # The new cap failed. The old one is lifted, since it may be far too low for the work.
                with suppress(DvfsdError):
                    self._undo(self._lever)
            raise

    def _steer(self, lever: Lever, ceiling: float | None) -> None:
        """Move a lever to its highest position under a ceiling in MHz or watts. With None, undo it."""
        if ceiling is None:
            self._undo(lever)
            return
        if lever in self.refusals:
            raise DvfsdError(self.refusals[lever])
        position = levers.read(self._controls, lever)
        if lever in self._entries and not levers.is_ours(self._entries[lever], position):
            self._forget(lever)  # Somebody else has moved it, so their position is now the one to go back to.
        entry = self._entries.get(lever) or Entry(self._card.uuid, lever, found=position)
        target = levers.choose(self._card, lever, ceiling, entry.found)
        if target == entry.found:
            self._undo(lever)
        elif target != entry.applied or entry.pending is not None:
            # After a write of unknown outcome, a lever that can be read shows whether the write landed. If it
            # has left the position that was found, the reading is recorded as the applied position.
            moved = position not in (levers.UNLOCKED, entry.found)
            self._move(replace(entry, applied=position) if moved else entry, target)

    def _move(self, entry: Entry, target: Position) -> None:
        """Journal a new position, write it to the driver, and check that the driver took it."""
        lever = entry.lever
        if lever is Lever.LOCKED_CLOCKS:
            self._require_own_lock()
        first_write = lever not in self._entries
        self._record(replace(entry, pending=target))
        try:
            levers.move(self._controls, lever, target)
        except GpuError as error:
            if error.fault in REFUSALS:
                self.refusals[lever] = f"the lever {lever.value} was refused: {error}"
                if first_write:
                    self._forget(lever)
            raise
        self._failed_undos.discard(lever)
        # The driver may choose another position than the target. That one is recorded, or it would later be
        # taken for someone else's and never undone. A lock cannot be read, so it is taken to be on target.
        landed = levers.read(self._controls, lever) or target
        self._entries[lever] = replace(entry, applied=landed, pending=None if landed == target else target)
        with suppress(JournalError):  # The entry on file already covers the write.
            self._journal.write(self._entries[lever])
        if landed != target:
            raise DvfsdError(f"the driver accepted a new {lever.value} setting, but reports another")

    def _require_own_lock(self) -> None:
        """Raise ForeignLock if the driver shows a clock lock that is not dvfsd's."""
        entry = self._entries.get(Lever.LOCKED_CLOCKS)
        self._foreign_lock = levers.foreign_lock(self._controls, self._card, entry)
        if self._foreign_lock:
            self._forget(Lever.LOCKED_CLOCKS)
            index = self._card.index
            raise ForeignLock(
                f"GPU {index}: {self.other_owner}. "
                f"If that is not wanted, run `dvfsd restore --reset locked_clocks {index}`."
            )

    def _undo(self, lever: Lever) -> None:
        if lever not in self._entries:
            return
        try:
            levers.undo(self._controls, self._entries[lever])
        except GpuError:
            self._failed_undos.add(lever)
            # The undo may have landed all the same, so the next setting is written even if it is unchanged.
            entry = self._entries[lever]
            self._entries[lever] = replace(entry, pending=entry.pending or entry.applied)
            raise
        self._forget(lever)

    def _record(self, entry: Entry) -> None:
        self._journal.write(entry)
        self._entries[entry.lever] = entry

    def _forget(self, lever: Lever) -> None:
        """Drop a lever's journal entry, with no write to the card."""
        self._failed_undos.discard(lever)
        if entry := self._entries.pop(lever, None):
            self._journal.remove(entry)

    def _applied(self, lever: Lever) -> Position | None:
        entry = self._entries.get(lever)
        return entry.applied if entry else None

    def _take_claim(self) -> None:
        if self._claim is not None:
            return
        self._claim = self._journal.claim(self._card.uuid)
        try:
            # First undo what a dead process left, or its setting would be taken for the card's own.
            undo_entries(self._journal, self._card.uuid, self._controls)
        except DvfsdError:
            self._release_claim()
            raise

    def _release_claim(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None


def _do_all(first: Callable[[], None], *others: Callable[[], None]) -> None:
    """Run the steps in order, each of them even if an earlier one has raised."""
    try:
        first()
    finally:
        if others:
            _do_all(*others)
