"""Least squares for a handful of weights, each of which starts from a guess and that guess's error."""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

Vector = Sequence[float]

BLOCK_S = 3.0  # Rows this close together in time share their errors.


class Row(NamedTuple):
    at_s: float
    terms: Vector
    target: float
    spread: float  # Its error, as a multiple of the scatter.


class Fit(NamedTuple):
    weights: Vector
    covariance: Sequence[Vector]
    scatter: float  # Of the rows about the fit, allowing for correlation.

    def value(self, terms: Vector) -> float:
        return dot(self.weights, terms)

    def error(self, terms: Vector) -> float:
        """The standard error of `value`. It grows as the terms leave the mixes that were fitted."""
        return math.sqrt(max(dot(terms, [dot(row, terms) for row in self.covariance]), 0.0))

    def miss(self, row: Row) -> float:
        return (row.target - self.value(row.terms)) / row.spread


def dot(one: Vector, other: Vector) -> float:
    return float(sum(map(mul, one, other)))


def totals_of(rows: Iterable[Vector]) -> Vector:
    return [sum(column) for column in zip(*rows, strict=True)]


def regress(rows: Sequence[Row], guesses: Vector, guess_errors: Vector, assumed_scatter: float) -> Fit:
    """Find weights such that each row's weighted sum is its target. A first pass finds the scatter."""
    columns = [[row.terms[j] / row.spread for row in rows] for j in range(len(guesses))]
    targets, scatter = [row.target / row.spread for row in rows], assumed_scatter
    for _ in range(2):
        precision = [[dot(one, other) / scatter**2 for other in columns] for one in columns]
        evidence = [dot(column, targets) / scatter**2 for column in columns]
        for j, (guess, error) in enumerate(zip(guesses, guess_errors, strict=True)):
            precision[j][j] += error**-2
            evidence[j] += guess * error**-2
        covariance = _inverse(precision)
        fit = Fit([dot(row, evidence) for row in covariance], covariance, scatter)
        scatter = _scatter(rows, fit, assumed_scatter)
    return fit._replace(scatter=scatter)


def _scatter(rows: Sequence[Row], fit: Fit, assumed: float) -> float:
    """The larger of the scatters of single rows and of blocks. The assumed one counts as one more miss."""
    decided = sum((fit.error(row.terms) / row.spread / fit.scatter) ** 2 for row in rows)  # Of the weights.
    blocks: dict[float, list[float]] = {}
    for row in rows:
        start_s = next((each for each in blocks if abs(row.at_s - each) <= BLOCK_S), row.at_s)
        blocks.setdefault(start_s, []).append(fit.miss(row))
    pooled = [sum(block) / math.sqrt(len(block)) for block in blocks.values()]
    return max(
        math.sqrt((assumed**2 + dot(misses, misses)) / (1 + max(len(misses) - decided, 0)))
        for misses in (pooled, [fit.miss(row) for row in rows])
    )


def _inverse(matrix: Sequence[Vector]) -> list[Vector]:
    """Gauss-Jordan elimination. The guesses make the matrix positive definite, so no pivot is zero."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[value - row[i] * part for value, part in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[size:] for row in rows]
