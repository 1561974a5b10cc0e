"""A job's slowdown and energy at any cap, pooled from the caps that were measured, and the best cap on it."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dvfsd.policy.adaptive.measure import Estimate, Measurement
from dvfsd.policy.adaptive.regression import dot
from dvfsd.policy.adaptive.work_model import WorkModel
from dvfsd.policy.clocks import floor_mhz
from dvfsd.policy.expected import expected_ratios
from dvfsd.records import Terms, WorkClass

CARRY_ERROR = 0.3  # What a measurement loses in being carried to another cap, per unit of the safe bound.
PROFILE_ERROR = 0.3  # A profile's curve is the middle of many programs, which lie about this far from it.
WELL_PAST = 0.1  # Below a cap that is this far over the allowance, none will fit it.
WORTHWHILE = 0.005  # A smaller saving is within the noise of the power readings.
# utilization.memory reads 100 from about 78% of peak bandwidth, while streaming kernels reach 92%.
HIDDEN_SLOWDOWN = 92 / 78 - 1
# An assumption. A roofline loses nothing until its knee, and a mix of kernels loses in a straight line (a
# power of 1). Streaming programs lie between the two.
KNEE_POWER = 3.0


class Point(Struct, frozen=True):
    slowdown: float = 0.0  # The job's likeliest, whichever of its GPUs causes it.
    at_most: float = 0.0  # The most that this cap causes, which is what must fit the allowance.
    energy_ratio: float = 1.0
    cost: float = 1.0  # The energy of GPU and host, as a share of that with no cap.


class Curve(Struct, frozen=True):
    terms: Terms
    model: WorkModel
    measured: Sequence[Measurement]
    shared: bool  # Whether other GPUs of the job may have added to the slowdowns.
    points: dict[int | None, Point] = {}  # Those worked out so far, since every poll asks for one.

    @property
    def lowest_mhz(self) -> int:
        known: list[WorkClass] = [each for each in self.model.classes if each is not WorkClass.UNKNOWN]
        return max(floor_mhz(self.terms, work_class) for work_class in known or [WorkClass.UNKNOWN])

    def best_cap(self, allowance: float, most_bound: float) -> int | None:
        """The cap of least cost whose slowdown fits the allowance."""
        best, least_cost, lowest_mhz = None, 1 - WORTHWHILE, self.lowest_mhz
        for cap_mhz in reversed(self.terms.card.clocks_mhz[:-1]):
            point = self.at(cap_mhz)
            too_slow = point.at_most > allowance + WELL_PAST or self.model.safe_bound(cap_mhz) > most_bound
            if too_slow or cap_mhz < lowest_mhz:
                break
            if point.at_most <= allowance and point.cost < least_cost:
                best, least_cost = cap_mhz, point.cost
        return best

    def at(self, cap_mhz: int | None) -> Point:
        if cap_mhz not in self.points:
            self.points[cap_mhz] = self._point(cap_mhz)
        return self.points[cap_mhz]

    def _point(self, cap_mhz: int | None) -> Point:
        model, bound = self.model, self.model.safe_bound(cap_mhz)
        if not bound:
            return Point()
        power, time = self._expected(bound)
        slowdown, at_most = time - 1, bound
        if self.measured:
            (pooled, power_factor, unpriced), hidden = self._pooled(bound), self.hidden_slowdown(bound)
            at_most = min(pooled.upper_bound + hidden, max(bound, pooled.value), model.worst_bound(cap_mhz))
            # The bound takes unpriced time to follow the clock, and the likeliest value takes the profile.
            likeliest = pooled.value - unpriced * (bound - slowdown) * (model.own_share == 1)
            # Both figures move from the profile's to the measured ones, as far as those are sure.
            trust = 1 / (1 + (pooled.error**2 + pooled.noise**2) / (PROFILE_ERROR * bound) ** 2)
            slowdown = min(max(slowdown + trust * (likeliest - slowdown), 0.0), at_most)
            power *= 1 + trust * (power_factor - 1)
            if self.shared:
                at_most = min(at_most, self._by_lower_caps(bound, pooled.value) + hidden)
        busy_w = max(model.energy.weights[0], 1.0)
        cost = (power * busy_w + self.terms.host_w) / (busy_w + self.terms.host_w) * (1 + slowdown)
        return Point(slowdown, at_most, power * (1 + slowdown), cost)

    def hidden_slowdown(self, bound: float) -> float:
        """The most that a memory counter which is stuck at 100 can hide.

        At the lowest cap where it still reads 100, all may be lost. Above that the loss shrinks quickly.
        """
        share = self.model.saturated_share
        edge = max((e.safe_bound for e in self.measured if e.saturated_share >= share / 2), default=bound)
        return float(share * HIDDEN_SLOWDOWN * min(bound / edge, 1.0) ** KNEE_POWER)

    def _by_lower_caps(self, bound: float, slowdown: float) -> float:
        """The most that this GPU's own cap can cost, since run time is convex in the clock's period.

        A lower cap that slowed the job far less than this one was tried on other work.
        """
        lower = (e for e in self.measured if e.safe_bound >= bound and e.slowdown.value >= slowdown / 2)
        return min((each.slowdown.upper_bound * bound / each.safe_bound for each in lower), default=math.inf)

    def _pooled(self, bound: float) -> tuple[Estimate, float, float]:
        """What the measured caps say of this one, each weighed by its precision and its nearness.

        That is the slowdown, the power over what the profile expects, and the unpriced share of the time.
        """
        weights, rows = [], []
        for each in self.measured:
            value, error, noise = (part * bound / each.safe_bound for part in each.slowdown)
            weights.append(math.hypot(noise, CARRY_ERROR * (bound - each.safe_bound), 1e-4) ** -2)
            rows.append((value, error, each.power / self._expected(each.safe_bound)[0], each.unpriced_share))
        value, error, power, unpriced = (
            dot(column, weights) / sum(weights) for column in zip(*rows, strict=True)
        )
        return Estimate(value, error, sum(weights) ** -0.5), power, unpriced

    def _expected(self, bound: float) -> tuple[float, float]:
        mhz = self.model.reference_mhz
        return expected_ratios(self.terms.profile, self.model.classes[0], mhz, mhz / (1 + bound))
