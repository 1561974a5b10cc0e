"""An estimated saving or slowdown, with the range in which the counters leave it open.

A card's counters are noisy, and have blind spots such as work that shows no progress. If the likeliest figure
is much in doubt, people are shown the range in its place.
"""

from typing import NamedTuple

# dvfsd aims to be right to within this, which is a percentage point. So a cap is chosen by its upper estimate
# less this, a job is over its budget only beyond this, and a figure is known if both ends of its range are
# this close to it.
TOLERANCE = 0.01


class Ranged(NamedTuple):
    """A share, and the least and the most that it may be. `max` compares two by their likeliest figures."""

    likely: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @property
    def is_known(self) -> bool:
        return max(self.likely - self.low, self.high - self.likely) <= TOLERANCE

    @property
    def shown(self) -> tuple[float, ...]:
        """The figure if it is known, and otherwise the two ends."""
        return (self.likely,) if self.is_known else (self.low, self.high)

    def around(self, likely: float) -> "Ranged":
        """A range as wide as this one, for another slowdown."""
        shift = likely - self.likely
        return Ranged(likely, max(self.low + shift, 0.0), self.high + shift)


def is_open(share: Ranged | None) -> bool:
    """Whether there is a figure, and people are shown its range in its place."""
    return share is not None and not share.is_known
