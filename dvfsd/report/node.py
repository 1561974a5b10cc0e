"""A node's report: its history is loaded into the store, and the builder does the rest.

The history is the daemon's SQLite file of hourly sums. The store is a set of temporary tables, which hold
those sums by job, by GPU and so on.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, tzinfo
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import node_name
from dvfsd.config.schema import Config
from dvfsd.config.values import quoted
from dvfsd.ledger.history import FLUSH_S, history_path, system_history_path
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.report import period
from dvfsd.report.build import build_report
from dvfsd.report.figures import add_up, rates_for
from dvfsd.report.groupings import By
from dvfsd.report.history import HistoryReader, reading
from dvfsd.report.outlook import Observed, most_host_energy_j
from dvfsd.report.records import Period, Report, Subject


class Question(Struct, frozen=True):
    """What a report is asked to cover, and how its rows are to be grouped."""

    span: period.Span = period.Span()
    zone: tzinfo | None = None
    groupings: tuple[By, ...] = (By.PERIOD,)
    job_id: str | None = None
    job_limit: int | None = None


def find_history(config: Config, *, simulated: bool) -> Path:
    """The system's history, else this user's, else that of this user's simulation."""
    places = [] if simulated else [system_history_path(config), history_path(config, simulated=False)]
    places.append(history_path(config, simulated=True))
    for path in places:
        try:
            if path.exists():
                return path
        except OSError as error:
            raise DvfsdError(f"cannot read {path}: {error.strerror}. Ask for access to it.") from error
    raise DvfsdError(
        f"there is no history at {places[0]}. Start `dvfsd run{' --simulate' if simulated else ''}`, "
        "or pass the --config that it runs with."
    )


@contextmanager
def open_report(path: Path, config: Config, question: Question) -> Iterator[Report]:
    """Build a report, whose rows can be read until the block ends. The block does not hold up the daemon."""
    if question.job_id is not None and By.SERVER in question.groupings:
        raise InputError("servers' figures are not kept by job. Give either --job or --by server.")
    with reading(path, question.span, question.zone, question.job_id) as history:
        hours = history.hours()
        # An empty id, as from a shell variable that is not set, names no job.
        if question.job_id is not None and not (hours and question.job_id):
            raise _no_such_job(path, question.job_id, question.span, history)
        total = add_up(hours.values())
        subject = Subject(
            simulated=history.simulated(),
            node=history.node() or node_name(),
            cluster=history.cluster(),
            period=Period(*(_moment(end, question.zone) for end in astuple(question.span))),
            since=_moment(min(hours), question.zone) if hours else None,
            until=_moment(max(hours) + HOUR_S, question.zone) if hours else None,
            rates=rates_for(config, total),
            job_id=question.job_id,
            pod=history.pod_name(),
            other_runs=history.other_runs,
            caps=history.caps(),
        )
        observed = None
        if total.observed_j:
            observed_hours = sum(hour.observed_j > 0 for hour in hours.values())
            observed = Observed(
                observed_hours, history.observed_s(), most_host_energy_j(total, subject.rates)
            )
        # If mode `control` was on, its saving may be set beside what was predicted before this period.
        before_control = history.before_span() if total.control_s else None
        groupings = [_fitting_unit(hours) if by is By.PERIOD else by for by in question.groupings]
        # Every report needs the node's row for its total, and the jobs' rows for the most delayed jobs.
        store = history.load({*groupings, By.NODE, By.JOB}, subject, total)
        yield build_report(
            store,
            subject,
            groupings,
            job_limit=question.job_limit,
            observed=observed,
            before_control=before_control,
        )


def _no_such_job(path: Path, job_id: str, span: period.Span, history: HistoryReader) -> DvfsdError:
    problem = (
        f"{path} holds nothing on job {quoted(job_id)}{'' if span == period.Span() else ' in that period'}."
    )
    if meant := history.job_meant() or next(reversed(history.other_runs), None):
        return DvfsdError(f"{problem} Did you mean {quoted(meant)}?")
    return DvfsdError(
        f"{problem} A new job takes up to {FLUSH_S:.0f} s to appear, and only on the nodes where it ran. "
        "`dvfsd report --by job` lists the ids."
    )


def _fitting_unit(hours: Collection[int]) -> By:
    return By(period.fitting_unit(max(hours, default=0) - min(hours, default=0)))


def _moment(wall_s: float, zone: tzinfo | None) -> datetime | None:
    """The time as a date in this zone, or None for the open end of a period."""
    if not -math.inf < wall_s < period.LAST_WALL_S:
        return None
    return datetime.fromtimestamp(max(wall_s, 0.0), zone).astimezone(zone)
