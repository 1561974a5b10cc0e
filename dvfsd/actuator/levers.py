"""The three levers behind one shape: read a position, choose one, move to one, and undo."""

from collections.abc import Sequence

from dvfsd.actuator.journal import Entry, Position
from dvfsd.errors import Fault, GpuError
from dvfsd.gpu.protocol import Controls
from dvfsd.records import Card, Lever

UNLOCKED: Position = ()


def read(controls: Controls, lever: Lever) -> Position:
    """Where a lever stands. A lock cannot be read back, so there is taken to be none."""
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
    return (card.clocks_mhz[0], _snap(ceiling, card.clocks_mhz))


def _snap(ceiling_mhz: float, clocks_mhz: Sequence[int]) -> int:
    return max((mhz for mhz in clocks_mhz if mhz <= ceiling_mhz), default=clocks_mhz[0])


def move(controls: Controls, lever: Lever, position: Position) -> None:
    if lever is Lever.POWER_LIMIT:
        controls.set_power_limit(position[0] / 1000)
    elif lever is Lever.APPLICATION_CLOCKS:
        controls.set_application_clocks(*position)
    elif position == UNLOCKED:
        controls.unlock_clocks()
    else:
        controls.lock_clocks(*position)


def is_ours(entry: Entry, position: Position) -> bool:
    """Whether a lever stands where dvfsd put it, as far as that can be known."""
    if entry.lever is Lever.LOCKED_CLOCKS:
        return True
    if entry.applied is None and entry.pending is None:
        return position[-1] < entry.found[-1]  # The record is lost, but dvfsd only ever lowers.
    return position in (entry.applied, entry.pending)


def undo(controls: Controls, entry: Entry) -> None:
    """Put a lever back as it was found, unless someone else has moved it since."""
    try:
        if is_ours(entry, read(controls, entry.lever)):
            move(controls, entry.lever, entry.found)
    except GpuError as error:
        # A card without this lever can never be restored, and needs no restoring if no write took.
        if error.fault is not Fault.NOT_SUPPORTED or entry.applied is not None or entry.pending is None:
            raise
