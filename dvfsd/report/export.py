"""A report for other programs: as JSON or CSV. Rows go out in batches, as a year's jobs fill 150 MB."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from msgspec import json
from msgspec.structs import asdict, astuple

from dvfsd.base.tables import spreadsheet_text
from dvfsd.report.build import Report
from dvfsd.report.figures import JOULES_PER_KWH, Row

FORMAT = 1
BATCH_ROWS = 500  # Few enough to stay in the processor's cache.

_FIGURES = Row.__struct_fields__[2:-2]  # Between the key and label, and the cluster and start.


def write_json(report: Report, output: TextIO) -> None:
    fields = asdict(report)
    ((by, rows),) = fields.pop("tables").items()
    document = {"format": FORMAT, **fields, "by": by, "rows": []}
    output.write(json.encode(document).decode().removesuffix("]}"))
    for number, batch in enumerate(_batches(rows)):
        output.write(("," if number else "") + json.encode(batch)[1:-1].decode())
    output.write("]}\n")


def write_csv(report: Report, output: TextIO) -> None:
    """One line for each row and none for the total, so that a column can be summed."""
    ((by, rows),) = report.tables.items()
    source = "simulated" if report.simulated else "real"
    header = [by.value, "label", "source", *(name.replace("_joules", "_kwh") for name in _FIGURES)]
    header += ["cluster", "start_time"]
    output.write(",".join(header) + "\n")
    for batch in _batches(rows):
        output.write("".join(_lines(batch, source)))


def _batches(rows: Iterable[Row]) -> Iterator[Sequence[Row]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, BATCH_ROWS)), [])


def _lines(rows: Sequence[Row], source: str) -> Iterator[str]:
    keys, labels, *figures, clusters, starts = zip(*map(astuple, rows), strict=True)
    columns = [
        [joules and joules / JOULES_PER_KWH for joules in column] if name.endswith("_joules") else column
        for name, column in zip(_FIGURES, figures, strict=True)
    ]
    # The csv module takes seconds to print the numbers of a year's jobs.
    numbers = json.Encoder().encode_lines(zip(*columns, strict=True)).decode().replace("null", "")
    for key, label, line, cluster, start in zip(
        keys, labels, numbers.splitlines(), clusters, starts, strict=True
    ):
        run = f"{_cell(cluster) if cluster else ''},{start or ''}"
        yield f"{_cell(key)},{_cell(label)},{source},{line[1:-1]},{run}\n"


def _cell(text: str) -> str:
    return '"' + spreadsheet_text(text).replace('"', '""') + '"'
