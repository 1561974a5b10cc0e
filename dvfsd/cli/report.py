"""`dvfsd report`."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from dvfsd.cli.common import JsonOption, SimulationConfigOption
from dvfsd.cli.report_output import CsvOption, HtmlOption, Output
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.load import load_config
from dvfsd.report.groupings import BY_TIME, By
from dvfsd.report.node import Question, find_history, open_report
from dvfsd.report.period import EXAMPLES, choose_span


def report(
    period: Annotated[
        list[str] | None, typer.Argument(metavar="PERIOD", help=f"{EXAMPLES}. Default: all of the history.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="From the start of this.")] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="To the end of this day or month.")
    ] = None,
    by: Annotated[
        By | None, typer.Option(case_sensitive=False, help="The rows. Default: period; with --job, gpu.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="One job's caps and slowdown, in its latest run.")
    ] = None,
    simulated: Annotated[bool, typer.Option("--simulate", help="Read the simulation's history.")] = False,
    json: JsonOption = False,
    csv: CsvOption = False,
    html: HtmlOption = None,
    config: SimulationConfigOption = None,
) -> None:
    """Show the energy used and saved, and who was slowed, by period, GPU, class, job or account."""
    output = Output(json, csv, html)
    settings = load_config_or_defaults(config, simulated=True) if simulated else load_config(config)
    zone = ZoneInfo(settings.timezone) if settings.timezone else None
    # Text, JSON and CSV have one table. A page has several, and always one by time for its charts.
    if html is None:
        groupings = [by or (By.PERIOD if job is None else By.GPU)]
    else:
        groupings = [by or By.PERIOD, *([] if by in (None, *BY_TIME) else [By.PERIOD]), By.GPU, By.CLASS]
        groupings += [By.JOB] if job is None else []
    question = Question(
        span=choose_span(" ".join(period) if period else None, since, until, datetime.now(zone)),
        zone=zone,
        groupings=tuple(groupings),
        # An argument that is not UTF-8 has surrogates, which SQLite would refuse.
        job_id=job and job.strip().encode(errors="replace").decode(),
        job_limit=output.job_limit,
    )
    with open_report(find_history(settings, simulated=simulated), settings, question) as answer:
        output.give(answer)
