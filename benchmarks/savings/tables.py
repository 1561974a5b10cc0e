"""Figures beside their targets, as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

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


class Table(Struct, frozen=True):
    title: str
    source: str  # What the figures rest on.
    rows: Sequence[Row]

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in self.rows)]
        body = "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)
        return f"## {self.title}\n\n{self.source}\n\n{body}\n"


def _cell(value: Figure | str) -> str:
    return str(value).replace("|", r"\|")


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


def misses(rows: Iterable[Row]) -> list[str]:
    return [
        f"{column}: {cell}"
        for row in rows
        for column, cell in row.items()
        if isinstance(cell, Figure) and not cell.met
    ]
