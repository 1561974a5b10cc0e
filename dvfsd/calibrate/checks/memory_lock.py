"""The self-test's trial of deep idle's memory lock. Only a memory clock that stays low is a failure.

Deep idle locks an idle card's memory and SM clocks at their lowest. A card that refuses or ignores the lock
only lacks that feature. The actuator applies settings and undoes them on exit, and first records each in the
journal, so that it can be undone after a crash.
"""

from collections.abc import Callable

from msgspec.structs import replace

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.measuring import polls
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.rig import Rig
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting

FOLLOW_S = 6.0  # The memory clock must follow a lock in this time, which is what the SM clock is given.


def check_memory_lock(rig: Rig, gpu: Gpu, journal: Journal, pin_mhz: int | None = None) -> str:
    """Lower the memory clock, see it come back, and say what happened. A card with no such lock gets "".

    The memory of an empty card rests at its lowest clock, where no lock would show. So a card with no load
    has its SM clock pinned at `pin_mhz`, which should keep it from resting.
    """
    # A lock runs from the card's lowest clock to the cap, so a card that lists one clock is pinned there.
    card = replace(gpu.card, clocks_mhz=(pin_mhz,)) if pin_mhz else gpu.card
    if not card.memory_range_mhz:
        return ""
    lowest_mhz = card.memory_range_mhz[0]
    awake = Setting(cap_mhz=pin_mhz) if pin_mhz else FULL_SPEED

    def wait_s(condition: Callable[[int], bool]) -> float | None:
        """How long the memory clock takes to meet the condition, or None if it does not in time."""
        meter, start_s = Meter(gpu, rig), rig.now_s()
        for _ in polls(rig, [meter], FOLLOW_S):
            if (mem_mhz := meter.observations[-1].mem_mhz) and condition(mem_mhz):
                return rig.now_s() - start_s
        return None

    with Actuator(card, rig.driver.controls(card.index), journal, Lever.LOCKED_CLOCKS) as actuator:
        actuator.apply(awake)
        if wait_s(card.is_full_memory_clock) is None:
            return "The memory lock was not tried, since the memory rests or is locked already."
        actuator.apply(Setting(cap_mhz=card.clocks_mhz[0], memory_mhz=lowest_mhz))
        if Lever.MEMORY_LOCK in actuator.refusals:
            return "The driver refused a memory lock, so this card has no deep idle."
        if wait_s(lambda mem_mhz: not card.is_full_memory_clock(mem_mhz)) is None:
            return "The driver accepted a memory lock, but the memory did not follow it."
        actuator.apply(awake)
        if (back_s := wait_s(card.is_full_memory_clock)) is None:
            raise DvfsdError(
                "the driver accepted the reset of the memory lock, but the memory stayed slow. "
                f"Run `nvidia-smi -i {card.index} --reset-memory-clocks`, and leave deep idle off."
            )
    return f"Its memory followed a lock at {lowest_mhz} MHz, and was back within {back_s:.1f} s of the reset."
