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
    slowdown: float = 0.0  # The likeliest value.
    at_most: float = 0.0  # The upper bound, which is what must fit the allowance.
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
        expected_power, expected_time = self._expected(bound)
        slowdown, at_most, power = expected_time - 1, bound, expected_power
        if self.measured:
            slowdown, at_most = self._slowdown(bound, model.worst_bound(cap_mhz), slowdown)
            carried = [e.power.times(expected_power / self._expected(e.safe_bound)[0]) for e in self.measured]
            power = _with_prior(self._pooled(bound, carried), expected_power, bound)
        # Where no counter will ever show the slowdown, a cap must save energy even at the worst.
        costed = slowdown if model.time or not self.measured else at_most
        busy_w = max(model.energy.weights[0], 1.0)
        cost = (power * busy_w + self.terms.host_w) / (busy_w + self.terms.host_w) * (1 + costed)
        return Point(slowdown, at_most, power * (1 + slowdown), cost)

    def hidden_slowdown(self, bound: float) -> float:
        """The most that a memory counter which is stuck at 100 can hide.

        At the lowest cap where it still reads 100, all may be lost. Above that the loss shrinks quickly.
        """
        share = self.model.saturated_share
        edge = max((e.safe_bound for e in self.measured if e.saturated_share >= share / 2), default=bound)
        return float(share * HIDDEN_SLOWDOWN * min(bound / edge, 1.0) ** KNEE_POWER)

    def _slowdown(self, bound: float, worst_bound: float, expected: float) -> tuple[float, float]:
        """The likeliest slowdown, and its upper bound."""
        carried = [each.slowdown.times(bound / each.safe_bound) for each in self.measured]
        pooled, hidden = self._pooled(bound, carried), self.hidden_slowdown(bound)
        at_most = min(pooled.upper_bound, self._by_lower_caps(bound)) + hidden
        at_most = min(at_most, max(bound, pooled.value), worst_bound)
        # The bound assumed the worst of what no counter shows. The likeliest value takes unpriced time to
        # follow the profile, and a third of what may be hidden.
        shares = [
            Estimate(m.unpriced_share, 0.0, e.noise) for e, m in zip(carried, self.measured, strict=True)
        ]
        unpriced = self._pooled(bound, shares).value if self.model.own_share == 1 else 0.0
        value = pooled.value - unpriced * (bound - expected) + hidden / 3
        likeliest = _with_prior(pooled._replace(value=value), expected, bound)
        return min(max(likeliest, 0.0), at_most), at_most

    def _by_lower_caps(self, bound: float) -> float:
        """The most that this GPU's own cap can cost, since run time is convex in the clock's period."""
        lower = (each for each in self.measured if self.shared and each.safe_bound >= bound)
        return min((each.slowdown.upper_bound * bound / each.safe_bound for each in lower), default=math.inf)

    def _pooled(self, bound: float, carried: Sequence[Estimate]) -> Estimate:
        """The mean of what each measured cap says of this one, weighed by its precision and its nearness."""
        values, errors, noises = zip(*carried, strict=True)
        weights = [
            math.hypot(noise, CARRY_ERROR * (bound - each.safe_bound), 1e-4) ** -2
            for noise, each in zip(noises, self.measured, strict=True)
        ]
        total = sum(weights)
        return Estimate(dot(values, weights) / total, dot(errors, weights) / total, total**-0.5)

    def _expected(self, bound: float) -> tuple[float, float]:
        mhz = self.model.reference_mhz
        return expected_ratios(self.terms.profile, self.model.classes[0], mhz, mhz / (1 + bound))


def _with_prior(measured: Estimate, expected: float, bound: float) -> float:
    """Lean towards what the profile expects, as far as the measurement is unsure."""
    doubt = (measured.error**2 + measured.noise**2) / (PROFILE_ERROR * bound) ** 2
    return (measured.value + doubt * expected) / (1 + doubt)
