"""The test for a change in the work: do the latest rows still fit the model?

A row is a second or two of a job's work under one cap. A cap's stretch is the uncapped clock over the capped
one, less 1.

The model predicts a row's busy time, energy and progress from the work that its counters show. Progress is
the work done in a second of run time.
"""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from dvfsd.estimate.model import Model
from dvfsd.estimate.response import Point, Response
from dvfsd.estimate.rows import Row

# The latest rows are tested in these numbers. A large change shows in a few, and a small one in more.
ROW_COUNTS = (3, 8)
# Rows do not fit if their summed residual is more than this many standard errors.
MISFIT_ERRORS = 4.0
# A fit to few rows knows its own scatter badly. As with Student's t, the limit is doubled at this many rows.
FEW_ROWS = 10
# The rows' busy time must be off by at least this share, since a smaller change does little harm.
MIN_TIME_CHANGE = 0.04
# The rows' energy must be off by this share, since power lags the work and follows temperature and data.
MIN_ENERGY_CHANGE = 0.15
# The rows' progress must be off by this share, since the host's speed wanders.
MIN_PROGRESS_CHANGE = 0.08
# The model knows a cap whose stretch is at most this far beyond the largest that it was fitted to.
KNOWN_REACH = 0.05


class Change(NamedTuple):
    """A change in the work. Each figure is the rows' excess over the model's value, or 0 if they fit it."""

    rows: int  # This many of the latest rows show the change.
    busy_s: float
    energy_j: float
    progress_s: float  # The work done, counted as the busy time that it would take with no cap.


def find_change(model: Model, rows: Sequence[Row], *, of_progress: bool) -> Change | None:
    """Test the latest rows' busy time and energy against the model, and return any change that they show.

    With `of_progress`, the work that is done in a second of run time is tested too.
    """
    known = max((model.stretch(mhz) + KNOWN_REACH for mhz in model.measured_mhz), default=0.0)
    for count in ROW_COUNTS if model.has_work else ():
        latest = rows[-count:]
        # Only busy rows with a fair sample of power can be tested. A misfit under a cap that is new to the
        # model shows a wrong prior, and no change.
        testable = all(
            row.is_busy and row.shows_power and model.stretch(row.cap_mhz) <= known for row in latest
        )
        if len(rows) <= count or not testable:
            break
        progress_s = 0.0
        busy_s = _misfit(model.time.response, list(map(model.time.point, latest)), MIN_TIME_CHANGE)
        if of_progress and all(row.shows_progress for row in latest):
            points = list(map(model.progress.point, latest))
            progress_s = _misfit(model.progress.response, points, MIN_PROGRESS_CHANGE)
        energy_j = _misfit(model.power.response, list(map(model.power.point, latest)), MIN_ENERGY_CHANGE)
        # A row is not attributable if the cap of another of the job's GPUs may have set its pace. That cap
        # can only make the work slower and, while this capped GPU waits, lighter. So a misfit in those
        # directions is ignored.
        if others := [row for row in latest if not row.attributable]:
            busy_s = min(busy_s, 0.0)
        if any(row.cap_mhz for row in others):
            energy_j, progress_s = max(energy_j, 0.0), max(progress_s, 0.0)
        if busy_s or energy_j or progress_s:
            return Change(count, busy_s, energy_j, progress_s)
    return None


def _misfit(response: Response, points: Sequence[Point], min_share: float) -> float:
    """How far the points' sum lies above the fit, or 0 if that is within noise or under `min_share` of it."""
    residual = response.residual(points)
    errors = MISFIT_ERRORS * (1 + FEW_ROWS / (1 + response.cases))
    if abs(residual.mean) <= max(errors * residual.sd, min_share * sum(each.value for each in points)):
        return 0.0
    # Most of the rows must share the residual, or it comes from a stall or a false reading. So the median
    # row must have a quarter of an even part of it.
    parts = ((each.value - response.value(each.cap_mhz, each.amounts)) / residual.mean for each in points)
    return residual.mean if median_low(parts) > 1 / (4 * len(points)) else 0.0
