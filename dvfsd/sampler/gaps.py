"""Telling a gap between two polls, about which the readings after it say nothing, from a slow poll."""

from collections import deque
from statistics import median_low

# A busy node can delay a poll by a second or two, and one reading may still stand for that long.
MIN_GAP_S = 3.0
# A log that was taken every 10 s is coarse, not all gaps. So a gap is also this many usual intervals long.
MIN_GAP_POLLS = 3
REMEMBERED_POLLS = 9  # The usual interval is the median of this many.


class GapDetector:
    def __init__(self) -> None:
        self._intervals_s: deque[float] = deque(maxlen=REMEMBERED_POLLS)

    def gap_s(self, interval_s: float) -> float:
        """The time between two polls if it is a gap, and otherwise 0."""
        gap = interval_s > MIN_GAP_S and interval_s > MIN_GAP_POLLS * median_low(self._intervals_s or [0.0])
        self._intervals_s.append(interval_s)
        return interval_s if gap else 0.0
