"""Reading a history file: what it says of the node and its jobs, and its sums, which go into the store.

The history is the daemon's SQLite file of hourly sums, and the store is the set of temporary tables that a
report is built from. The span is the period that was asked for.

Slurm may use a job's id again, and each use is a run. In the column `job` the first run is ID, and later ones
are ID@2, ID@3 and so on. Tuned work is that for which dvfsd chose the clock. Observed work was left alone,
and has a predicted saving.
"""

import math
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import tzinfo
from functools import partial
from pathlib import Path

from dvfsd.base.access import how_to_get_access
from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import SlowdownOf
from dvfsd.ledger import formats
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.runs import OF_ID, id_of, nearest_start, run_name, split_name
from dvfsd.ledger.store import SUMS, Usage, is_damage, lenient_text
from dvfsd.report import period
from dvfsd.report.bounds import SIGNED_SUMS, ImpossibleFigure, checked, checked_hour, checked_sums
from dvfsd.report.figures import JOULES_PER_KWH, Sums
from dvfsd.report.groupings import BY_JOB_LABEL, BY_TIME, GROUPINGS, By
from dvfsd.report.records import Cap, Subject
from dvfsd.report.store import ReportStore, added

_COLUMNS = ", ".join(SUMS)
_ADDED = added(SUMS)
# The sums from which Totals.slowdown_in works out the tuned busy time and its delay.
_SLOWDOWN_SUMS = (
    "tuned_busy_s",
    "tuned_run_busy_s",
    "run_busy_s",
    "delay_s",
    "run_delay_s",
    "hidden_delay_s",
    "delay_below_s",
    "delay_above_s",
)
_IN_SPAN = "hour >= :since AND hour < :until"
_RAN_IN_SPAN = f"EXISTS (SELECT 1 FROM usage WHERE usage.job = jobs.job AND {_IN_SPAN})"

# The table `jobs` has each job's sums over its whole life, which are right only if all of that life is in the
# span, which is the period that was asked for, and none of it has been pruned. The oldest hour in
# `class_hours` shows how far pruning has gone. Any other job is added up, more slowly, from its hours in
# `usage`.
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
# This gives NAMESPACE/POD, or NULL for a job that is not a pod. The braces take the SQL for the job's key.
_POD_NAME = """(
    SELECT namespace.value || '/' || pod.value FROM job_labels AS pod JOIN job_labels AS namespace USING (job)
    WHERE pod.job = {} AND pod.label = 'pod' AND namespace.label = 'namespace'
)"""
_JOB_NAMES = {
    "key": "coalesce((SELECT name FROM run_names WHERE run = job), CAST(job AS TEXT))",
    "label": _POD_NAME.format("source.job"),
    "cluster": "CAST(cluster AS TEXT)",
    "start": "CAST(start AS REAL)",
}

# History keeps no money or CO2, so they are worked out here from the rates that are configured now. They then
# are sums like any other, and a merged report can add them up even if its nodes have different rates.
# The host's energy during delay was recorded if its power was set at the time. The delay for which it was not
# set is charged at the power that is set now.
_HOST_J = "(host_delay_j + unhosted_delay_s * :host_w)"
_USED_KWH = f"energy_j / {JOULES_PER_KWH}"
_SAVED_KWH = f"(baseline_j - energy_j - :net_of_host * {_HOST_J}) / {JOULES_PER_KWH}"
_AT_TODAYS_RATES = {
    "host_delay_j": _HOST_J,
    "cost": f"{_USED_KWH} * :price",
    "saved_cost": f"{_SAVED_KWH} * :price",
    "co2_g": f"{_USED_KWH} * :co2_g",
    "saved_co2_g": f"{_SAVED_KWH} * :co2_g",
}


class HistoryReader:
    """Reads one span, for the whole node or for one run of a job: by default, its latest run in the span."""

    def __init__(
        self, connection: sqlite3.Connection, span: period.Span, zone: tzinfo | None, job_id: str | None
    ) -> None:
        self._connection = connection
        self._job_id = job_id
        self._parameters: dict[str, object] = {
            "since": span.since_wall_s,
            "until": span.until_wall_s,
            "job": job_id,  # This becomes the key of the chosen run.
            "asked": job_id,
        }
        self.other_runs: tuple[str, ...] = ()  # The names of the span's other runs with the same id.
        if job_id:
            self._choose_run(job_id)
        connection.create_function("period_label", 2, partial(period.label, zone=zone))
        self._query(f"CREATE TEMP TABLE hours AS {self._sums_by('hour', 'class_hours')}")

    def load(self, groupings: Iterable[By], subject: Subject, total: Usage) -> ReportStore:
        """Copy these groupings' sums into a store. This ends the reading, so the daemon can write again."""
        rates = subject.rates
        parameters = self._parameters | {
            "node": subject.node,
            "host_w": rates.host_watts_per_gpu,
            "net_of_host": rates.net_of_host,
            "price": rates.price_per_kwh or 0.0,
            "co2_g": rates.co2_grams_per_kwh or 0.0,
        }
        # A sum that is zero in the total is zero in every row, unless it can be negative.
        used = [name for name in SUMS if getattr(total, name) or name in SIGNED_SUMS]
        node_sums = {} if self._job_id else self._budgeted_sums(total) | self._target_sums()
        parameters |= node_sums
        self._name_runs()
        store = ReportStore(self._connection)
        for by in groupings:
            names, source = self._source(by)
            sums = {name: name for name in (*used, *GROUPINGS[by].own_sums)} | _AT_TODAYS_RATES
            if by is By.NODE:
                sums |= {name: f":{name}" for name in node_sums}
            store.copy(by, names | sums, source, parameters)
        self._connection.commit()
        return store

    def _budgeted_sums(self, total: Usage) -> dict[str, float]:
        """The tuned busy time that had a budget of busy time, and its delay.

        Work with no budget is allowed an infinite delay, which marks each row of sums that has any of it.
        `usage` has the finest rows, but is slow to read, so it is asked only if there was such work.
        """
        if total.allowed_delay_s == math.inf:
            found = self._query(
                # SQLite reads 9e999 as infinity.
                f"SELECT {added(_SLOWDOWN_SUMS)} FROM usage WHERE {_IN_SPAN} AND allowed_delay_s < 9e999"
            )
            total = Usage(**dict(zip(_SLOWDOWN_SUMS, found.fetchone(), strict=True)))
        work = total.slowdown_in(SlowdownOf.BUSY_TIME)
        return {
            "budgeted_tuned_s": max(work.tuned_s, 0.0),
            "budgeted_delay_s": max(work.delay_s, 0.0),
            "budgeted_below_s": work.below_s,
            "budgeted_above_s": work.above_s,
        }

    def _target_sums(self) -> dict[str, float]:
        """The observed energy of servers with a latency target, and its likely saving.

        The report shows this apart from `compared_j`, the observed energy with a prediction for each kind of
        budget. Older histories count a server there too, so those hours are left out here.
        """
        observed_j, likely_j = self._query(
            "SELECT total(observed_j), total(predicted_likely_j) FROM server_hours "
            f"WHERE {_IN_SPAN} AND compared_j = 0"
        ).fetchone()
        return {"target_observed_j": observed_j, "predicted_target_j": likely_j}

    def _source(self, by: By) -> tuple[dict[str, str], str]:
        """The SQL that names each of a grouping's rows, and the query that gives their sums.

        Names are cast, since a flipped bit can turn text into bytes.
        """
        jobs = _JOBS if self._job_id is None else _ONE_JOB
        if by in BY_TIME:
            return {"key": f"period_label(hour, '{by.value}')"}, "SELECT * FROM hours"
        if by is By.NODE:
            # With GROUP BY, a span that has no hours gives no row, and not a row of zeros.
            return {"key": ":node"}, f"SELECT {_ADDED} FROM hours GROUP BY :node"
        if by is By.CLASS:
            return {"key": "CAST(class AS TEXT)"}, self._sums_by("class", "class_hours")
        if by is By.GPU:
            cards = f"({self._sums_by('gpu', 'gpu_hours')}) JOIN gpus USING (gpu)"
            names = {"key": "CAST(uuid AS TEXT)", "label": "nvml_index || ' ' || name"}
            return names, f"SELECT * FROM {cards} ORDER BY nvml_index, gpu"
        if by is By.SERVER:  # A pod's server goes by the pod's id.
            names = {"key": "CAST(server AS TEXT)", "label": _POD_NAME.format("source.server")}
            sums = added([*SUMS, *GROUPINGS[by].own_sums])
            return names, f"SELECT server, {sums} FROM server_hours WHERE {_IN_SPAN} GROUP BY server"
        if by in BY_JOB_LABEL:  # Jobs without the label, and time with no job, get the empty key.
            labelled = f"({jobs}) AS sums LEFT JOIN job_labels ON job_labels.job = sums.job"
            source = f"SELECT value, {_ADDED} FROM {labelled} AND label = '{by.value}' GROUP BY value"
            return {"key": "CAST(coalesce(value, '') AS TEXT)"}, source
        return _JOB_NAMES, jobs

    def simulated(self) -> bool:
        return bool(self._query("SELECT max(simulated) FROM gpus").fetchone()[0])

    def node(self) -> str:
        """The node's name when it last wrote, or an empty string if the history has none."""
        latest = "SELECT max(hour) FROM gpu_hours WHERE gpu = gpus.gpu"
        found = self._query(
            f"SELECT CAST(node AS TEXT) FROM gpus ORDER BY ({latest}) DESC LIMIT 1"
        ).fetchone()
        return found[0] if found else ""

    def cluster(self) -> str | None:
        """The cluster of the latest job to name one, up to the end of the span."""
        found = self._query(
            "SELECT CAST(cluster AS TEXT), max(start) FROM jobs WHERE cluster != '' AND first_hour < :until"
        )
        cluster: str | None = found.fetchone()[0]
        return cluster

    def hours(self) -> dict[int, Sums]:
        """The sums of each hour that has figures, by its start."""
        return {hour: checked_hour(hour, sums) for hour, *sums in self._query("SELECT * FROM hours")}

    def before_span(self) -> Usage:
        """The sums of all of the node's earlier history."""
        sums = self._query(f"SELECT {_ADDED} FROM class_hours WHERE hour < :since").fetchone()
        try:
            return checked_sums(sums, "hours", "earlier")
        except ImpossibleFigure:  # They serve only a comparison, so damage there must not fail the report.
            return Usage()

    def observed_s(self) -> float:
        """The wall-clock time for which work was observed, from which a year's saving is extrapolated.

        The GPUs are watched side by side, so each hour counts the time of the one that was observed longest.
        """
        # A GPU that spent some of the hour in mode observe was observed for that time. One that was in mode
        # control throughout has observed energy only from jobs that opted out. Their time is not recorded,
        # and they are only a share of the GPU's usual work, so all of its time in that hour counts.
        watched = "CASE WHEN seconds > control_s THEN seconds - control_s ELSE seconds END"
        found = self._query(
            f"SELECT total(longest_s) FROM (SELECT min(max({watched}), {HOUR_S}) AS longest_s "
            f"FROM gpu_hours WHERE {_IN_SPAN} AND observed_j > 0 GROUP BY hour)"
        )
        return float(found.fetchone()[0])

    def pod_name(self) -> str | None:
        name: str | None = self._query(f"SELECT {_POD_NAME.format(':job')}").fetchone()[0]
        return name

    def job_meant(self) -> str | None:
        """The latest job with the launcher's pid or the pod's name that was given in place of an id."""
        found = self._query(
            "SELECT job FROM jobs WHERE instr(job, 'pid-' || :asked || '-') = 1 "
            f"OR {_POD_NAME.format('jobs.job')} = :asked ORDER BY last_hour DESC LIMIT 1"
        ).fetchone()
        return found[0] if found else None

    def caps(self) -> tuple[Cap, ...]:
        """The caps that the job had. They cover its whole life, whatever the span."""
        rows = self._query(
            "SELECT cause, reason, lowest_mhz, highest_mhz, lowest_limit_w, seconds, delay_s "
            "FROM caps WHERE job = :job ORDER BY seconds DESC"
        )
        fields = [dict(zip(Cap.__struct_fields__, row, strict=True)) for row in rows]
        return checked(fields, tuple[Cap, ...], "that job's caps")

    def _choose_run(self, asked: str) -> None:
        """Select the run that ID or ID@START means, and note the names of the id's other runs."""
        job_id, start_wall_s = split_name(asked)
        self._parameters["job"] = job_id
        starts = self._starts(OF_ID)
        latest = next(reversed(starts), None)
        chosen = latest if start_wall_s is None else nearest_start(starts, start_wall_s)
        self._parameters["job"] = chosen
        self.other_runs = tuple(run_name(job_id, start) for key, start in starts.items() if key != chosen)

    def _starts(self, condition: str) -> dict[str, float]:
        """The start of each run in the span, the earliest first.

        If Slurm's prolog script gave no start time, the run's first hour stands in.
        """
        runs = self._query(
            "SELECT CAST(job AS TEXT), CAST(coalesce(start, first_hour, 0) AS REAL) FROM jobs "
            f"WHERE {condition} AND {_RAN_IN_SPAN} ORDER BY 2"
        )
        return dict(runs)

    def _name_runs(self) -> None:
        """A run whose id was used again is named ID@START if the span has several, and otherwise ID."""
        later = "SELECT job FROM jobs WHERE instr(job, '@')"
        first = "SELECT substr(job, 1, instr(job, '@') - 1) FROM later"
        starts = self._starts(f"job IN (WITH later AS ({later}) SELECT job FROM later UNION {first})")
        counts = Counter(map(id_of, starts))
        self._query("CREATE TEMP TABLE run_names (run PRIMARY KEY, name)")
        for key, start_wall_s in starts.items():
            name = run_name(id_of(key), start_wall_s) if counts[id_of(key)] > 1 else id_of(key)
            self._connection.execute("INSERT INTO run_names VALUES (?, ?)", (key, name))

    def _sums_by(self, column: str, table: str) -> str:
        source = f"{table} WHERE" if self._job_id is None else "usage WHERE job = :job AND"
        return f"SELECT {column}, {_ADDED} FROM {source} {_IN_SPAN} GROUP BY {column}"

    def _query(self, sql: str) -> sqlite3.Cursor:
        return self._connection.execute(sql, self._parameters)


@contextmanager
def reading(
    path: Path, span: period.Span, zone: tzinfo | None, job_id: str | None
) -> Iterator[HistoryReader]:
    """One consistent view of a file that the daemon may be writing."""
    try:
        # Mode `rw` never creates the file, and still reads one that this user may not write. Unlike `ro`,
        # it lets root roll back a write that a crash interrupted.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as connection:
            connection.text_factory = lenient_text
            connection.execute("BEGIN")
            if (version := formats.format_of(connection, path)) == formats.EMPTY:
                raise DvfsdError(f"{path} is empty. The daemon's log says why it keeps no history.")
            formats.view_as_latest(connection, version)
            yield HistoryReader(connection, span, zone, job_id)
    except (sqlite3.Error, formats.DamagedError) as error:
        raise DvfsdError(_explain(error, path)) from error
    except ImpossibleFigure as place:
        raise DvfsdError(
            f"{path} is damaged: it holds an impossible figure for {place}. "
            "Ask for a period without that, with --since and --until."
        ) from None


def _explain(error: Exception, path: Path) -> str:
    if is_damage(error):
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
