"""`dvfsd merge-reports`."""

from pathlib import Path
from typing import Annotated

import typer

from dvfsd.cli.common import JsonOption, warn
from dvfsd.cli.report_output import CsvOption, HtmlOption, Output
from dvfsd.report.fleet.merge import open_merged_report
from dvfsd.report.groupings import By


def merge_reports(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Each node's `dvfsd report --by job --json`.")
    ],
    by: Annotated[
        By, typer.Option(case_sensitive=False, help="The rows: node, or what the files' own rows are by.")
    ] = By.NODE,
    json: JsonOption = False,
    csv: CsvOption = False,
    html: HtmlOption = None,
) -> None:
    """Add nodes' reports up into the fleet's, and join each job's parts."""
    output = Output(json, csv, html)
    with open_merged_report(
        files, by, job_limit=output.job_limit, with_files_rows=html is not None, rows_only=csv
    ) as report:
        output.give(report)
    for warning in report.fleet.warnings if report.fleet else ():
        warn(warning)
