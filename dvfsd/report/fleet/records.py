"""A node's report, as it is read back from its file."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from dvfsd.report.export import FORMAT
from dvfsd.report.figures import Rates, Row
from dvfsd.report.groupings import By
from dvfsd.report.outlook import Outcome, Outlook
from dvfsd.report.period import Moment
from dvfsd.report.records import Cap, Jobs, Period


class NodeReport(Struct):
    """One node's report, with the fields of Report. A file may lack the ones that have a default."""

    format: Annotated[int, Meta(ge=1, le=FORMAT)]
    simulated: bool
    since: Moment | None
    until: Moment | None
    rates: Rates
    total: Row
    jobs: Jobs
    control: Outlook | None  # What mode `control` is predicted to save on work that was only observed.
    job_id: str | None
    caps: tuple[Cap, ...]
    by: By
    rows: list[Row]
    node: str | None = ""  # None in a merged report.
    period: Period | None = None  # None if the file does not say which period was asked for.
    outcome: Outcome | None = None  # The prediction to set beside what mode `control` did save.
    pod: str | None = None
    cluster: str | None = None
    named_after_file: bool = False  # No file has this. It is set when the file's name stands in for `node`.

    @property
    def lists_jobs(self) -> bool:
        """Whether the report has all of its jobs. Any other report has only its few most delayed ones."""
        return self.by is By.JOB or self.job_id is not None


class Node(Struct, frozen=True):
    path: Path
    name: str
    # To save memory, its rows are dropped once they are in the temporary SQLite tables that the fleet's
    # report is built from.
    report: NodeReport
