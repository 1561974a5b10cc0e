"""Figures beside their targets. A test asserts that none is missed, and a benchmark prints them."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

TARGET_BUDGET = 0.05  # The slowdown budget that the targets are set for.
POINT = 0.01
# Two runs of the same work differ by this much through rounding alone.
ROUNDING = 1e-9


class Figure(Struct, frozen=True):
    text: str
    target: str
    met: bool

    def __str__(self) -> str:
        return f"{self.text} ({self.target}: {'pass' if self.met else '**MISS**'})"


Row = Mapping[str, Figure | str]  # By column.


def percent(share: float) -> str:
    return f"{round(share, 3) + 0.0:.1%}"


def points(share: float) -> str:
    return f"{share / POINT:.2f} points"


def at_most(share: float, limit: float, show=percent) -> Figure:
    return Figure(show(share), f"≤ {show(limit)}", share <= limit + ROUNDING)


def at_least(share: float, limit: float, show=percent) -> Figure:
    return Figure(show(share), f"≥ {show(limit)}", share >= limit - ROUNDING)


def holds(claim: bool) -> Figure:
    return Figure("yes" if claim else "no", "must", claim)


def counters(gpm: bool) -> str:
    return "with GPM" if gpm else "without"


def judged(rows: Iterable[Row]) -> list[tuple[str, Figure]]:
    """The figures that have a target, each with its column."""
    return [(column, cell) for row in rows for column, cell in row.items() if isinstance(cell, Figure)]


def misses(rows: Iterable[Row]) -> list[str]:
    """Rows with no target count as a miss, so that a check of nothing cannot pass."""
    if not (figures := judged(rows)):
        return ["no figure has a target"]
    return [f"{column}: {figure}" for column, figure in figures if not figure.met]
