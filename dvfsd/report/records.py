"""A finished report. Field names are those of the JSON output.

A cap is an upper limit on a GPU's clock, and its delay is the time that it added to the work. A job's budget
is the slowdown that it may suffer. A run is one use of a job's id, which Slurm may give out again.
"""

from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from dvfsd.report.figures import Amount, Rates, Row, Sums
from dvfsd.report.groupings import By
from dvfsd.report.outlook import Outcome, Outlook
from dvfsd.report.period import Moment


class Cap(Struct, frozen=True):
    """All of a job's time that had one cause, either capped or at full speed."""

    cause: str
    reason: str  # Of the reasons given for this cause, the one that was in force longest.
    lowest_cap_mhz: int | None
    highest_cap_mhz: int | None
    lowest_power_limit_watts: float | None
    gpu_seconds: Amount
    estimated_delay_seconds: Amount


class Jobs(Struct, frozen=True):
    count: int
    over_budget: int
    most_slowed: list[Row]


class Period(Struct, frozen=True):
    """The period that was asked for. An end that was left open is None."""

    since: Moment | None = None
    until: Moment | None = None


class Fleet(Struct, frozen=True):
    node_count: int
    most_slowed: list[Row]
    warnings: list[str]


class Subject(Struct, frozen=True, kw_only=True):
    """What a report is about. These are the facts that do not follow from its sums."""

    simulated: bool
    node: str | None = None  # A merged report has `fleet` instead.
    cluster: str | None = None  # The node's Slurm cluster.
    fleet: Fleet | None = None
    period: Period
    since: datetime | None  # The start of the first hour that has figures.
    until: datetime | None  # The end of the last hour that has figures.
    rates: Rates
    job_id: str | None = None  # The one job that was asked for, which the remaining fields describe.
    pod: str | None = None  # NAMESPACE/POD, if the job is a pod.
    other_runs: tuple[str, ...] = ()  # The period's other runs with the same id, each as ID@START.
    caps: tuple[Cap, ...] = ()


class Report(Subject, frozen=True, kw_only=True):
    total: Row
    jobs: Jobs
    # What mode `control` is predicted to save on work that was only observed. None if there was none.
    control: Outlook | None
    # What was predicted while observing, to compare with the saving. None unless `control` ran in the period.
    outcome: Outcome | None
    # The JSON output has `by` and `rows` in place of these two.
    tables: dict[By, Iterable[Row]]  # Rows are read from the store on demand, and so only once.
    total_sums: Sums
