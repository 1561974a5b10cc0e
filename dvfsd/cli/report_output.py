"""The forms in which `report` and `merge-reports` give a report."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.cli.common import format_table
from dvfsd.report import answers, wording
from dvfsd.report.build import JOBS_SHOWN, By, Report
from dvfsd.report.export import write_csv, write_json
from dvfsd.report.figures import Row
from dvfsd.report.page import as_page

CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
HtmlOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with charts.")]


class Output(Struct, frozen=True):
    json: bool
    csv: bool
    html: Path | None

    def __post_init__(self) -> None:
        if self.json + self.csv + (self.html is not None) > 1:
            raise InputError("choose one of --json, --csv and --html.")

    @property
    def for_programs(self) -> bool:
        return self.json or self.csv

    def give(self, report: Report) -> None:
        if self.json:
            write_json(report, sys.stdout)
        elif self.csv:
            write_csv(report, sys.stdout)
        elif self.html is not None:
            _write_page(self.html, as_page(report))
            print(printable(f"Wrote {self.html}."))
        else:
            print("\n\n".join(filter(None, _paragraphs(report))))


def _write_page(path: Path, page: str) -> None:
    try:
        if _is_another_kind_of_file(path):
            raise InputError(printable(f"{path} exists and is not a page. Name the page right after --html."))
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise DvfsdError(
            f"cannot write {path}: {error.strerror}. Give --html a file you can write."
        ) from error


def _is_another_kind_of_file(path: Path) -> bool:
    """Such as the first node's report, in `merge-reports --html *.json`."""
    if path.suffix.casefold() in (".html", ".htm") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) not in (b"", b"<")


def _paragraphs(report: Report) -> Iterator[str]:
    yield printable(wording.heading(report))
    if report.simulated:
        yield wording.SIMULATED
    if not report.total.gpu_seconds:
        return
    yield answers.lead(report)
    first, *others = [
        (title, figure, origin.word(report), printable(detail))
        for title, origin, figure, detail in wording.headlines(report)
    ]
    yield format_table(first, others)
    if asked := answers.question(report):
        yield "\n  ".join([asked[0], *map(printable, asked[1])])
    if report.job_id is not None:
        yield format_table(wording.CAP_HEADER, map(wording.cap_cells, report.caps))
    yield from _tables(report)
    yield "\n".join(answers.notes(report))


def _tables(report: Report) -> Iterator[str]:
    for by, found in report.tables.items():
        rows = list(islice(found, JOBS_SHOWN if by is By.JOB else None))
        yield _table(report, wording.grouping_title(by), [*rows, report.total], wording.columns(report, rows))
        if by is By.JOB and len(rows) == JOBS_SHOWN:
            yield f"These are the {JOBS_SHOWN} that used the most; --csv and --json list them all."
    if report.fleet and (nodes := report.fleet.most_slowed):
        yield _table(report, "Most slowed nodes", nodes, wording.node_delay_columns(nodes))
    if report.job_id is None and (jobs := report.jobs.most_slowed):
        yield _table(report, "Most delayed jobs", jobs, wording.job_delay_columns(jobs))
        yield answers.jobs_sentence(report)


def _table(report: Report, title: str, rows: Sequence[Row], columns: Sequence[wording.Column]) -> str:
    table = [["", title, *(row.label for row in rows)]]
    for column in columns:
        cells = [column.origin.word(report), column.title, *map(column.cell, rows)]
        width = max(map(len, cells))
        table.append([cell.rjust(width) for cell in cells])
    header, *lines = zip(*table, strict=True)
    return format_table(header, lines)
