"""What the card's own limits do to its baseline: a power limit that moves, and heat.

The baseline is what the work would do with no cap from dvfsd. A window is about a second of readings.
"""

import math
from collections import deque
from statistics import fmean

from msgspec import Struct

from dvfsd.estimate.rows import MEMORY_S
from dvfsd.sampler.records import WorkDone

# Two power limits that are this close are the same.
SAME_LIMIT = 0.03
# Only a window that is this busy shows what a hot card can sustain.
MIN_HOT_BUSY_SHARE = 0.8
# What the card sustains is a mean over between these numbers of hot windows, since its clock hunts.
MIN_HOT_WINDOWS, MAX_HOT_WINDOWS = 4, 12


class Heat(Struct, frozen=True):
    """What a card could sustain when its temperature last held it back."""

    sm_mhz: int
    power_w: float
    seen_s: float


class Throttles:
    def __init__(self) -> None:
        self.heat: Heat | None = None
        self.bound_by_power = False  # Whether the power limit has held the work back while it had no cap.
        self._limit_w: float | None = None
        self._hot = False
        self._hot_windows: deque[tuple[int, float]] = deque(maxlen=MAX_HOT_WINDOWS)  # A clock and a power.

    def limit_outdates(self, limit_w: float | None, drawn_w: float) -> bool:
        """Note the power limit, and say whether it has moved so as to outdate the measurements with no cap.

        `drawn_w` is the power that the work drew in those measurements.
        """
        before_w = self._limit_w
        if not limit_w or (before_w and math.isclose(before_w, limit_w, rel_tol=SAME_LIMIT)):
            return False
        self._limit_w = limit_w
        return before_w is not None and (self.bound_by_power or drawn_w > limit_w)

    def effective_cap_mhz(self, work: WorkDone, cap_mhz: int | None, end_s: float) -> int | None:
        """Take in a window. Heat is a cap that the card imposes, so this gives the lower of the two."""
        if self.heat and end_s - self.heat.seen_s > MEMORY_S:  # The cooling may have improved.
            self.heat = None
            self._hot_windows.clear()
        was_hot, self._hot = self._hot, "thermal" in work.throttles
        held_mhz = round(fmean(work.clocks_mhz))
        if not self._hot or held_mhz >= (cap_mhz or math.inf):
            self.bound_by_power |= cap_mhz is None and work.is_busy and "power" in work.throttles
            return cap_mhz
        # The window in which the heat begins to bind ran faster for part of its time.
        if was_hot and work.busy_s >= MIN_HOT_BUSY_SHARE * work.seconds:
            self._hot_windows.append((held_mhz, work.power_w))
            if len(self._hot_windows) >= MIN_HOT_WINDOWS:
                sm_mhz, power_w = map(fmean, zip(*self._hot_windows, strict=True))
                self.heat = Heat(round(sm_mhz), power_w, end_s)
        return held_mhz
