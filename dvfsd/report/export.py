"""A report for other programs: as CSV, and as the fields of its JSON."""

import csv
from operator import attrgetter
from typing import TextIO

from msgspec.structs import asdict

from dvfsd.report.build import Report
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.text import printable

# A spreadsheet runs a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")
_FIGURES = tuple(name for name in Row.__struct_fields__ if name not in ("key", "label"))


def as_document(report: Report) -> dict[str, object]:
    document = asdict(report)
    ((by, rows),) = document.pop("tables").items()
    return {**document, "by": by, "rows": rows}


def write_csv(report: Report, output: TextIO) -> None:
    """One line for each row and none for the total, so that a column can be summed."""
    ((by, rows),) = report.tables.items()
    source = "simulated" if report.simulated else "real"
    scales = [JOULES_PER_KWH if name.endswith("_joules") else 1 for name in _FIGURES]
    figures = attrgetter(*_FIGURES)
    writer = csv.writer(output)
    writer.writerow([by.value, "label", "source", *(name.replace("_joules", "_kwh") for name in _FIGURES)])
    for row in rows:
        cells = [
            "" if value is None else f"{value / scale:.9g}"
            for value, scale in zip(figures(row), scales, strict=True)
        ]
        writer.writerow([_inert(row.key), _inert(row.label), source, *cells])


def _inert(text: str) -> str:
    """Text that stays text, also where a spreadsheet splits cells at semicolons."""
    pieces = printable(text).split(";")
    return ";".join(f"'{each}" if each.lstrip(' "').startswith(_FORMULA_STARTS) else each for each in pieces)
