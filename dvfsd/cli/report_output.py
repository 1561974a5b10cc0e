"""The forms in which `report` and `merge-reports` give a report."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.report.build import JOBS_SHOWN
from dvfsd.report.export import write_csv, write_json
from dvfsd.report.records import Report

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
    def job_limit(self) -> int | None:
        """The most jobs to list. People are shown only the largest, and programs get them all."""
        return None if self.json or self.csv else JOBS_SHOWN

    def give(self, report: Report) -> None:
        """Print or write the report in the chosen form.

        Jinja2 and rich are slow to import, so each is imported only for the form that needs it.
        """
        if self.json:
            write_json(report, sys.stdout)
        elif self.csv:
            write_csv(report, sys.stdout)
        elif self.html is not None:
            from dvfsd.report.page import as_page

            _write_page(self.html, as_page(report))
            print(printable(f"Wrote {self.html}."))
        else:
            from dvfsd.report.terminal import as_text

            print(as_text(report))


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
    """Whether the path holds something that is not a page, and so must not be overwritten.

    `merge-reports --html *.json` would otherwise overwrite the first node's report.
    """
    if path.suffix.casefold() in (".html", ".htm") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) not in (b"", b"<")
