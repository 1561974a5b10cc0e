"""Checking the figures that a report reads. SQLite's own checks pass a figure in which a bit has flipped."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Annotated, TypeVar

from msgspec import Meta, ValidationError, convert, defstruct

from dvfsd.config.values import quoted
from dvfsd.report.figures import SUM_NAMES, Amount, Change, Sums
from dvfsd.report.period import LAST_WALL_S

T = TypeVar("T")

# A saving is negative where caps cost energy. The tuned sums cover the time in which dvfsd chose the clock.
# For an older history they are the total less what was only observed, which rounding can take below zero.
SIGNED_SUMS = ("profile_saved_j", "saved_cost", "saved_co2_g", "tuned_j", "presumed_tuned_j", "tuned_busy_s")
# These are infinite under an unlimited budget.
ALLOWANCES = ("allowed_delay_s", "allowed_run_delay_s")

_RANGES = {**dict.fromkeys(SIGNED_SUMS, Change), **dict.fromkeys(ALLOWANCES, Annotated[float, Meta(ge=0)])}
# A record with a range on each sum, so that one call to msgspec checks a whole row.
_PossibleSums = defstruct(
    "_PossibleSums", [(name, _RANGES.get(name, Amount), 0.0) for name in SUM_NAMES], array_like=True, gc=False
)
_Hour = Annotated[int, Meta(ge=0, le=int(LAST_WALL_S))]


class ImpossibleFigure(Exception):
    """A figure is out of its possible range. The message says where it is."""


def checked(value: object, kind: type[T], place: str) -> T:
    try:
        return convert(value, kind)
    except ValidationError:
        raise ImpossibleFigure(place) from None


def checked_sums(values: Sequence[float], noun: str, name: str) -> Sums:
    """The sums, if each is in its possible range. An error names them by `noun` and `name`, as in job '7'."""
    sums = Sums(*values)
    try:
        convert(values, _PossibleSums)
    except ValidationError:
        pass
    else:
        if sums.baseline_j or not sums.energy_j:  # Work that used energy would have used some uncapped.
            return sums
    raise ImpossibleFigure(f"the {noun} {quoted(name)}")


def checked_hour(hour_wall_s: int, values: Sequence[float]) -> Sums:
    start = datetime.fromtimestamp(checked(hour_wall_s, _Hour, "the date of an hour"), timezone.utc)
    return checked_sums(values, "hour", start.isoformat(" ", "minutes"))
