"""How a quantity y, such as time or energy, depends on amounts of work a and on the clock.

    y = sum over amounts of a (w shape(cap) + v x + sum over knots k of u_k max(x - k, 0)
                               + tilt s c + step [x > 0])

An amount a is one kind of work, such as bytes of DRAM traffic or Tensor Core cycles, and its weight w is how
much of y one unit of it takes with no cap. x is the *stretch*: the uncapped clock over the capped one, less
1. A power limit moves the uncapped clock, so x is a mean, and its *spread* s is its standard deviation. The
contrast c is 1 for cycles and 0 for bytes, less its mean. So the tilt acts only on work that has a larger or
a smaller share of cycles than the job's mean.

The profile is the set of curves that the card's model is expected to follow, and `shape` is what it expects
under a cap. So the slope v, the bends u, the step and the tilt are the job's departures from the profile, and
their priors centre on 0. They are relative: each is multiplied by the mean of w's prior.
"""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import NamedTuple

from dvfsd.estimate.prior import Expected
from dvfsd.estimate.regression import Case, Normal, Vector, dot, regress

BYTES, CYCLES = range(2)  # The first two groups of amounts.
# The stretches at which a curve may bend. They lie closest where a usual budget ends.
KNOTS = (0.06, 0.12, 0.19, 0.27, 0.36, 0.47, 0.6, 0.76, 0.95)
# How far one job's slope lies from the profile's, where a slope of 1 follows the clock in full.
SLOPE_SD = 0.35
# How much the slope may change at a knot, as it does at a roofline's knee.
BEND_SD = 0.25
# A power limit holds heavy arithmetic at a lower clock than other work, so a cap stretches such work less,
# while each stretch costs it more. Work whose share of cycles is a sixth above the mean may therefore slow
# more or less than the mean by about the whole spread.
TILT_SD = 6.0


class Regressor(NamedTuple):
    """One of the amounts a in the equation, with its prior and its shape."""

    weight: Normal  # The prior of w.
    shape: Callable[[int | None], float]
    group: int = BYTES  # The amounts of a group bend together, since no data could tell their knees apart.
    departure_scale: float = 1.0  # Scales the priors of the departures from the profile.


class Point(NamedTuple):
    """One measurement of the quantity."""

    cap_mhz: int | None
    amounts: Vector
    value: float
    blur: float = 0.0  # The measurement is as noisy as if its amounts were this much larger.

    @property
    def size(self) -> float:
        """The variance of its noise is in proportion to this."""
        return sum(self.amounts) + self.blur


class _Basis(NamedTuple):
    """The parts of the equation that depend only on the cap."""

    shapes: Vector
    slopes: Vector
    bends: Vector
    spread: float
    step: float


class Response:
    """The equation above, fitted to some measurements."""

    def __init__(
        self,
        regressors: Sequence[Regressor],
        expected: Expected,
        points: Sequence[Point],
        assumed_scatter: float,
        step_sd: float = 0.0,
    ) -> None:
        """`step_sd` is the share by which the quantity may jump as soon as a cap binds."""
        self._regressors, self._expected, self._step_sd = regressors, expected, step_sd
        self._scales = [each.weight.mean * each.departure_scale for each in regressors]
        self._group_scales = [
            [scale * (each.group == group) for each, scale in zip(regressors, self._scales, strict=True)]
            for group in sorted({each.group for each in regressors})
        ]
        # Without GPM the cycles are opaque time, which is already counted at its own clock.
        self._contrast = self._cycles_contrast(points) if expected.has_gpm else ()
        self._bases: dict[int | None, _Basis] = {}
        # Each point's variance is taken to grow with its amounts. As in a ratio estimator, each cap's fitted
        # total then equals its measured total, so noise in the amounts does not flatten the curve. A point
        # with a blur counts for less in both totals.
        cases = [
            Case(self._terms(each.cap_mhz, each.amounts), each.value, each.size)
            for each in points
            if any(each.amounts)
        ]
        priors = [
            *(each.weight for each in regressors),
            *[Normal(0.0, SLOPE_SD)] * len(regressors),
            *[Normal(0.0, BEND_SD)] * (len(KNOTS) * len(self._group_scales)),
            Normal(0.0, TILT_SD),
            Normal(0.0, 1.0),  # This is the step, whose term `_basis` has already scaled by `step_sd`.
        ]
        self.fit, self.cases = regress(cases, priors, assumed_scatter), len(cases)
        self.weights = self.fit.weights[: len(regressors)]  # The w of each amount.

    def value(self, cap_mhz: int | None, amounts: Vector) -> float:
        return self.fit.value(self._terms(cap_mhz, amounts))

    def error(self, cap_mhz: int | None, amounts: Vector) -> float:
        """The standard error of `value`."""
        return self.fit.error(self._terms(cap_mhz, amounts))

    def growth(self, from_mhz: int | None, to_mhz: int | None, amounts: Vector) -> Normal:
        """By what share the quantity grows from one cap to another."""
        before, after = self._terms(from_mhz, amounts), self._terms(to_mhz, amounts)
        if (base := self.fit.value(before)) <= 0:  # The fit says nothing of a mix so unlike those it saw.
            return Normal(self._expected.stretch(to_mhz), self._expected.stretch(to_mhz))
        ratio = self.fit.value(after) / base
        # The standard error of the ratio is propagated from that of the weights, by the delta method.
        gradient = [one - ratio * other for one, other in zip(after, before, strict=True)]
        return Normal(ratio - 1, self.fit.error(gradient) / base)

    def residual(self, points: Sequence[Point]) -> Normal:
        """How far these points together lie above the fit."""
        terms = [sum(each) for each in zip(*(self._terms(p.cap_mhz, p.amounts) for p in points), strict=True)]
        noise = self.fit.scatter * math.sqrt(sum(each.size for each in points))
        excess = sum(each.value for each in points) - self.fit.value(terms)
        return Normal(excess, math.hypot(noise, self.fit.error(terms)))

    def _cycles_contrast(self, points: Sequence[Point]) -> Vector:
        """Factors on the bytes and the cycles that give c in the equation, which is 0 for the points' sum."""
        if len(self._group_scales) <= CYCLES:
            return ()
        moved, counted = (
            sum(dot(each.amounts, self._group_scales[group]) for each in points) for group in (BYTES, CYCLES)
        )
        cycles_share = counted / (moved + counted) if counted else 0.0
        return -cycles_share, 1 - cycles_share

    def _terms(self, cap_mhz: int | None, amounts: Vector) -> Vector:
        """What w, v, u, the tilt and the step are multiplied by, in that order."""
        if cap_mhz not in self._bases:
            self._bases[cap_mhz] = self._basis(cap_mhz)
        shapes, slopes, bends, spread, step = self._bases[cap_mhz]
        by_group = [dot(amounts, scales) for scales in self._group_scales]
        return [
            *map(mul, amounts, shapes),
            *map(mul, amounts, slopes),
            *[scaled * bend for scaled in by_group for bend in bends],
            spread * dot(self._contrast, by_group),
            step * sum(by_group),
        ]

    def _basis(self, cap_mhz: int | None) -> _Basis:
        x = self._expected.stretch(cap_mhz)
        return _Basis(
            shapes=[each.shape(cap_mhz) for each in self._regressors],
            slopes=[scale * x for scale in self._scales],
            bends=[max(x - knot, 0.0) for knot in KNOTS],
            spread=self._expected.spread(cap_mhz),
            step=self._step_sd if x else 0.0,
        )
