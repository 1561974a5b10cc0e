"""An estimated saving or slowdown, with the range in which the counters leave it open.

A card's counters are noisy, and have blind spots such as work that shows no progress. If the likeliest figure
is much in doubt, people are shown the range in its place.
"""

from typing import NamedTuple

# A figure is known if neither end of its range is further from it than this. It is the point by which a job
# may pass its budget.
MAX_DOUBT = 0.01


class Ranged(NamedTuple):
    """A share, and the least and the most that it may be."""

    likely: float
    low: float
    high: float

    @property
    def is_known(self) -> bool:
        return max(self.likely - self.low, self.high - self.likely) <= MAX_DOUBT

    @property
    def shown(self) -> tuple[float, ...]:
        """The figure if it is known, and otherwise the two ends."""
        return (self.likely,) if self.is_known else (self.low, self.high)

    def around(self, likely: float) -> "Ranged":
        """A range as wide as this one, for another slowdown."""
        shift = likely - self.likely
        return Ranged(likely, max(self.low + shift, 0.0), self.high + shift)
