"""How entries are added to the history file's tables, and pruned from them.

An entry is a part of one GPU's hour, with its sums. It goes into `usage`, which has a row for each job, hour,
GPU and class of work, and into the tables that keep the same sums by class, GPU, job and inference server. A
budget is the slowdown allowed, and its measure is what it is a share of: busy time or run time.
"""

import sqlite3
from collections.abc import Collection, Iterable
from itertools import pairwise

from msgspec.structs import asdict, astuple, replace

from dvfsd.base.paths import node_name
from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import FULL_SPEED, Card
from dvfsd.jobs.records import Job, Run
from dvfsd.ledger import runs
from dvfsd.ledger.entries import MERGED, Entry
from dvfsd.ledger.formats import DamagedError
from dvfsd.ledger.records import ANSWERS, JobSnapshot, Totals

NO_JOB = ""
DAY_S = 86400
# A longer break between hours with figures may be a wrong clock, so it ages nothing. This allows a weekend.
MAX_BREAK_S = 3 * DAY_S


class Usage(Totals, frozen=True):
    """Totals, with what a report needs to qualify them. Every table of sums has these columns."""

    profile_saved_j: float = 0.0  # The part of saved_j whose baseline was modelled from a profile.
    host_j: float = 0.0  # The host's energy, at the watts that were configured at the time.
    unhosted_delay_s: float = 0.0  # The part of added_run_s during which no host watts were configured.
    allowed_delay_s: float = 0.0  # What the budgets of busy time allowed; infinite if one was unlimited.
    # The part of tuned_j from a file of format 1, which did not tell the time in which dvfsd chose the clock
    # from time held at full speed. Only the upgrade of such a file sets it.
    presumed_tuned_j: float = 0.0
    allowed_run_delay_s: float = 0.0  # What the budgets of run time allowed.

    def allowed_s(self, measure: SlowdownOf) -> float:
        return self.allowed_run_delay_s if measure is SlowdownOf.RUN_TIME else self.allowed_delay_s


def allowance_s(totals: Totals, measure: SlowdownOf, budget: float) -> float:
    """The delay that this budget allows the work in this measure."""
    uncapped_s = totals.slowdown_in(measure).uncapped_s
    return budget * uncapped_s if uncapped_s > 0 else 0.0


SUMS = Usage.__struct_fields__
_SUM_COLUMNS = ", ".join(SUMS)
_ADD_SUMS = ", ".join(f"{name} = {name} + excluded.{name}" for name in SUMS)
_SUM_SLOTS = ", ".join("?" for _ in SUMS)

_SERVER_SUMS = (*SUMS, *ANSWERS)
_ADD_SERVER = (
    f"INSERT INTO server_hours (hour, server, {', '.join(_SERVER_SUMS)}) "
    f"VALUES (?, ?{', ?' * len(_SERVER_SUMS)}) ON CONFLICT (hour, server) DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in _SERVER_SUMS)
)

# A cause is a fixed word for why a setting was chosen, and a reason is a sentence about it. A row keeps the
# reason of its longest entry, whose length is `reason_s`, so that a brief trial of a clock does not name it.
# SQLite's min and max of a NULL are NULL, hence the coalescing.
_ADD_CAP = """
    INSERT INTO caps
        (job, cause, capped, reason, reason_s, lowest_mhz, highest_mhz, lowest_limit_w, seconds, delay_s)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (job, cause, capped) DO UPDATE SET
        reason = CASE WHEN excluded.reason_s >= reason_s THEN excluded.reason ELSE reason END,
        reason_s = max(reason_s, excluded.reason_s),
        lowest_mhz = coalesce(min(lowest_mhz, excluded.lowest_mhz), lowest_mhz, excluded.lowest_mhz),
        highest_mhz = coalesce(max(highest_mhz, excluded.highest_mhz), highest_mhz, excluded.highest_mhz),
        lowest_limit_w = coalesce(
            min(lowest_limit_w, excluded.lowest_limit_w), lowest_limit_w, excluded.lowest_limit_w),
        seconds = seconds + excluded.seconds, delay_s = delay_s + excluded.delay_s
"""


def is_damage(error: Exception) -> bool:
    """Whether the error means that the file is damaged.

    sqlite3 raises its base class for a corrupt file, and subclasses for a full disk and the rest.
    """
    corrupt = type(error) is sqlite3.DatabaseError or str(error) == "unsupported file format"
    return corrupt or isinstance(error, DamagedError)


def lenient_text(data: bytes) -> str:
    """A connection's `text_factory`, which replaces bytes that are not UTF-8.

    No check finds a flipped bit in a name. It should spoil only that name, and not fail the whole query.
    """
    return data.decode(errors="replace")


def check_pages(connection: sqlite3.Connection) -> None:
    """Read the whole file, since damage to old pages would otherwise show only in a report."""
    if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise DamagedError("it fails SQLite's integrity check")


def add(connection: sqlite3.Connection, entries: Collection[Entry]) -> None:
    """Add all of the entries or none."""
    with connection:
        gpus = _number_gpus(connection, {entry.card.uuid: entry.card for entry in entries}.values())
        for entry in entries:
            _add_entry(connection, entry, gpus[entry.card.uuid])


def energy_in(connection: sqlite3.Connection, hour_wall_s: int) -> float:
    found = connection.execute("SELECT total(energy_j) FROM class_hours WHERE hour = ?", [hour_wall_s])
    return float(found.fetchone()[0])


def job_sums(
    connection: sqlite3.Connection, job: Job, run: Run | None, now_wall_s: float
) -> JobSnapshot | None:
    """All that is stored of this run. History keeps no budget, but only the delay that it allowed."""
    if (key := runs.find(connection, job.id, run, now_wall_s, {})) is None:
        return None
    columns = ", ".join(Totals.__struct_fields__)
    totals = Totals(*connection.execute(f"SELECT {columns} FROM jobs WHERE job = ?", [key]).fetchone())
    uuids = connection.execute(
        "SELECT uuid FROM gpus WHERE gpu IN (SELECT gpu FROM usage WHERE job = ?) ORDER BY nvml_index", [key]
    )
    return JobSnapshot(job, tuple(uuid for (uuid,) in uuids), totals, None, totals.slowdown_of)


def expiry_wall_s(connection: sqlite3.Connection, days: int, now_wall_s: float) -> float | None:
    """The time before which figures are more than this many days old, if there are any such.

    Their age is counted back through the hours that have figures, and not read off the wall clock.
    """
    left_s = days * DAY_S
    hours = connection.execute(
        "SELECT DISTINCT hour FROM class_hours WHERE hour <= ? ORDER BY hour DESC", [now_wall_s]
    )
    for (later,), (earlier,) in pairwise(hours.fetchall()):
        if later - earlier <= MAX_BREAK_S:
            if later - earlier > left_s:
                return float(later - left_s)
            left_s -= later - earlier
    return None


def prune(connection: sqlite3.Connection, before_wall_s: float) -> float:
    """Drop the hours and the jobs from before this time, and return the energy of those hours."""
    with connection:
        pruned = connection.execute("SELECT total(energy_j) FROM class_hours WHERE hour < ?", [before_wall_s])
        pruned_j: float = pruned.fetchone()[0]
        for table in ("usage", "class_hours", "gpu_hours", "server_hours"):
            connection.execute(f"DELETE FROM {table} WHERE hour < ?", [before_wall_s])
        for table in ("caps", "job_labels"):
            connection.execute(
                f"DELETE FROM {table} WHERE job IN (SELECT job FROM jobs WHERE last_hour < ?)",
                [before_wall_s],
            )
        connection.execute("DELETE FROM jobs WHERE last_hour < ?", [before_wall_s])
    return pruned_j


def _number_gpus(connection: sqlite3.Connection, cards: Iterable[Card]) -> dict[str, int]:
    """Record these cards, and return the small number that stands for each UUID in the tables."""
    connection.executemany(
        "INSERT INTO gpus (uuid, gpu, nvml_index, name, simulated, node) "
        "VALUES (?, (SELECT count(*) FROM gpus), ?, ?, ?, ?) ON CONFLICT (uuid) "
        "DO UPDATE SET nvml_index = excluded.nvml_index, node = excluded.node "
        "WHERE (nvml_index, node) != (excluded.nvml_index, excluded.node)",
        [(card.uuid, card.index, card.name, card.simulated, node_name()) for card in cards],
    )
    return dict(connection.execute("SELECT uuid, gpu FROM gpus"))


def _add_entry(connection: sqlite3.Connection, entry: Entry, gpu: int) -> None:
    job = runs.key_for(connection, entry, entry.job) if entry.job else NO_JOB
    hour, work_class, sums = entry.hour_wall_s, entry.work_class.value, astuple(_usage(entry))
    for table, columns, key in (
        ("usage", "job, hour, gpu, class", (job, hour, gpu, work_class)),
        ("class_hours", "hour, class", (hour, work_class)),
        ("gpu_hours", "gpu, hour", (gpu, hour)),
    ):
        connection.execute(
            f"INSERT INTO {table} ({columns}, {_SUM_COLUMNS}) VALUES ({'?, ' * len(key)}{_SUM_SLOTS}) "
            f"ON CONFLICT ({columns}) DO UPDATE SET {_ADD_SUMS}",
            key + sums,
        )
    connection.execute(
        f"INSERT INTO jobs (job, first_hour, last_hour, {_SUM_COLUMNS}) "
        f"VALUES (?, ?, ?, {_SUM_SLOTS}) ON CONFLICT (job) DO UPDATE SET {_ADD_SUMS}, "
        "first_hour = min(first_hour, excluded.first_hour), last_hour = max(last_hour, excluded.last_hour)",
        (job, hour, hour, *sums),
    )
    # Servers that share a GPU get equal parts of its sums.
    for server, answers in entry.servers.items():
        part = (value / len(entry.servers) for value in sums)
        connection.execute(_ADD_SERVER, (hour, server, *part, *astuple(answers)))
    if entry.run:
        connection.execute(
            "UPDATE jobs SET cluster = ?, start = ? WHERE job = ? AND start IS NULL",
            (*astuple(entry.run), job),
        )
    if entry.job and entry.cause != MERGED:
        setting, totals = entry.setting, entry.totals
        imposed = (setting.cap_mhz, setting.cap_mhz, setting.power_limit_w)
        why = (entry.cause, setting != FULL_SPEED, entry.reason, totals.seconds)
        connection.execute(_ADD_CAP, (job, *why, *imposed, totals.seconds, totals.delay_s))
    if entry.job:
        connection.executemany(
            "INSERT OR IGNORE INTO job_labels (job, label, value) VALUES (?, ?, ?)",
            [(job, label, value) for label, value in entry.job_labels.items() if value],
        )


def _usage(entry: Entry) -> Usage:
    totals = entry.totals
    if entry.servers:
        # These three compare the savings predicted under a budget of busy time and under one of run time. A
        # server's saving is predicted from its latency target instead, and is read from `server_hours`.
        totals = replace(totals, compared_j=0.0, predicted_busy_time_j=0.0, predicted_run_time_j=0.0)
    return Usage(
        **asdict(totals),
        profile_saved_j=totals.saved_j if entry.source is BaselineSource.PROFILE else 0.0,
        host_j=entry.host_w * totals.seconds,
        unhosted_delay_s=0.0 if entry.host_w or entry.keeps_pace else totals.added_run_s,
        allowed_delay_s=allowance_s(totals, SlowdownOf.BUSY_TIME, entry.slowdown_budget),
        allowed_run_delay_s=allowance_s(totals, SlowdownOf.RUN_TIME, entry.slowdown_budget),
    )
