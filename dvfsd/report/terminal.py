"""A report as plain text."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dvfsd.base.text import printable
from dvfsd.report import answers, wording
from dvfsd.report.build import JOBS_SHOWN
from dvfsd.report.figures import Row
from dvfsd.report.groupings import GROUPINGS, By
from dvfsd.report.records import Report

# A report is often piped or mailed, so its tables are never wrapped or cut to fit a terminal.
UNLIMITED_WIDTH = 1_000_000


def as_text(report: Report) -> str:
    return "\n\n".join(filter(None, _paragraphs(report)))


def _paragraphs(report: Report) -> Iterator[str]:
    yield printable(wording.heading(report))
    if report.simulated:
        yield wording.SIMULATED
    if not report.total.gpu_seconds:
        return
    yield answers.summary(report)
    yield _lay_out(
        (each.title, each.figure, each.origin.word(report), each.detail) for each in wording.headlines(report)
    )
    if asked := answers.question(report):
        question, answer = asked
        yield "\n  ".join([question, *map(printable, answer)])
    if report.job_id is not None:
        yield _lay_out([wording.CAP_HEADER, *map(wording.cap_cells, report.caps)])
    yield from _tables(report)
    yield "\n".join(map(printable, answers.notes(report)))


def _tables(report: Report) -> Iterator[str]:
    for by, found in report.tables.items():
        rows = list(found)
        # Servers get no total row: the total covers other work too, and has no figures for their tokens.
        shown = rows if by is By.SERVER else [*rows, report.total]
        if shown:
            yield _table(report, GROUPINGS[by].title, shown, wording.columns(report, rows, by))
        else:
            yield "No server with a latency target ran in this period."
        if by is By.JOB and len(rows) == JOBS_SHOWN:
            yield f"These are the {JOBS_SHOWN} that used the most; --csv and --json list them all."
    if report.fleet and (nodes := report.fleet.most_slowed):
        yield _table(report, "Most slowed nodes", nodes, wording.node_delay_columns(nodes))
    if report.job_id is None and (jobs := report.jobs.most_slowed):
        yield _table(report, "Most delayed jobs", jobs, wording.job_delay_columns(jobs))
        yield answers.jobs_sentence(report)


def _table(report: Report, title: str, rows: Sequence[Row], columns: Sequence[wording.Column]) -> str:
    lines = [
        ["", *(column.origin.word(report) for column in columns)],
        [title, *(column.title for column in columns)],
        *([row.label, *(column.cell(row) for column in columns)] for row in rows),
    ]
    return _lay_out(lines, figures=True)


def _lay_out(lines: Iterable[Sequence[str]], *, figures: bool = False) -> str:
    """With `figures`, every column but the first is aligned to the right."""
    table = Table.grid(padding=(0, 2))
    # rich takes seconds over the cells of a year's hours, so it gets each column as one cell of many lines.
    columns = [Text("\n".join(map(printable, cells))) for cells in zip(*lines, strict=True)]
    for place in range(len(columns)):
        table.add_column(justify="right" if figures and place else "left", no_wrap=True)
    table.add_row(*columns)
    Console(file=(text := io.StringIO()), width=UNLIMITED_WIDTH, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
