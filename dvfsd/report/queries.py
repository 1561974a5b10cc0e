"""Reading sums out of a history file."""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from dvfsd.base.access import how_to_get_access
from dvfsd.base.errors import DvfsdError
from dvfsd.config.schema import Config
from dvfsd.ledger import formats, store
from dvfsd.ledger.history import history_path, system_history_path
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.runs import OF_ID, id_of, nearest_start, run_name, split_name
from dvfsd.ledger.store import NO_JOB, SUMS, Usage
from dvfsd.report.figures import Amount
from dvfsd.report.period import Span
from dvfsd.report.stored import ImpossibleFigure, checked, hour_usage, usage_of

_COLUMNS = ", ".join(SUMS)
_ADDED = ", ".join(f"total({name}) AS {name}" for name in SUMS)
_IN_SPAN = "hour >= :since AND hour < :until"
_RAN_IN_SPAN = f"EXISTS (SELECT 1 FROM usage WHERE usage.job = jobs.job AND {_IN_SPAN})"
_RUN = "CAST(cluster AS TEXT), CAST(start AS REAL)"

# A job that lies wholly in the span has its sums ready. Only one that crosses an edge is added up by hour.
_WHOLLY_INSIDE = "first_hour >= max(:since, (SELECT min(hour) FROM class_hours)) AND last_hour < :until"
_JOBS = f"""
    SELECT job, cluster, start, {_COLUMNS} FROM jobs WHERE {_WHOLLY_INSIDE}
    UNION ALL
    SELECT job, cluster, start, {_ADDED} FROM (
        SELECT job, cluster, start FROM jobs
        WHERE last_hour >= :since AND first_hour < :until AND NOT ({_WHOLLY_INSIDE})
    ) CROSS JOIN usage USING (job) WHERE {_IN_SPAN} GROUP BY job
"""
_ONE_JOB = f"""
    SELECT job, cluster, start, {_ADDED} FROM (SELECT job, cluster, start FROM jobs WHERE job = :job)
    CROSS JOIN usage USING (job) WHERE {_IN_SPAN} GROUP BY job
"""
# NAMESPACE/POD, or NULL for a job that is no pod. Format it with the expression of a job's id.
_POD_NAME = """(
    SELECT namespace.value || '/' || pod.value FROM job_labels AS pod JOIN job_labels AS namespace USING (job)
    WHERE pod.job = {} AND pod.label = 'pod' AND namespace.label = 'namespace'
)"""
# For each measure, as in Totals.slowdown_in: the work's busy time, time, delay and allowance.
_MEASURES = (
    (
        "busy_s - run_busy_s",
        "busy_s - run_busy_s",
        "(delay_s - run_delay_s - hidden_delay_s)",
        "allowed_delay_s",
    ),
    ("run_busy_s", "run_s", "run_delay_s", "allowed_run_delay_s"),
)


class JobUsage(NamedTuple):
    name: str  # Its id, or ID@START if the span has several runs with that id.
    pod: str | None
    cluster: str
    start_wall_s: float | None
    usage: Usage


class Cap(Struct, frozen=True):
    """All of a job's time that had one cause, either capped or at full speed."""

    cause: str
    reason: str  # The sentence that held longest.
    lowest_cap_mhz: int | None
    highest_cap_mhz: int | None
    lowest_power_limit_watts: float | None
    gpu_seconds: Amount
    estimated_delay_seconds: Amount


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


class Queries:
    """The sums within one span, for the whole node or for one run of a job: by default, its latest there."""

    def __init__(self, connection: sqlite3.Connection, span: Span, job_id: str | None) -> None:
        self._connection = connection
        self._job_id = job_id
        self._parameters = {
            "since": span.since_wall_s,
            "until": span.until_wall_s,
            "job": job_id,
            "asked": job_id,
        }
        self.other_runs: tuple[str, ...] = ()  # The names of those in the span with the same id.
        self._reused_names = self._names_of_reused()
        if job_id:
            self._choose_run(job_id)

    def simulated(self) -> bool:
        return bool(self._ask("SELECT max(simulated) FROM gpus").fetchone()[0])

    def node(self) -> str:
        """Its name when it last wrote. Format 1 did not keep one."""
        latest = "SELECT max(hour) FROM gpu_hours WHERE gpu = gpus.gpu"
        found = self._ask(f"SELECT CAST(node AS TEXT) FROM gpus ORDER BY ({latest}) DESC LIMIT 1").fetchone()
        return found[0] if found else ""

    def cluster(self) -> str | None:
        """That of the latest job to name one, up to the end of the span."""
        found = self._ask(
            "SELECT CAST(cluster AS TEXT), max(start) FROM jobs WHERE cluster != '' AND first_hour < :until"
        )
        cluster: str | None = found.fetchone()[0]
        return cluster

    def chosen_run(self) -> JobUsage | None:
        return next(self._jobs(self._ranked("true", "energy_j", 1)), None) if self._job_id else None

    def earlier(self) -> Usage:
        """All of the node's history before the span."""
        sums = self._ask(f"SELECT {_ADDED} FROM class_hours WHERE hour < :since").fetchone()
        try:
            return usage_of(sums, "the hours", "earlier")
        except ImpossibleFigure:  # These only add a comparison, which must not cost a sound span its report.
            return Usage()

    def by_hour(self) -> dict[int, Usage]:
        return {hour: hour_usage(hour, sums) for hour, *sums in self._grouped("hour", "class_hours")}

    def observed_s(self) -> float:
        """The time on the clock for which work was observed: in each hour, that of the longest-watched GPU.

        Under `control`, a job that opted out is observed for a part of the time, but the whole hour counts.
        """
        watched = "CASE WHEN seconds > control_s THEN seconds - control_s ELSE seconds END"
        found = self._ask(
            f"SELECT total(longest_s) FROM (SELECT min(max({watched}), {HOUR_S}) AS longest_s "
            f"FROM gpu_hours WHERE {_IN_SPAN} AND observed_j > 0 GROUP BY hour)"
        )
        return float(found.fetchone()[0])

    def by_class(self) -> dict[str, Usage]:
        classes = self._grouped("CAST(class AS TEXT)", "class_hours")
        return {name: usage_of(sums, "the class", name) for name, *sums in classes}

    def by_gpu(self) -> dict[tuple[str, int, str], Usage]:
        """Keyed by UUID, latest index and name."""
        sums = {gpu: sums for gpu, *sums in self._grouped("gpu", "gpu_hours")}
        cards = self._ask(
            "SELECT gpu, CAST(uuid AS TEXT), nvml_index, name FROM gpus ORDER BY nvml_index, gpu"
        )
        return {
            (uuid, index, name): usage_of(sums[gpu], "the GPU", uuid)
            for gpu, uuid, index, name in cards
            if gpu in sums
        }

    def by_job(self, limit: int | None) -> Iterator[JobUsage]:
        """Those that used the most energy come first. They wait in a temporary file, even after `unlock`."""
        self._ask(f"CREATE TEMP TABLE listed_jobs AS {self._ranked('true', 'energy_j', limit)}")
        return self._jobs("SELECT * FROM temp.listed_jobs ORDER BY rowid")

    def by_job_label(self, label: str) -> Iterator[tuple[str, Usage]]:
        """By energy, likewise. Jobs without the label, and time with no job, are under the empty name."""
        rows = self._connection.execute(
            f"SELECT CAST(coalesce(value, '') AS TEXT), {_ADDED} FROM ({self._job_source()}) AS sums "
            "LEFT JOIN job_labels ON job_labels.job = sums.job AND label = :label "
            "GROUP BY 1 ORDER BY total(sums.energy_j) DESC",
            {**self._parameters, "label": label},
        )
        return ((name, usage_of(sums, f"the {label}", name)) for name, *sums in rows)

    def most_delayed_jobs(self, limit: int) -> Iterator[JobUsage]:
        return self._jobs(self._ranked(f"delay_s > 0 AND job != '{NO_JOB}'", "delay_s", limit))

    def count_jobs(self, least_busy_s: float, tolerance: float) -> tuple[int, int]:
        """All jobs, and those at least this busy that were slowed past a budget by this much."""
        over = " OR ".join(
            f"({busy} >= {least_busy_s} AND {delay} > {allowed} + {tolerance} * ({time} - {delay}))"
            for busy, time, delay, allowed in _MEASURES
        )
        count, over_count = self._ask(
            f"SELECT count(*), total({over}) FROM ({self._job_source()}) WHERE job != '{NO_JOB}'"
        ).fetchone()
        return count, int(over_count)

    def pod_name(self) -> str | None:
        name: str | None = self._ask(f"SELECT {_POD_NAME.format(':job')}").fetchone()[0]
        return name

    def job_meant(self) -> str | None:
        """The latest job with the launcher's pid or the pod's name that was given in place of an id."""
        found = self._ask(
            "SELECT job FROM jobs WHERE instr(job, 'pid-' || :asked || '-') = 1 "
            f"OR {_POD_NAME.format('jobs.job')} = :asked ORDER BY last_hour DESC LIMIT 1"
        ).fetchone()
        return found[0] if found else None

    def caps(self) -> tuple[Cap, ...]:
        """Over the job's whole life, whatever the span."""
        rows = self._ask(
            "SELECT cause, reason, lowest_mhz, highest_mhz, lowest_limit_w, seconds, delay_s "
            "FROM caps WHERE job = :job ORDER BY seconds DESC"
        )
        fields = [dict(zip(Cap.__struct_fields__, row, strict=True)) for row in rows]
        return checked(fields, tuple[Cap, ...], "that job's caps")

    def unlock(self) -> None:
        """Let the daemon write again, however long the report's own reader takes."""
        self._connection.commit()

    def _choose_run(self, asked: str) -> None:
        job_id, start_wall_s = split_name(asked)
        self._parameters["job"] = job_id
        starts = self._starts(OF_ID)
        latest = next(reversed(starts), None)
        chosen = latest if start_wall_s is None else nearest_start(starts, start_wall_s)
        self._parameters["job"] = chosen
        self.other_runs = tuple(run_name(job_id, start) for key, start in starts.items() if key != chosen)

    def _starts(self, condition: str) -> dict[str, float]:
        """Of the runs in the span, by key, the earliest first. One with no prolog goes by its first hour."""
        runs = self._ask(
            "SELECT CAST(job AS TEXT), CAST(coalesce(start, first_hour, 0) AS REAL) FROM jobs "
            f"WHERE {condition} AND {_RAN_IN_SPAN} ORDER BY 2"
        )
        return dict(runs)

    def _names_of_reused(self) -> dict[str, str]:
        """By key, for the runs that share their id with another in the span."""
        later = "SELECT job FROM jobs WHERE instr(job, '@')"
        first = "SELECT substr(job, 1, instr(job, '@') - 1) FROM later"
        starts = self._starts(f"job IN (WITH later AS ({later}) SELECT job FROM later UNION {first})")
        counts = Counter(map(id_of, starts))
        return {key: run_name(id_of(key), start) for key, start in starts.items() if counts[id_of(key)] > 1}

    def _ranked(self, condition: str, largest: str, limit: int | None) -> str:
        best = f"ORDER BY {largest} DESC LIMIT {limit}" if limit else f"ORDER BY {largest} DESC"
        name = _POD_NAME.format("sums.job")
        columns = f"CAST(job AS TEXT), {name}, {_RUN}, {_COLUMNS}"
        return f"SELECT {columns} FROM ({self._job_source()}) AS sums WHERE {condition} {best}"

    def _jobs(self, sql: str) -> Iterator[JobUsage]:
        for row in self._ask(sql):
            name = self._reused_names.get(row[0]) or id_of(row[0])
            yield JobUsage(name, row[1], row[2], row[3], usage_of(row[4:], "the job", name))

    def _job_source(self) -> str:
        return _JOBS if self._job_id is None else _ONE_JOB

    def _grouped(self, column: str, table: str) -> sqlite3.Cursor:
        return self._ask(f"{self._sums_by(column, table)} ORDER BY {column}")

    def _sums_by(self, column: str, table: str) -> str:
        source = f"{table} WHERE" if self._job_id is None else "usage WHERE job = :job AND"
        return f"SELECT {column}, {_ADDED} FROM {source} {_IN_SPAN} GROUP BY {column}"

    def _ask(self, sql: str) -> sqlite3.Cursor:
        return self._connection.execute(sql, self._parameters)


@contextmanager
def reading(path: Path, span: Span, job_id: str | None) -> Iterator[Queries]:
    """One consistent view of a file that the daemon may be writing."""
    try:
        # `rw` never creates, reads a file that this user may not write, and lets root roll back a crash.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as connection:
            connection.text_factory = store.lenient_text
            connection.execute("BEGIN")
            if (version := formats.format_of(connection, path)) == formats.EMPTY:
                raise DvfsdError(f"{path} is empty. The daemon's log says why it keeps no history.")
            formats.view_as_latest(connection, version)
            yield Queries(connection, span, job_id)
    except (sqlite3.Error, formats.DamagedError) as error:
        raise DvfsdError(_explain(error, path)) from error
    except ImpossibleFigure as place:
        raise DvfsdError(
            f"{path} is damaged: it holds an impossible figure for {place}. "
            "Ask for a period without that, with --since and --until."
        ) from None


def _explain(error: Exception, path: Path) -> str:
    if store.is_damage(error):
        return f"{path} is damaged ({error}). Restart dvfsd, which sets it aside and starts afresh."
    if not os.access(path, os.R_OK, effective_ids=True):
        return f"you may not read {path}, since it names every job's account. {how_to_get_access()}"
    if str(error) == "database is locked":
        return f"another program keeps {path} locked. Try again when it has finished writing."
    if str(error) != "database or disk is full" and Path(f"{path.resolve()}-journal").exists():
        return (
            f"a write to {path} was interrupted, and rolling it back needs the right to write there. "
            "Start dvfsd, or run this command once with sudo."
        )
    return f"cannot read {path}: {error}. Check its disk, and the space for temporary files in $TMPDIR."
