"""The energy that a card used in each window, which here is the time between two polls.

The card has a cumulative energy counter, but reading it is costly. So power is integrated at every poll, and
the counter is read only now and then. Its difference from the integral is spread over the following windows.
"""

from collections import deque

# The counter moves in steps of 100 ms. Spreading a correction keeps that step out of any one window.
CORRECTION_S = 2.0
# This much time is added for the counter's steps, when judging whether the card could have used what the
# counter says.
COUNTER_SLACK_S = 0.5
MEAN_POWER_S = 1.0  # The card's own mean power covers this long.
# The counter and integrated power agree within 1% on an H100, even on bursty work.
# Further apart than this, one of them is wrong. Power is then used, as it is what the limit acts on.
DISAGREEMENT = 0.2
# The counter is compared with integrated power over at least this long. Over less, the counter's steps and
# the lag of mean power could explain a difference.
COMPARE_S = 5.0
COMPARISON_MEMORY_S = 60.0  # Earlier comparisons fade with this time constant.


class EnergyMeter:
    def __init__(self, ceiling_w: float) -> None:
        """`ceiling_w` is more than the card can draw. A counter that implies more still is not believed."""
        self.from_counter = False  # Whether the counter's last reading was believed.
        self.counter_ratio: float | None = None  # The counter over integrated power, while they disagree.
        self._ceiling_w = ceiling_w
        self._last_power_w: float | None = None
        self._recent: deque[tuple[float, float]] = deque(maxlen=16)  # Seconds and watts, the latest first.
        self._origin_j: float | None = None  # The origin is the counter's last reading.
        self._since_origin_s = 0.0
        self._integrated_j = 0.0  # The power integrated since the origin.
        self._owed_j = 0.0  # Counted by the card and not yet reported. It may be negative.
        self._power_unbroken = True  # Whether power has been read without a break since the origin.
        self._compared_j = (0.0, 0.0)  # Counted and integrated, in about the last minute.

    def add(
        self, window_s: float, power_w: float | None, counter_j: float | None, mean_w: float | None = None
    ) -> float | None:
        """The energy used in a window at whose end these were read, or None if nothing shows it.

        `mean_w` is the card's own mean power over the last second. If it equals `power_w`, it adds nothing.
        """
        known_w = self._last_power_w if power_w is None else power_w
        self._last_power_w = power_w
        integrated_j = (known_w or 0.0) * window_s
        self._recent.appendleft((window_s, known_w or 0.0))
        missed_j = (
            self._missed_w(mean_w) * min(window_s, MEAN_POWER_S) if mean_w and mean_w != power_w else 0.0
        )
        self._owed_j += missed_j
        self._integrated_j += integrated_j + missed_j
        self._since_origin_s += window_s
        self._power_unbroken &= known_w is not None and window_s <= MEAN_POWER_S
        if counter_j is not None:
            self._reconcile(counter_j)
        if known_w is None and not self.from_counter:
            return None
        # A part of what is owed is paid in each window, but never so that the window's energy is negative.
        correction_j = max(self._owed_j * min(window_s / CORRECTION_S, 1.0), -integrated_j)
        self._owed_j -= correction_j
        return integrated_j + correction_j

    def cross_gap(self, gap_s: float, counter_j: float | None) -> float:
        """The energy that the counter shows for a gap between polls, or 0 if it cannot tell.

        Power that is read afterwards says nothing of the gap.
        """
        used_j = 0.0
        if counter_j is not None and self._origin_j is not None and self.counter_ratio is None:
            counted_j = counter_j - self._origin_j
            if self._possible(counted_j, self._since_origin_s + gap_s):
                used_j = max(counted_j - self._integrated_j, 0.0)
        self._recent.clear()
        self._last_power_w = None
        self._set_origin(counter_j)
        return used_j

    def _missed_w(self, mean_w: float) -> float:
        """The power that the last second's instantaneous readings missed, going by the card's own mean.

        Instantaneous readings are timely, but only that mean covers the time between them.
        """
        left_s, seen_j = MEAN_POWER_S, 0.0
        for window_s, power_w in self._recent:
            seen_j += power_w * min(window_s, left_s)
            left_s -= window_s
            if left_s <= 0:
                return mean_w - seen_j / MEAN_POWER_S
        return 0.0

    def _reconcile(self, counter_j: float) -> None:
        """Take in a reading of the counter.

        If it is believable, owe later windows its excess over the integral.
        """
        if self._origin_j is None:
            self.from_counter = True
        else:
            counted_j = counter_j - self._origin_j
            # A counter that restarted, stuck or leapt says nothing about this interval: the integral stands.
            self.from_counter = self._possible(counted_j, self._since_origin_s)
            if self.from_counter and self._power_unbroken and self._since_origin_s >= COMPARE_S:
                self._compare(counted_j)
            self.from_counter &= self.counter_ratio is None
            if self.from_counter:
                self._owed_j += counted_j - self._integrated_j
        self._set_origin(counter_j)

    def _possible(self, counted_j: float, seconds: float) -> bool:
        return 0 < counted_j <= self._ceiling_w * (seconds + COUNTER_SLACK_S)

    def _set_origin(self, counter_j: float | None) -> None:
        self._origin_j, self._power_unbroken = counter_j, True
        self._since_origin_s = self._integrated_j = 0.0

    def _compare(self, counted_j: float) -> None:
        """Set `counter_ratio` if the counter and integrated power have lately disagreed, or else clear it."""
        kept = max(1 - self._since_origin_s / COMPARISON_MEMORY_S, 0.0)
        counted_j += kept * self._compared_j[0]
        integrated_j = self._integrated_j + kept * self._compared_j[1]
        self._compared_j = (counted_j, integrated_j)
        # A ratio near the threshold must not switch the source back and forth.
        allowed = DISAGREEMENT if self.counter_ratio is None else DISAGREEMENT / 2
        disagree = integrated_j > 0 and abs(counted_j / integrated_j - 1) > allowed
        self.counter_ratio = counted_j / integrated_j if disagree else None


def disagreement(counter_ratio: float) -> str:
    return (
        f"its energy counter and its power reading disagree: the counter runs at {counter_ratio:.0%} of the "
        "other. The power reading is used."
    )
