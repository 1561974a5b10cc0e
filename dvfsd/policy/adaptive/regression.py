"""Least squares for a handful of weights, each of which starts from a guess and that guess's error."""

import math
from collections.abc import Sequence
from operator import mul

from msgspec import Struct

Vector = Sequence[float]


class Fit(Struct, frozen=True):
    weights: Vector
    covariance: Sequence[Vector]

    def value(self, terms: Vector) -> float:
        return dot(self.weights, terms)

    def error(self, terms: Vector) -> float:
        """The standard error of `value`. It grows as the terms leave the mixes that were fitted."""
        variance = sum(
            term * dot(row, terms) for term, row in zip(terms, self.covariance, strict=False) if term
        )
        return math.sqrt(max(variance, 0.0))


def dot(one: Vector, other: Vector) -> float:
    return float(sum(map(mul, one, other)))


def regress(
    rows: Sequence[Vector], targets: Vector, errors: Vector, guesses: Vector, guess_errors: Vector
) -> Fit:
    """Find weights such that each row's weighted sum is its target, give or take that row's error."""
    columns = [[row[j] / error for row, error in zip(rows, errors, strict=True)] for j in range(len(guesses))]
    scaled = [target / error for target, error in zip(targets, errors, strict=True)]
    precision = [[dot(one, other) for other in columns] for one in columns]
    evidence = [dot(column, scaled) for column in columns]
    for j, (guess, error) in enumerate(zip(guesses, guess_errors, strict=True)):
        precision[j][j] += error**-2
        evidence[j] += guess * error**-2
    covariance = _inverse(precision)
    return Fit([dot(row, evidence) for row in covariance], covariance)


def _inverse(matrix: Sequence[Vector]) -> list[Vector]:
    """Gauss-Jordan elimination. The guesses make the matrix positive definite, so no pivot is zero."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[value - row[i] * part for value, part in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[size:] for row in rows]
