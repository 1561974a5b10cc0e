"""The clocks that a card holds with no cap, and so how much a cap stretches a cycle.

A cap is an upper limit that dvfsd sets on the SM clock. A busy card may run below its boost clock even with
no cap, so a cap's cost is reckoned from the clocks that were seen.
"""

import math
from collections.abc import Mapping

from msgspec import Struct

from dvfsd.config.curves import top_clock_mhz
from dvfsd.estimate.rows import MEMORY_S
from dvfsd.gpu.records import Card
from dvfsd.sampler.records import WorkDone

# Below this share of its power limit, the driver may choose a low clock by itself, and leave it at any time.
LOADED_POWER_SHARE = 0.5
# A power limit may happen to bind in a job's first seconds. The doubt about that fades in this much work.
DOUBT_S = 4.0


class UncappedClocks(Struct, frozen=True):
    """The clocks at which the job has run with no cap. It is a histogram, since a power limit moves them."""

    boost_mhz: int  # What the card holds when nothing restrains it.
    busy_s: Mapping[int, float] = {}  # The busy time at each clock, which fades with age.
    seen_s: float = -math.inf  # When the histogram was last added to.
    throttled_s: float = 0.0  # The part of that time in which the power limit held the clock below boost.

    @classmethod
    def of(cls, card: Card) -> "UncappedClocks":
        return cls(card.boost_sm_mhz or top_clock_mhz(card) or 0)

    def with_window(self, work: WorkDone, end_s: float, card: Card) -> "UncappedClocks":
        """Add about a second of work with no cap.

        A lightly loaded card counts as at its boost clock at least.
        """
        loaded = work.throttles or work.power_w >= LOADED_POWER_SHARE * (card.default_power_limit_w or 0)
        fading = math.exp((self.seen_s - end_s) / MEMORY_S)
        busy_s = {mhz: fading * seconds for mhz, seconds in self.busy_s.items()}
        throttled_s, poll_s = fading * self.throttled_s, work.busy_s / len(work.clocks_mhz)
        for mhz in work.clocks_mhz:
            held_mhz = mhz if loaded else max(mhz, self.boost_mhz)
            busy_s[held_mhz] = busy_s.get(held_mhz, 0.0) + poll_s
            throttled_s += poll_s if "power" in work.throttles and mhz < self.boost_mhz else 0.0
        return UncappedClocks(self.boost_mhz, busy_s, end_s, throttled_s)

    @property
    def _weights(self) -> Mapping[int, float]:
        """The histogram or, until a clock has been seen, the boost clock alone."""
        return self.busy_s or {self.boost_mhz: 1.0}

    @property
    def mean_mhz(self) -> float:
        weights = self._weights
        return sum(mhz * weight for mhz, weight in weights.items()) / sum(weights.values())

    @property
    def throttled_share(self) -> float:
        return self.throttled_s / sum(self._weights.values())

    def stretch(self, cap_mhz: int | None) -> float:
        """The mean of (uncapped clock / capped clock - 1): the slowdown of work that follows the clock."""
        if cap_mhz is None:
            return 0.0
        weights = self._weights
        lost = sum(weight * (mhz / cap_mhz - 1) for mhz, weight in weights.items() if mhz > cap_mhz)
        return lost / sum(weights.values())

    def spread(self, cap_mhz: int | None) -> float:
        """The standard deviation of the stretch over the busy time. It is 0 at a steady clock."""
        if cap_mhz is None:
            return 0.0
        mean, weights = self.stretch(cap_mhz), self._weights
        squares = sum(weight * (max(mhz / cap_mhz - 1, 0) - mean) ** 2 for mhz, weight in weights.items())
        return math.sqrt(squares / sum(weights.values()))

    def safe_bound(self, cap_mhz: int | None) -> float:
        """The most that a cap can slow any work: the stretch, with a margin while few clocks are known.

        The bound starts at the stretch from the boost clock, and falls to the measured one as work is seen.
        """
        stretch, doubt = self.stretch(cap_mhz), math.exp(-sum(self.busy_s.values()) / DOUBT_S)
        return stretch + doubt * max(self.boost_mhz / cap_mhz - 1 - stretch, 0.0) if cap_mhz else 0.0
