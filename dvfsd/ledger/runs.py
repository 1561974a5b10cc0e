"""Which run of a job an entry belongs to. Slurm uses a number again after a requeue, a wrap or a reset.

In the history's column `job`, the first run of an id goes by that id, and later ones by ID@2, ID@3 and so on.

A run is announced if Slurm's prolog script told dvfsd its cluster and start time. Otherwise it is known only
by its processes.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from dvfsd.jobs.records import Job, JobKind, Run
from dvfsd.ledger.entries import Entry
from dvfsd.ledger.ledger import HOUR_S

# With no prolog, only time tells runs apart. A job may leave its GPUs for days, as when it is suspended.
MAX_PAUSE_S = 7 * 24 * HOUR_S
# Starts this close are of the same run. Before Slurm 23.02 each node takes the start from its own prolog, so
# they differ. By default, a requeued job waits this long before it runs again.
SAME_START_S = 120.0
# The runs of the job :job. "A" is the character after "@", so this is one short range of the table's key.
OF_ID = "job >= :job AND job < :job || 'A' AND (job = :job OR job > :job || '@')"


class _Stored(NamedTuple):
    key: str
    cluster: str
    start_wall_s: float | None
    first_hour_wall_s: int
    last_hour_wall_s: int


def id_of(key: str) -> str:
    return key.partition("@")[0]


def run_name(job_id: str, start_wall_s: float) -> str:
    """What a report calls one of several runs with the same id."""
    return f"{job_id}@{start_wall_s:.13g}"


def split_name(name: str) -> tuple[str, float | None]:
    job_id, _, start = name.partition("@")
    if start:
        with suppress(ValueError):
            return job_id, float(start)
    return name, None


def nearest_start(starts_wall_s: Mapping[str, float], start_wall_s: float) -> str | None:
    """Which of these runs, if any, is the one that another node saw start then."""
    apart_s = {key: abs(each - start_wall_s) for key, each in starts_wall_s.items()}
    return min((key for key in apart_s if apart_s[key] < SAME_START_S), key=apart_s.__getitem__, default=None)


def key_for(connection: sqlite3.Connection, entry: Entry, job: Job) -> str:
    """The key of the entry's run, which is a new one if the history has no such run."""
    if job.kind is not JobKind.SLURM:
        return job.id
    if key := find(connection, job.id, entry.run, entry.hour_wall_s, entry.job_labels):
        return key
    taken = {stored.key for stored in _runs_of(connection, job.id)}
    keys = (f"{job.id}@{number}" if number > 1 else job.id for number in count(1))
    return next(key for key in keys if key not in taken)


def find(
    connection: sqlite3.Connection, job_id: str, run: Run | None, wall_s: float, labels: Mapping[str, str]
) -> str | None:
    """The key of the stored run that the job's work at `wall_s` belongs to, if there is one.

    A run with the same cluster and start is preferred. One whose labels conflict with these never matches.
    """
    runs = _runs_of(connection, job_id)
    same = [each for each in runs if run and Run(each.cluster, each.start_wall_s or 0.0) == run]
    likely = [each for each in runs if _continues(each, run, wall_s)]
    return next((each.key for each in same + likely if _agrees(connection, each.key, labels)), None)


def _runs_of(connection: sqlite3.Connection, job_id: str) -> list[_Stored]:
    """The latest comes first."""
    rows = connection.execute(
        f"SELECT job, cluster, start, first_hour, last_hour FROM jobs WHERE {OF_ID} "
        "ORDER BY last_hour DESC, coalesce(start, first_hour) DESC",
        {"job": job_id},
    )
    return [_Stored(*row) for row in rows]


def _continues(stored: _Stored, run: Run | None, wall_s: float) -> bool:
    """Whether the present run may be the stored one, where one of the two was not announced by a prolog."""
    if run:
        # A stored run lacks a start if its processes were seen before its prolog, or by an older dvfsd. It
        # can be this run only if its first hour ends after this run's start.
        return stored.start_wall_s is None and stored.first_hour_wall_s + HOUR_S > run.start_wall_s
    # The present hour must be within a pause of the stored run's hours. The pause is short for an announced
    # run, which is recorded until the job ends, so that only processes that are slow to exit come later.
    pause_s = MAX_PAUSE_S if stored.start_wall_s is None else HOUR_S
    return (
        stored.first_hour_wall_s - pause_s <= wall_s // HOUR_S * HOUR_S <= stored.last_hour_wall_s + pause_s
    )


def _agrees(connection: sqlite3.Connection, key: str, labels: Mapping[str, str]) -> bool:
    """Whether no label, such as the account, has one value in the stored run and another here."""
    stored = connection.execute("SELECT label, value FROM job_labels WHERE job = ?", [key]) if labels else ()
    return all((labels.get(label) or value) == value for label, value in stored)
