"""A report for other programs: as CSV, and as the fields of its JSON."""

import re
from operator import attrgetter
from typing import TextIO

from msgspec import json
from msgspec.structs import asdict

from dvfsd.report.build import Report
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.text import printable

# A spreadsheet runs a cell that begins with one of these.
_FORMULA_START = re.compile(r'(^|;)(?=[ "]*[=+@-])')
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
    header = [by.value, "label", "source", *(name.replace("_joules", "_kwh") for name in _FIGURES)]
    output.write(",".join(header) + "\n")
    for row in rows:
        values = [value and value / scale for value, scale in zip(figures(row), scales, strict=True)]
        # The csv module takes seconds to print the numbers of a year's jobs.
        numbers = json.encode(values)[1:-1].decode().replace("null", "")
        output.write(f"{_cell(row.key)},{_cell(row.label)},{source},{numbers}\n")


def _cell(text: str) -> str:
    """Text that stays text, also where a spreadsheet splits cells at semicolons."""
    inert = _FORMULA_START.sub(r"\1'", printable(text))
    return '"' + inert.replace('"', '""') + '"'
