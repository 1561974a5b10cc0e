"""A card's recent past, as intervals of constant activity, so that steady work costs nothing to advance."""

from collections import deque
from typing import NamedTuple

from dvfsd.sim.work import Activity


class _Interval(NamedTuple):
    start_s: float
    activity: Activity
    before: Activity  # The integral of every rate up to the start.


class Mark(NamedTuple):
    """The integral of every rate up to one moment."""

    time_s: float
    totals: Activity


class Timeline:
    def __init__(self, start_s: float, activity: Activity, memory_s: float) -> None:
        self._intervals = deque([_Interval(start_s, activity, Activity())])
        self._memory_s = memory_s

    @property
    def present(self) -> Activity:
        return self._intervals[-1].activity

    def switch(self, now_s: float, activity: Activity) -> None:
        if activity == self.present:
            return
        self._intervals.append(_Interval(now_s, activity, self.mark(now_s).totals))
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
        start_s, activity, before = self._interval(time_s)
        span_s = time_s - start_s
        return Mark(
            time_s, Activity(*[total + rate * span_s for total, rate in zip(before, activity, strict=True)])
        )

    def mean(self, start_s: float, end_s: float) -> Activity:
        latest = self._intervals[-1]
        if latest.start_s <= start_s:
            return latest.activity
        return mean_between(self.mark(start_s), self.mark(end_s))


def mean_between(first: Mark, last: Mark) -> Activity:
    span_s = last.time_s - first.time_s
    return Activity(*[(b - a) / span_s for a, b in zip(first.totals, last.totals, strict=True)])
