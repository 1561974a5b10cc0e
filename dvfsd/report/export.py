"""A report for other programs: as JSON or CSV. Rows go out in batches, as a year's jobs fill 150 MB."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import TextIO

from msgspec import json
from msgspec.structs import asdict

from dvfsd.base.tables import spreadsheet_text
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.groupings import GROUPINGS
from dvfsd.report.records import Report

FORMAT = 1
BATCH_ROWS = 500  # A batch of this size stays in the processor's cache.

_FIELDS = Row.__struct_fields__
# These figures are in every CSV. Their columns follow the order of Row's fields.
_FIGURES = _FIELDS[_FIELDS.index("label") + 1 : _FIELDS.index("cluster")]


def write_json(report: Report, output: TextIO) -> None:
    fields = asdict(report)
    del fields["total_sums"]
    ((by, rows),) = fields.pop("tables").items()
    document = {"format": FORMAT, **fields, "by": by, "rows": []}
    # The last list is left open, so that the rows can follow without all being in memory at once.
    output.write(json.encode(document).decode().removesuffix("]}"))
    for number, batch in enumerate(_batches(rows)):
        output.write(("," if number else "") + json.encode(batch)[1:-1].decode())
    output.write("]}\n")


def write_csv(report: Report, output: TextIO) -> None:
    """Write one line for each row and none for the total, so that a column can be summed."""
    ((by, rows),) = report.tables.items()
    source = "simulated" if report.simulated else "real"
    figures = (*_FIGURES, *GROUPINGS[by].own_sums, *GROUPINGS[by].own_ratios)
    header = [by.value, "label", "source", *(name.replace("_joules", "_kwh") for name in figures)]
    header += ["cluster", "start_time"]
    output.write(",".join(header) + "\n")
    for batch in _batches(rows):
        output.write("".join(_lines(batch, figures, source)))


def _batches(rows: Iterable[Row]) -> Iterator[Sequence[Row]]:
    rest = iter(rows)
    # This form of `iter` calls the function until it returns the empty list.
    return iter(lambda: list(islice(rest, BATCH_ROWS)), [])


def _lines(rows: Sequence[Row], figures: Sequence[str], source: str) -> Iterator[str]:
    table = list(map(list, map(attrgetter(*figures), rows)))
    for place, name in enumerate(figures):
        if name.endswith("_joules"):
            for values in table:
                if joules := values[place]:
                    values[place] = joules / JOULES_PER_KWH
    # The csv module takes seconds to print the numbers of a year's jobs, so they are printed as JSON arrays.
    numbers = json.Encoder().encode_lines(table).decode().replace("null", "")
    for row, line in zip(rows, numbers.splitlines(), strict=True):
        # With its id, a job's cluster and start time tell one run of it from another.
        run = f"{_cell(row.cluster) if row.cluster else ''},{row.start_time or ''}"
        key = _cell(row.key)
        label = key if row.label == row.key else _cell(row.label)
        yield f"{key},{label},{source},{line[1:-1]},{run}\n"


def _cell(text: str) -> str:
    return '"' + spreadsheet_text(text).replace('"', '""') + '"'
