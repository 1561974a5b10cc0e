"""`dvfsd report`."""

import socket
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from dvfsd.cli.common import JSON_FORMAT, ConfigOption, JsonOption, format_table
from dvfsd.config.load import load_config
from dvfsd.errors import DvfsdError, InputError
from dvfsd.report import wording
from dvfsd.report.build import By, Question, Report, build_report
from dvfsd.report.export import write_csv, write_json
from dvfsd.report.figures import Row
from dvfsd.report.page import as_page
from dvfsd.report.period import EXAMPLES, choose_span
from dvfsd.report.queries import find_history
from dvfsd.text import printable

# A screen's worth. JSON and CSV list every job.
JOBS_SHOWN = 25
_BREAKDOWNS = (By.GPU, By.CLASS, By.JOB)


def report(
    period: Annotated[
        list[str] | None, typer.Argument(metavar="[PERIOD]", help=f"{EXAMPLES}. Default: all of the history.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="From the start of this.")] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="To the end of this day or month.")
    ] = None,
    by: Annotated[
        By | None, typer.Option(case_sensitive=False, help="The rows. Default: period; with --job, gpu.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="ID", help="One job's caps and slowdown.")] = None,
    simulated: Annotated[bool, typer.Option("--simulate", help="Read the simulation's history.")] = False,
    json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with charts.")] = None,
    config: ConfigOption = None,
) -> None:
    """Show the energy used and saved, and who was slowed, by period, GPU, class or job."""
    if json + csv + (html is not None) > 1:
        raise InputError("choose one of --json, --csv and --html.")
    settings = load_config(config)
    zone = ZoneInfo(settings.timezone) if settings.timezone else None
    if html is None:
        groupings = [by or (By.PERIOD if job is None else By.GPU)]
    else:
        groupings = [By.PERIOD if by is None or by in _BREAKDOWNS else by, By.GPU, By.CLASS]
        groupings += [By.JOB] if job is None else []
    question = Question(
        span=choose_span(" ".join(period) if period else None, since, until, datetime.now(zone)),
        zone=zone,
        groupings=tuple(groupings),
        job_id=job and job.strip().encode(errors="replace").decode(),
        job_limit=None if json or csv else JOBS_SHOWN,
    )
    answer = build_report(find_history(settings, simulated=simulated), settings, question)
    if json:
        write_json(answer, sys.stdout, JSON_FORMAT)
    elif csv:
        write_csv(answer, sys.stdout)
    elif html is not None:
        _write_page(html, as_page(answer, socket.gethostname()))
        print(printable(f"Wrote {html}."))
    else:
        print("\n\n".join(filter(None, _paragraphs(answer))))


def _write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise DvfsdError(
            f"cannot write {path}: {error.strerror}. Give --html a file you can write."
        ) from error


def _paragraphs(report: Report) -> Iterator[str]:
    yield printable(wording.heading(report))
    if report.simulated:
        yield wording.SIMULATED
    if not report.total.gpu_seconds:
        return
    if report.job_id is not None:
        yield _answer(wording.JOB_QUESTION, wording.job_answer(report))
        yield format_table(wording.CAP_HEADER, map(wording.cap_cells, report.caps))
    first, *others = [
        (title, figure, origin.word(report), printable(detail))
        for title, origin, figure, detail in wording.headlines(report)
    ]
    yield format_table(first, others)
    for by, rows in report.tables.items():
        yield _table(report, wording.grouping_title(by), [*rows, report.total], wording.columns(report))
        if by is By.JOB and len(rows) == JOBS_SHOWN:
            yield f"These are the {JOBS_SHOWN} that used the most; --csv and --json list them all."
    if report.job_id is None and report.jobs.most_slowed:
        yield _table(report, "Most delayed jobs", report.jobs.most_slowed, wording.delay_columns())
        yield wording.jobs_sentence(report)
    if report.control:
        yield _answer(wording.CONTROL_QUESTION, wording.control_answer(report, report.control))
    yield "\n".join(wording.notes(report))


def _answer(question: str, lines: Sequence[str]) -> str:
    return "\n  ".join([question, *map(printable, lines)])


def _table(report: Report, title: str, rows: Sequence[Row], columns: Sequence[wording.Column]) -> str:
    table = [["", title, *(row.label for row in rows)]]
    for column in columns:
        cells = [column.origin.word(report), column.title, *map(column.cell, rows)]
        width = max(map(len, cells))
        table.append([cell.rjust(width) for cell in cells])
    header, *lines = zip(*table, strict=True)
    return format_table(header, lines)
