"""From a history file to a report."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, tzinfo
from enum import Enum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import node_name
from dvfsd.config.schema import Config
from dvfsd.config.values import quoted
from dvfsd.ledger.history import FLUSH_S
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.store import Usage
from dvfsd.report import period
from dvfsd.report.figures import Rates, Row, add_up, make_row, rates_for
from dvfsd.report.outlook import Outcome, Outlook, host_share, judge, outcome
from dvfsd.report.queries import Cap, JobUsage, Queries, reading

MOST_SLOWED = 5
JOBS_SHOWN = 25  # A screen's worth. JSON and CSV list every job.
# The policy aims to stay within a point of the budget, and needs about a minute to settle.
BUDGET_TOLERANCE = 0.01
JUDGED_BUSY_S = 60.0


class By(str, Enum):
    PERIOD = "period"  # Hours, days or months, whichever fits.
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    YEAR = "year"
    GPU = "gpu"
    CLASS = "class"
    JOB = "job"
    ACCOUNT = "account"
    PARTITION = "partition"
    NAMESPACE = "namespace"
    NODE = "node"


BY_TIME = (By.PERIOD, By.HOUR, By.DAY, By.WEEK, By.MONTH, By.YEAR)
BY_JOB_LABEL = (By.ACCOUNT, By.PARTITION, By.NAMESPACE)  # Each is named as in Terms.job_labels.


class Question(Struct, frozen=True):
    span: period.Span = period.Span()
    zone: tzinfo | None = None
    groupings: tuple[By, ...] = (By.PERIOD,)
    job_id: str | None = None
    job_limit: int | None = None


class Jobs(Struct, frozen=True):
    count: int
    over_budget: int
    most_slowed: list[Row]


class Period(Struct, frozen=True):
    """The period that was asked for. An end that was left open is None."""

    since: period.Moment | None = None
    until: period.Moment | None = None


class Fleet(Struct, frozen=True):
    node_count: int
    most_slowed: list[Row]
    warnings: list[str]


class Report(Struct, frozen=True):
    simulated: bool
    node: str | None  # Either this or `fleet` is given.
    fleet: Fleet | None
    period: Period
    since: datetime | None  # The bounds of the hours that have figures.
    until: datetime | None
    rates: Rates
    total: Row
    tables: dict[By, Iterable[Row]]  # Each can be gone through once.
    jobs: Jobs
    control: Outlook | None
    outcome: Outcome | None
    job_id: str | None
    caps: tuple[Cap, ...]
    pod: str | None = None  # NAMESPACE/POD, if the job that was asked for is one.
    other_runs: tuple[str, ...] = ()  # Of that job's id in the period, each as ID@START.
    cluster: str | None = None  # The node's.


@contextmanager
def open_report(path: Path, config: Config, question: Question) -> Iterator[Report]:
    """A million jobs would not fit in memory, so their rows are read as the caller goes through them."""
    with reading(path, question.span, question.job_id) as queries:
        hours = queries.by_hour()
        if question.job_id is not None and not (hours and question.job_id):
            raise _no_such_job(
                path,
                question.job_id,
                question.span,
                queries.job_meant() or next(reversed(queries.other_runs), None),
            )
        total = add_up(hours.values())
        rates = rates_for(config, total)
        groupings = dict.fromkeys(_fitting(hours) if by is By.PERIOD else by for by in question.groupings)
        most_slowed = list(_job_rows(queries.most_delayed_jobs(MOST_SLOWED), rates))
        observed_hours = sum(hour.observed_j > 0 for hour in hours.values())
        whole_node = question.job_id is None
        observed_s = queries.observed_s() if whole_node and total.observed_j else 0.0
        total_row = make_row("total", "Total", total, rates)
        if run := queries.chosen_run():
            total_row.cluster, total_row.start_time = run.cluster or None, run.start_wall_s
        report = Report(
            simulated=queries.simulated(),
            node=_node(queries),
            fleet=None,
            period=Period(*(_moment(end, question.zone) for end in astuple(question.span))),
            since=_moment(min(hours), question.zone) if hours else None,
            until=_moment(max(hours) + HOUR_S, question.zone) if hours else None,
            rates=rates,
            total=total_row,
            tables={by: _rows(by, queries, hours, question, rates) for by in groupings},
            jobs=Jobs(*queries.count_jobs(JUDGED_BUSY_S, BUDGET_TOLERANCE), most_slowed),
            control=judge(total, observed_hours, observed_s, host_share(total, rates))
            if whole_node
            else None,
            outcome=_outcome(total, queries) if whole_node and total.control_s else None,
            job_id=question.job_id,
            caps=queries.caps(),
            pod=queries.pod_name(),
            other_runs=queries.other_runs,
            cluster=queries.cluster(),
        )
        queries.unlock()
        yield report


def label_of(key: str, by: By) -> str:
    return key or f"(no {by.value})"


def _no_such_job(path: Path, job_id: str, span: period.Span, meant: str | None) -> DvfsdError:
    problem = (
        f"{path} holds nothing on job {quoted(job_id)}{'' if span == period.Span() else ' in that period'}."
    )
    if meant:
        return DvfsdError(f"{problem} Did you mean {quoted(meant)}?")
    return DvfsdError(
        f"{problem} A new job takes up to {FLUSH_S:.0f} s to appear, and only on the nodes where it ran. "
        "`dvfsd report --by job` lists the ids."
    )


def _fitting(hours: Collection[int]) -> By:
    return By(period.fitting_unit(max(hours, default=0) - min(hours, default=0)))


def _moment(wall_s: float, zone: tzinfo | None) -> datetime | None:
    if not -math.inf < wall_s < period.LAST_WALL_S:
        return None
    return datetime.fromtimestamp(max(wall_s, 0.0), zone).astimezone(zone)


def _node(queries: Queries) -> str:
    return queries.node() or node_name()


def _outcome(total: Usage, queries: Queries) -> Outcome:
    return outcome(total, total if total.observed_j else queries.earlier())


def _rows(
    by: By, queries: Queries, hours: Mapping[int, Usage], question: Question, rates: Rates
) -> Iterable[Row]:
    if by is By.GPU:
        return [
            make_row(uuid, f"{index} {name}", usage, rates)
            for (uuid, index, name), usage in queries.by_gpu().items()
        ]
    if by is By.CLASS:
        return [make_row(name, name, usage, rates) for name, usage in queries.by_class().items()]
    if by is By.JOB:
        return _job_rows(queries.by_job(question.job_limit), rates)
    if by in BY_JOB_LABEL:
        groups = queries.by_job_label(by.value)
        return [make_row(name, label_of(name, by), usage, rates) for name, usage in groups]
    if by is By.NODE:
        return [make_row(_node(queries), _node(queries), add_up(hours.values()), rates)] if hours else []
    periods = defaultdict(list)
    for hour, usage in hours.items():
        periods[period.label(hour, by.value, question.zone)].append(usage)
    return [make_row(name, name, add_up(parts), rates) for name, parts in periods.items()]


def _job_rows(jobs: Iterable[JobUsage], rates: Rates) -> Iterator[Row]:
    for name, pod, cluster, start_wall_s, usage in jobs:
        row = make_row(name, pod or label_of(name, By.JOB), usage, rates)
        row.cluster, row.start_time = cluster or None, start_wall_s
        yield row
