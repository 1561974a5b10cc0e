"""The one builder of reports, for a node and for a fleet.

The store is a set of temporary SQLite tables of sums. Observed work is that which dvfsd left alone while it
predicted what mode `control`, which lowers clocks, would save.
"""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from dvfsd.ledger.store import Usage
from dvfsd.report.groupings import By
from dvfsd.report.outlook import Observed, judge, outcome
from dvfsd.report.records import Jobs, Report, Subject
from dvfsd.report.rows import make_row
from dvfsd.report.store import ReportStore

MOST_SLOWED = 5  # A report names this many of the most delayed jobs.
JOBS_SHOWN = 25  # These fill a screen. JSON and CSV list every job.


def build_report(
    store: ReportStore,
    subject: Subject,
    groupings: Iterable[By],
    *,
    job_limit: int | None,
    observed: Observed | None,
    before_control: Usage | None,
) -> Report:
    """Query a loaded store, which must stay open until the report's rows have been read.

    `before_control` holds the savings predicted before the report's period, to set beside what `control`
    saved. It is None if `control` was off for the whole period.
    """
    sums, rates = store.total(), subject.rates
    if subject.job_id is None:
        total = make_row("total", "Total", sums, rates)
    else:  # The job's own row names its run, and has the slowdown of its slowest node.
        total = replace(next(store.rows(By.JOB, rates)), key="total", label="Total")
        observed = before_control = None
    return Report(
        **asdict(subject),
        total=total,
        jobs=Jobs(*store.count_jobs(), list(store.most_delayed_jobs(rates, MOST_SLOWED))),
        control=judge(sums, observed) if observed else None,
        outcome=outcome(sums, before_control) if before_control else None,
        tables={by: store.rows(by, rates, job_limit if by is By.JOB else None) for by in groupings},
        total_sums=sums,
    )
