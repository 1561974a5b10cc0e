"""The store that every report is built from, and the queries that give its rows.

It is a set of temporary SQLite tables, one for each grouping, whose columns are the history's sums.
history.py fills them from a node's history, and fleet/ fills them from many nodes' files. SQLite moves
them to disk when they grow, so a million jobs need little memory.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from dvfsd.config.values import quoted
from dvfsd.estimate.ranges import TOLERANCE
from dvfsd.ledger.store import NO_JOB
from dvfsd.report.bounds import checked, checked_sums
from dvfsd.report.figures import JUDGED_BUSY_S, SUM_NAMES, Amount, Rates, Row, Sums
from dvfsd.report.groupings import GROUPINGS, By
from dvfsd.report.rows import add_own_sums, make_row, take_slowest_node

# A node's year of jobs fits in this much memory, so its report needs no room on disk.
CACHE_KIB = 64 * 1024

# These columns say what a row is. An empty label stands for the key, and only a job has the last two.
_NAMES = "key, label, cluster, start"

# This has one entry for the work with a budget of busy time, and one for that with a budget of run time, as
# in Totals.slowdown_in. Each gives the SQL for the work's busy time, its time, its delay and the delay
# allowed.
_MEASURES = (
    (
        "busy_s - run_busy_s",
        "busy_s - run_busy_s",
        "(delay_s - run_delay_s - hidden_delay_s)",
        "allowed_delay_s",
    ),
    ("run_busy_s", "run_s", "run_delay_s", "allowed_run_delay_s"),
)
_OVER_BUDGET = " OR ".join(
    f"({busy} >= {JUDGED_BUSY_S} AND {delay} > {allowed} + {TOLERANCE} * ({time} - {delay}))"
    for busy, time, delay, allowed in _MEASURES
)


class JobPart(NamedTuple):
    """What says which run of a job one node's row belongs to."""

    row: int  # Its number in the table of jobs.
    node: int
    key: str
    cluster: str | None
    start_wall_s: float | None


def added(columns: Iterable[str]) -> str:
    """The SQL that adds up each of these columns under its own name."""
    return ", ".join(f"total({name}) AS {name}" for name in columns)


class ReportStore:
    """The tables of one report. Rows with the same key are added up when they are read.

    Jobs are too many for that, so their table has one row for each run. `join_jobs` makes it so for a fleet.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._joined_jobs: set[str] = set()  # The keys of the runs that several nodes have a part of.
        # The columns that anything was loaded into. Half of the sums are zero in a usual report, and leaving
        # them out of each query saves seconds on a million jobs.
        self._loaded = {"seconds"}
        connection.execute(f"PRAGMA temp.cache_size = -{CACHE_KIB}")
        for by, grouping in GROUPINGS.items():
            self._create(f"by_{by.value}", grouping.own_sums)
        self._create("job_parts", ())
        connection.execute("CREATE INDEX temp.parts_of_job ON job_parts (key)")

    def copy(self, by: By, columns: Mapping[str, str], source: str, parameters: Mapping[str, object]) -> None:
        """Load the rows of an SQL query. `columns` gives each column as an expression over `source`."""
        self._loaded.update(columns)
        self._connection.execute(
            f"INSERT INTO by_{by.value} ({', '.join(columns)}) "
            f"SELECT {', '.join(columns.values())} FROM ({source}) AS source",
            parameters,
        )

    def insert(self, by: By, columns: Mapping[str, str], rows: Iterable[Sequence[object]]) -> None:
        """Load rows of values. `columns` gives each column as an expression of one placeholder."""
        self._loaded.update(columns)
        self._connection.executemany(
            f"INSERT INTO by_{by.value} ({', '.join(columns)}) VALUES ({', '.join(columns.values())})", rows
        )

    def jobs_with_a_shared_key(self) -> Iterator[JobPart]:
        """The jobs' rows whose key another row has too, sorted by key and then in the order of loading."""
        parts = self._connection.execute(
            "SELECT rowid, node, key, cluster, start FROM by_job "
            "WHERE key IN (SELECT key FROM by_job GROUP BY key HAVING count(*) > 1) ORDER BY key, rowid"
        )
        return map(JobPart._make, parts)

    def join_jobs(self, renamed: Iterable[JobPart]) -> None:
        """Give these rows their new key, cluster and start, and add up those that then share a key.

        The parts are kept too, since a job's slowdown is that of its slowest node.
        """
        ask = self._connection.execute
        sums = ", ".join(self._used_sums)
        ask("CREATE TEMP TABLE renamed (row INTEGER PRIMARY KEY, node, key, cluster, start)")
        self._connection.executemany("INSERT INTO renamed VALUES (?, ?, ?, ?, ?)", renamed)
        ask(
            f"INSERT INTO job_parts ({_NAMES}, {sums}) "
            f"SELECT renamed.key, label, renamed.cluster, renamed.start, {sums} "
            "FROM renamed JOIN by_job ON by_job.rowid = row"
        )
        ask("DELETE FROM by_job WHERE rowid IN (SELECT row FROM renamed)")
        ask(
            f"INSERT INTO by_job ({_NAMES}, {sums}) "
            f"SELECT key, max(label), cluster, start, {added(self._used_sums)} FROM job_parts GROUP BY key"
        )
        self._joined_jobs = {key for (key,) in ask("SELECT DISTINCT key FROM job_parts")} - {NO_JOB}

    def total(self) -> Sums:
        found = self._connection.execute(f"SELECT {added(SUM_NAMES)} FROM by_node").fetchone()
        return checked_sums(found, "row", "total")

    def rows(self, by: By, rates: Rates, limit: int | None = None) -> Iterator[Row]:
        grouping = GROUPINGS[by]
        source = f"by_{by.value}"
        if by is not By.JOB:
            sums = added([*SUM_NAMES, *grouping.own_sums])
            names = "key, max(label) AS label, cluster, start, min(rowid) AS place"
            source = f"(SELECT {names}, {sums} FROM {source} GROUP BY key)"
        return self._rows(by, rates, f"{source} ORDER BY {grouping.order.value}", limit)

    def most_delayed_jobs(self, rates: Rates, limit: int) -> Iterator[Row]:
        delayed = f"by_job WHERE delay_s > 0 AND key != '{NO_JOB}' ORDER BY delay_s DESC, key"
        return self._rows(By.JOB, rates, delayed, limit)

    def count_jobs(self) -> tuple[int, int]:
        """How many jobs there are, and how many were over their budget, as a whole or on any one node."""
        on_a_node = f"key IN (SELECT key FROM job_parts WHERE {_OVER_BUDGET})"
        count, over_budget = self._connection.execute(
            f"SELECT count(*), total({_OVER_BUDGET} OR {on_a_node}) FROM by_job WHERE key != '{NO_JOB}'"
        ).fetchone()
        return count, int(over_budget)

    def _create(self, table: str, own_sums: Sequence[str]) -> None:
        sums = ", ".join(f"{name} REAL DEFAULT 0" for name in (*SUM_NAMES, *own_sums))
        names = "key TEXT, label TEXT DEFAULT '', cluster TEXT, start REAL, node INTEGER"
        self._connection.execute(f"CREATE TEMP TABLE {table} ({names}, {sums})")

    @property
    def _used_sums(self) -> list[str]:
        return [name for name in SUM_NAMES if name in self._loaded]

    def _rows(self, by: By, rates: Rates, source: str, limit: int | None) -> Iterator[Row]:
        grouping, used = GROUPINGS[by], self._used_sums
        # Each result begins with a zero, which stands for every sum that is not in use.
        all_sums = itemgetter(*(used.index(name) + 1 if name in used else 0 for name in SUM_NAMES))
        sums = ", ".join(["0.0", *used, *grouping.own_sums])
        joined = self._joined_jobs if by is By.JOB else ()
        query = f"SELECT {sums}, {_NAMES} FROM {source}" + (f" LIMIT {limit}" if limit else "")
        for found in self._connection.execute(query):
            key, label, cluster, start_wall_s = found[-4:]
            label = label or key or f"(no {by.value})"
            row = make_row(key, label, checked_sums(all_sums(found), grouping.noun, key), rates)
            row.cluster, row.start_time = cluster or None, start_wall_s
            if key in joined:
                parts = self._connection.execute(f"SELECT {sums} FROM job_parts WHERE key = ?", [key])
                take_slowest_node(row, [Sums(*all_sums(part)) for part in parts])
            if grouping.own_sums:
                own = checked(found[1 + len(used) : -4], list[Amount], f"the {grouping.noun} {quoted(key)}")
                add_own_sums(row, dict(zip(grouping.own_sums, own, strict=True)), grouping.own_ratios)
            yield row
