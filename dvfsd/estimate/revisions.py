"""Corrections to a saving that is already booked, as the model learns more.

A young model may never have seen some phase of its job with no cap, and then misjudges that phase's baseline.

The ledger's totals of energy saved only take additions, so the work done under each cap is kept here. After a
refit its saving is worked out again, and the difference is booked (added) bit by bit. The baseline is the
same work with no cap, and a curve is the model applied to one mix of work.
"""

from collections.abc import Callable

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.rows import Spent
from dvfsd.sampler.records import Amounts

# Up to this much work is revised. By then the model has seen the job's phases, and older work may differ.
REVISED_S = 600.0
# A revision is booked with this time constant, so that no moment's figure leaps.
BOOKING_S = 20.0

SavedJ = Callable[[Curve, int | None, float, float], float]  # From a curve, a cap, seconds and a busy share.


class Revisions:
    def __init__(self, saved_j: SavedJ) -> None:
        self._saved_j = saved_j
        self._past: dict[int | None, Spent] = {}
        self._curve: Curve | None = None  # The past work has been booked by this curve's model.
        self._changes = 0
        self._unbooked_j = 0.0

    def add(self, cap_mhz: int | None, seconds: float, busy: float, amounts: Amounts) -> None:
        self._past[cap_mhz] = self._past.get(cap_mhz, Spent()).plus(Spent(1.0, busy, amounts), seconds)

    def revise(self, curve: Curve, changes: int) -> None:
        """Work out the past saving again if the model is new, unless the work or its measure has changed.

        `changes` counts the changes in the work. The measure is busy time or run time.
        """
        same = self._curve and (changes, curve.slowdown_of) == (self._changes, self._curve.slowdown_of)
        if not same or sum(past.seconds for past in self._past.values()) > REVISED_S:
            self._past = {}
        elif self._curve and self._curve.model is not curve.model:
            self._unbooked_j += self._past_saved_j(curve) - self._past_saved_j(self._curve)
        self._curve, self._changes = curve, changes

    def take_j(self, seconds: float) -> float:
        """The part of the revisions to book with a poll of this length."""
        part_j = self._unbooked_j * min(seconds / BOOKING_S, 1.0)
        self._unbooked_j -= part_j
        return part_j

    def _past_saved_j(self, by: Curve) -> float:
        return sum(
            self._saved_j(
                Curve(by.model, amounts, by.slowdown_of, by.heat), cap_mhz, seconds, busy_s / seconds
            )
            for cap_mhz, (seconds, busy_s, amounts) in self._past.items()
        )
