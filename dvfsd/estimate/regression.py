"""Bayesian linear regression, with an independent normal prior on each weight.

It is written out because a few dozen weights do not justify loading NumPy into a daemon that runs as root.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

Vector = Sequence[float]
Matrix = Sequence[Vector]

# An estimate's 5th and 95th centiles lie this many standard errors from the likeliest value.
STANDARD_ERRORS = 1.65
# The margin on a slowdown is this many standard errors, since at most one job in 50 should pass it.
MARGIN_ERRORS = 2.05
# The first pass trusts the cases this many times too much, so that a wrong prior is not mistaken for noise.
FIRST_PASS_TRUST = 4.0


class Normal(NamedTuple):
    """A prior, or an estimate with its standard error."""

    mean: float
    sd: float


class Case(NamedTuple):
    """One equation: target = weights . terms + noise."""

    terms: Vector
    target: float
    size: float  # The variance of the case's noise is in proportion to this.


class Fit(NamedTuple):
    weights: Vector
    used: Sequence[int]  # The weights that some case bears on. The others are still as their priors say.
    covariance: Matrix  # The covariance of the used weights.
    unused_sds: Vector  # The prior's standard deviation for each unused weight, and 0 for a used one.
    scatter: float  # The standard deviation of the noise in a case of size 1.

    def value(self, terms: Vector) -> float:
        return dot(self.weights, terms)

    def error(self, terms: Vector) -> float:
        """The standard error of `value`."""
        seen = [terms[j] for j in self.used]
        variance = sum(term * dot(row, seen) for term, row in zip(seen, self.covariance, strict=True) if term)
        return math.hypot(math.sqrt(max(variance, 0.0)), *map(mul, terms, self.unused_sds))


def dot(one: Vector, other: Vector) -> float:
    return sum(map(mul, one, other), 0.0)


def regress(cases: Sequence[Case], priors: Sequence[Normal], assumed_scatter: float) -> Fit:
    """Fit the weights to the cases, in two passes.

    The first pass finds how much the cases scatter, and the second weighs them by that against the priors.
    """
    used = [j for j, column in enumerate(zip(*(case.terms for case in cases), strict=True)) if any(column)]
    unused_sds = [0.0 if j in used else prior.sd for j, prior in enumerate(priors)]
    moments = _moments(cases, used)

    # The posterior. `sums` is its precision matrix, with precision x mean as a last column.
    def solved(scatter: float) -> Fit:
        sums = [[value / scatter**2 for value in row] for row in moments]
        for i, j in enumerate(used):
            sums[i][i] += priors[j].sd ** -2
            sums[i][-1] += priors[j].sd ** -2 * priors[j].mean
        covariance, evidence = _inverse([row[:-1] for row in sums]), [row[-1] for row in sums]
        weights = [prior.mean for prior in priors]
        for j, row in zip(used, covariance, strict=True):
            weights[j] = dot(row, evidence)
        return Fit(weights, used, covariance, unused_sds, scatter)

    first = solved(assumed_scatter / FIRST_PASS_TRUST)
    residuals = [(case.target - first.value(case.terms)) / math.sqrt(case.size) for case in cases]
    # Each weight that the cases decide, and not its prior, uses up a degree of freedom.
    decided = sum(1 - first.covariance[i][i] / priors[j].sd ** 2 for i, j in enumerate(used))
    # The assumed scatter counts as one more residual, so that a few lucky cases do not look exact.
    variance = (assumed_scatter**2 + dot(residuals, residuals)) / (1 + max(len(cases) - decided, 0.0))
    return solved(math.sqrt(variance))


def _moments(cases: Sequence[Case], used: Sequence[int]) -> Matrix:
    """The weighted normal equations: X'X, with X'y as a last column."""
    scales = [case.size**-0.5 for case in cases]
    columns = [[case.terms[j] * scale for case, scale in zip(cases, scales, strict=True)] for j in used]
    targets = [case.target * scale for case, scale in zip(cases, scales, strict=True)]
    rows: list[Vector] = []
    for i, column in enumerate(columns):
        # X'X is symmetric, so the part left of the diagonal is copied from the rows above.
        rows.append([*(row[i] for row in rows), *(dot(column, other) for other in (*columns[i:], targets))])
    return rows


def _inverse(matrix: Matrix) -> Matrix:
    """Invert a matrix by Gauss-Jordan elimination. The priors make it positive definite, so no pivot is 0."""
    rows = [list(row) for row in matrix]
    for i in range(len(rows)):
        # The inverse is built in place: each column, once eliminated, holds the identity's column instead.
        scale, rows[i][i] = 1 / rows[i][i], 1.0
        pivot = rows[i] = [value * scale for value in rows[i]]
        for k, row in enumerate(rows):
            if k != i:
                factor, row[i] = row[i], 0.0
                rows[k] = [value - factor * part for value, part in zip(row, pivot, strict=False)]
    return rows
