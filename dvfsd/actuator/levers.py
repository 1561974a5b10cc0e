"""One interface to every lever: read its position, choose one, move to one, and undo.

A lever is one of the driver's controls. Its position is a tuple: (milliwatts,) for the power limit, (memory
MHz, SM MHz) for application clocks, and (lowest MHz, highest MHz) for a lock. The position `found` is where
the lever stood before dvfsd moved it, and a journal entry records that beside what dvfsd wrote.
"""

from collections.abc import Sequence
from contextlib import suppress

from dvfsd.actuator.journal import Entry, Position
from dvfsd.actuator.owner import shows_lock
from dvfsd.base.deadline import each_in_time
from dvfsd.base.errors import DvfsdError, Fault, GpuError
from dvfsd.gpu.protocol import Controls, ShowsClockRange
from dvfsd.gpu.records import Card, Lever

LOCKS = (Lever.LOCKED_CLOCKS, Lever.MEMORY_LOCK)
UNLOCKED: Position = ()
RANGE_DEADLINE_S = 0.5  # A card whose reads hang may still take the write that lifts its cap.


def read(controls: Controls, lever: Lever) -> Position:
    """Where a lever stands. No getter is sure to show a lock, so a lock always reads as UNLOCKED."""
    if lever is Lever.POWER_LIMIT:
        return (round(controls.power_limit_w() * 1000),)
    if lever is Lever.APPLICATION_CLOCKS:
        return controls.application_clocks_mhz()
    return UNLOCKED


def choose(card: Card, lever: Lever, ceiling: float, found: Position) -> Position:
    """The highest position under a ceiling in MHz or watts, else the lowest. Never above the one found."""
    if lever is Lever.POWER_LIMIT:
        if ceiling * 1000 >= found[0]:
            return found
        return min(found, (round(max(int(ceiling), card.min_power_limit_w or 0) * 1000),))
    if lever is Lever.APPLICATION_CLOCKS:
        if ceiling >= found[1]:
            return found
        # The default clock is no ceiling, since it lets the card boost.
        ceilings_mhz = [mhz for mhz in card.clocks_mhz if mhz != card.default_sm_mhz]
        return min(found, (found[0], _snap(ceiling, ceilings_mhz)))
    if lever is Lever.MEMORY_LOCK:
        return (int(ceiling), int(ceiling))
    # A clock lock starts at the lowest clock, so that it acts only as a ceiling.
    return (card.clocks_mhz[0], _snap(ceiling, card.clocks_mhz))


def _snap(ceiling_mhz: float, clocks_mhz: Sequence[int]) -> int:
    """The highest of these ascending clocks that is within the ceiling, or else the lowest."""
    return max((mhz for mhz in clocks_mhz if mhz <= ceiling_mhz), default=clocks_mhz[0])


def move(controls: Controls, lever: Lever, position: Position) -> None:
    if lever is Lever.POWER_LIMIT:
        controls.set_power_limit(position[0] / 1000)
    elif lever is Lever.APPLICATION_CLOCKS:
        controls.set_application_clocks(*position)
    elif lever is Lever.MEMORY_LOCK and position == UNLOCKED:
        controls.unlock_memory()  # A lock at the top clock would not do: it has slowed an RTX 5090 by 16%.
    elif lever is Lever.MEMORY_LOCK:
        controls.lock_memory(*position)
    elif position == UNLOCKED:
        controls.unlock_clocks()
    else:
        controls.lock_clocks(*position)


def is_ours(entry: Entry, position: Position) -> bool:
    """Whether a lever stands where dvfsd put it, as far as that can be known."""
    if entry.lever in LOCKS:
        return True
    if entry.applied is None and entry.pending is None:
        return position[-1] < entry.found[-1]  # The record is lost, but dvfsd only ever lowers.
    return position in (entry.applied, entry.pending)


def foreign_lock(controls: Controls, card: Card, entry: Entry | None) -> Position | None:
    """The lock that the driver shows, if it cannot be the one in this entry."""
    shown = _shown_range(controls)
    if shown is None:
        return None
    return shown if (_has_replaced(entry, shown) if entry else shows_lock(card, *shown)) else None


def _shown_range(controls: Controls) -> tuple[int, int] | None:
    with suppress(GpuError):
        return controls.clock_range_mhz() if isinstance(controls, ShowsClockRange) else None
    return None


def _has_replaced(entry: Entry, shown: tuple[int, int] | None) -> bool:
    """Whether the clock range that the driver shows proves that another lock has replaced dvfsd's.

    Only a minimum above dvfsd's cap proves that, and without proof the reset must still be made. Nothing
    proves it of a lock at the lowest clock, as in deep idle, since a card's own minimum may lie above that.
    """
    caps_mhz = [lock[-1] for lock in (entry.applied, entry.pending) if lock and lock[0] < lock[-1]]
    return bool(shown and caps_mhz and shown[0] > max(caps_mhz))


def undo(controls: Controls, entry: Entry) -> None:
    """Put a lever back as it was found, unless someone else has moved it since."""
    if entry.lever is Lever.LOCKED_CLOCKS and isinstance(controls, ShowsClockRange):
        [shown] = each_in_time([controls.clock_range_mhz], RANGE_DEADLINE_S)
        if not isinstance(shown, DvfsdError) and _has_replaced(entry, shown):
            return
    try:
        if is_ours(entry, read(controls, entry.lever)):
            move(controls, entry.lever, entry.found)
    except GpuError as error:
        # A card without this lever can never be restored, and needs no restoring if no write took.
        lacks_lever = error.fault is Fault.NOT_SUPPORTED
        write_was_only_tried = entry.pending is not None and entry.applied is None
        if not (lacks_lever and write_was_only_tried):
            raise
