"""Rows of figures as Markdown."""

from collections.abc import Sequence

from msgspec import Struct

from testbed.figures import (
    Figure,
    Row,
)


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
