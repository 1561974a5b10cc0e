"""A card's recent past, as intervals of constant activity, so that steady work costs nothing to advance.

An `Activity` is a tuple of rates, such as power and the busy share. Each interval stores their integrals up
to its start, so the mean between any two times is a difference of two integrals, divided by the time.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from dvfsd.sim.work import Activity

# These are two positions in an Activity. The ripple is the relative size of the noise in a reading.
_POWER, _RIPPLE = map(Activity._fields.index, ("power_w", "ripple"))


class _Interval(Struct, frozen=True, gc=False):
    start_s: float
    activity: Activity
    before: Sequence[float]  # The integral of every rate up to the start, in the order of Activity's fields.

    def totals(self, time_s: float) -> list[float]:
        span_s = time_s - self.start_s
        return [total + rate * span_s for total, rate in zip(self.before, self.activity, strict=False)]

    def total(self, rate: int, time_s: float) -> float:
        return self.before[rate] + self.activity[rate] * (time_s - self.start_s)


class Mark(NamedTuple):
    """The integral of every rate up to one moment."""

    time_s: float
    totals: Activity


class Timeline:
    def __init__(self, start_s: float, activity: Activity, memory_s: float) -> None:
        self._intervals = deque([_Interval(start_s, activity, Activity())])
        self._memory_s = memory_s

    def switch(self, now_s: float, activity: Activity) -> None:
        """Begin a new activity, and forget the intervals that ended more than `memory_s` ago."""
        latest = self._intervals[-1]
        if activity == latest.activity:
            return
        self._intervals.append(_Interval(now_s, activity, latest.totals(now_s)))
        while self._intervals[1].start_s < now_s - self._memory_s:
            self._intervals.popleft()

    def _interval(self, time_s: float) -> _Interval:
        """The interval that holds this time, which must lie within the timeline's memory."""
        for interval in reversed(self._intervals):
            if interval.start_s <= time_s:
                break
        return interval

    def at(self, time_s: float) -> Activity:
        return self._interval(time_s).activity

    def mark(self, time_s: float) -> Mark:
        return Mark(time_s, Activity._make(self._interval(time_s).totals(time_s)))

    def mean(self, start_s: float, end_s: float) -> Activity:
        latest = self._intervals[-1]
        if latest.start_s <= start_s:
            return latest.activity
        return mean_between(self.mark(start_s), self.mark(end_s))

    def mean_power(self, start_s: float, end_s: float) -> tuple[float, float]:
        """A faster `mean` for the power and the ripple alone, which are all that a power reading needs."""
        first, last, span_s = self._interval(start_s), self._interval(end_s), end_s - start_s
        if first is self._intervals[-1]:
            return first.activity.power_w, first.activity.ripple
        return (
            (last.total(_POWER, end_s) - first.total(_POWER, start_s)) / span_s,
            (last.total(_RIPPLE, end_s) - first.total(_RIPPLE, start_s)) / span_s,
        )


def mean_between(first: Mark, last: Mark) -> Activity:
    span_s = last.time_s - first.time_s
    return Activity(*[(b - a) / span_s for a, b in zip(first.totals, last.totals, strict=True)])
