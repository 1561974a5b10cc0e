"""The work that a job does in a second of run time under each cap, which shows how much delay reaches it.

The prior is that the host and the GPU take turns, so that all extra busy time is extra run time. That is the
most that a cap can cost. Where the host works while the GPU does, the work in a second falls less.

A row sums a second or two of readings under one cap. Its work is the busy time that it would take with no
cap.
"""

from collections.abc import Sequence
from functools import cached_property

from dvfsd.estimate.prior import Expected
from dvfsd.estimate.regression import Normal
from dvfsd.estimate.response import Point, Regressor, Response
from dvfsd.estimate.rows import Row
from dvfsd.estimate.time_model import TimeModel

# The relative noise in one second's progress, until the rows show otherwise. A host's speed wanders widely.
ASSUMED_SCATTER = 0.1


class ProgressModel:
    def __init__(self, rows: Sequence[Row], expected: Expected, time: TimeModel) -> None:
        self._rows, self._expected, self._time = [row for row in rows if row.is_busy], expected, time
        work_s = sum(map(time.work_s, self._rows))
        idle_s = sum(row.seconds - row.busy_s for row in self._rows)
        # The busy time with no cap as a share of the run time, if the host and the GPU take turns.
        self.busy_share_in_turn = work_s / (work_s + idle_s) if work_s > 0 else 1.0

    @cached_property
    def response(self) -> Response:
        share = self.busy_share_in_turn

        # The job's speed under a cap, over that with none, if all extra busy time is extra run time.
        def in_turn(cap_mhz: int | None) -> float:
            return 1 / (1 + share * self._time.mix_growth(cap_mhz))

        # The fit is of a row's work against its seconds. With no cap, one second is expected to hold `share`
        # of work, give or take as much again. The host can overlap no more than the extra busy time, so a job
        # that is seldom busy departs little from the prior.
        seconds = Regressor(Normal(share, share), in_turn, departure_scale=share)
        points = [self.point(row) for row in self._rows if row.attributable and row.shows_progress]
        return Response([seconds], self._expected, points, ASSUMED_SCATTER * share)

    @property
    def busy_share(self) -> float:
        """The busy time with no cap as a share of the run time, as measured."""
        return self.response.value(None, [1.0])

    def overlap(self, cap_mhz: int | None) -> Normal:
        """The share of a cap's extra busy time that adds no run time."""
        growth = self.response.growth(None, cap_mhz, [1.0])
        in_turn, speed = self.busy_share * self._time.mix_growth(cap_mhz), 1 + growth.mean
        if in_turn <= 0 or speed <= 0:
            return Normal(0.0, 0.0)
        # The run time grew by 1 / speed - 1, and would have grown by `in_turn` with no overlap.
        return Normal(1 - (1 / speed - 1) / in_turn, growth.sd / speed**2 / in_turn)

    def point(self, row: Row) -> Point:
        return Point(row.cap_mhz, [row.seconds], self._time.work_s(row))
