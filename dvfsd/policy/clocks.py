"""Clock arithmetic."""

from bisect import bisect_left

from dvfsd.records import Card, Terms, WorkClass

BUSY_CLASSES = tuple(work_class for work_class in WorkClass if work_class is not WorkClass.IDLE)


def cap_at(card: Card, wanted_mhz: float, reference_mhz: float) -> int | None:
    """The lowest supported clock at or above the wanted one, or None if that would not slow the card."""
    position = bisect_left(card.clocks_mhz, wanted_mhz)
    if position < len(card.clocks_mhz) - 1 and card.clocks_mhz[position] < reference_mhz:
        return card.clocks_mhz[position]
    return None


def floor_mhz(terms: Terms, work_class: WorkClass | None) -> int:
    """The lowest cap for a class. Work of no single class gets the highest floor of any."""
    floors = terms.profile.min_clocks_mhz
    if work_class is None or work_class is WorkClass.IDLE:
        return max(floors[busy_class] for busy_class in BUSY_CLASSES)
    return floors[work_class]
