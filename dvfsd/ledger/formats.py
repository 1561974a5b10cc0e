"""The tables of each format of the history file, and the way from an earlier format to the latest.

A format adds columns and tables to the one before, and may work a column out anew from the rest of its row.
So the daemon can migrate a file in place, and a user who may not write it can read it as if it had been
migrated. No other code knows of the earlier formats.
"""

import re
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from msgspec import Struct

from dvfsd.base.errors import DvfsdError

APPLICATION_ID = 0x64766673  # "dvfs", which tells this file from another program's database.


class NewTable(Struct, frozen=True):
    name: str
    columns: str


class NewColumn(Struct, frozen=True):
    tables: tuple[str, ...]
    name: str
    type: str = "REAL NOT NULL DEFAULT 0"
    earlier: str = "0.0"  # Its value in older rows: SQL over the row's other columns.


class Conversion(Struct, frozen=True):
    """A new value for a column that the rows already have."""

    tables: tuple[str, ...]
    name: str
    value: str  # SQL over the row's columns.


Addition = NewTable | NewColumn | Conversion

# The table `usage` has a row for each job, hour, GPU and class. The other three are its sums, kept so that a
# year's report need not read it.
SUM_TABLES = ("usage", "class_hours", "gpu_hours", "jobs")

_FIRST_SUMS = (
    "seconds", "busy_s", "delay_s", "capped_s", "energy_j", "baseline_j", "observed_j", "predicted_low_j",
    "predicted_high_j", "no_signal_s", "observed_busy_s", "profile_saved_j", "host_j", "host_delay_j",
    "unhosted_delay_s", "allowed_delay_s",
)  # fmt: skip
_SUMS = ", ".join(f"{name} REAL NOT NULL" for name in _FIRST_SUMS)

# From format 3, `server_hours` has the same sums for the GPUs of each inference server, and also counts that
# server's tokens and requests.
_WITH_SERVERS = (*SUM_TABLES, "server_hours")
_FIRST_SERVER_SUMS = (
    *_FIRST_SUMS, "predicted_likely_j", "tuned_j", "presumed_tuned_j", "tuned_busy_s", "control_s", "gap_s",
    "tokens", "token_energy_joules", "judged_requests", "timely_requests", "judged_tokens", "timely_tokens",
)  # fmt: skip
_SERVER_SUMS = ", ".join(f"{name} REAL NOT NULL" for name in _FIRST_SERVER_SUMS)

# This lists what each format added. The entry of a format that has been released never changes.
ADDITIONS: dict[int, tuple[Addition, ...]] = {
    1: (
        NewTable(
            "usage",
            f"job TEXT, hour INTEGER, gpu INTEGER, class TEXT, {_SUMS}, PRIMARY KEY (job, hour, gpu, class)",
        ),
        NewTable("class_hours", f"hour INTEGER, class TEXT, {_SUMS}, PRIMARY KEY (hour, class)"),
        NewTable("gpu_hours", f"gpu INTEGER, hour INTEGER, {_SUMS}, PRIMARY KEY (gpu, hour)"),
        NewTable("jobs", f"job TEXT PRIMARY KEY, first_hour INTEGER, last_hour INTEGER, {_SUMS}"),
        NewTable(
            "gpus",
            "uuid TEXT PRIMARY KEY, gpu INTEGER UNIQUE, nvml_index INTEGER, name TEXT, simulated INTEGER",
        ),
        NewTable(
            "caps",
            "job TEXT, cause TEXT, capped INTEGER, reason TEXT, reason_s REAL, lowest_mhz INTEGER, "
            "highest_mhz INTEGER, lowest_limit_w REAL, seconds REAL, delay_s REAL, "
            "PRIMARY KEY (job, cause, capped)",
        ),
    ),
    2: (
        NewColumn(SUM_TABLES, "predicted_likely_j"),
        # The observed energy whose predicted saving has only a range, and no likely value.
        NewColumn(SUM_TABLES, "range_only_j", earlier="observed_j"),
        # Time in mode control is tuned if dvfsd chose the clock, and held if full speed was demanded.
        # Format 1 does not tell them apart, so all time outside mode observe is presumed tuned. Only its
        # capped time is sure to have been in mode control.
        NewColumn(SUM_TABLES, "tuned_j", earlier="energy_j - observed_j"),
        NewColumn(SUM_TABLES, "presumed_tuned_j", earlier="energy_j - observed_j"),
        NewColumn(SUM_TABLES, "tuned_busy_s", earlier="busy_s - observed_busy_s"),
        NewColumn(SUM_TABLES, "control_s", earlier="capped_s"),
        NewColumn(SUM_TABLES, "gap_s"),
        NewColumn(("gpus",), "node", "TEXT NOT NULL DEFAULT ''", "''"),
        NewTable("job_labels", "job TEXT, label TEXT, value TEXT, PRIMARY KEY (job, label)"),
    ),
    3: (
        # Format 1 predicted only a range. Its middle becomes the likely saving, and range_only_j is retired.
        Conversion(
            SUM_TABLES,
            "predicted_likely_j",
            "predicted_likely_j"
            " + coalesce((predicted_low_j + predicted_high_j) / 2 * range_only_j / observed_j, 0)",
        ),
        Conversion(SUM_TABLES, "range_only_j", "0.0"),
        NewTable("server_hours", f"hour INTEGER, server TEXT, {_SERVER_SUMS}, PRIMARY KEY (hour, server)"),
        # Every earlier budget and prediction was of busy time, so older rows have none of these.
        NewColumn(_WITH_SERVERS, "run_s"),
        NewColumn(_WITH_SERVERS, "tuned_run_s"),
        NewColumn(_WITH_SERVERS, "run_delay_s"),
        NewColumn(_WITH_SERVERS, "hidden_delay_s"),
        NewColumn(_WITH_SERVERS, "run_busy_s"),
        NewColumn(_WITH_SERVERS, "tuned_run_busy_s"),
        NewColumn(_WITH_SERVERS, "allowed_run_delay_s"),
        NewColumn(_WITH_SERVERS, "compared_j"),
        NewColumn(_WITH_SERVERS, "predicted_busy_time_j"),
        NewColumn(_WITH_SERVERS, "predicted_run_time_j"),
        NewColumn(_WITH_SERVERS, "held_idle_j"),
        NewColumn(_WITH_SERVERS, "predicted_deep_idle_j"),
        NewColumn(("jobs",), "cluster", "TEXT NOT NULL DEFAULT ''", "''"),
        NewColumn(("jobs",), "start", "REAL", "NULL"),
    ),
    4: (
        # Earlier estimates had no range.
        NewColumn(_WITH_SERVERS, "delay_below_s"),
        NewColumn(_WITH_SERVERS, "delay_above_s"),
        NewColumn(_WITH_SERVERS, "run_delay_below_s"),
        NewColumn(_WITH_SERVERS, "run_delay_above_s"),
        NewColumn(_WITH_SERVERS, "saved_below_j"),
        NewColumn(_WITH_SERVERS, "saved_above_j"),
    ),
}
FORMAT = max(ADDITIONS)
EMPTY = 0  # The format of a file with no tables yet.


class DamagedError(DvfsdError):
    """The file is not a sound dvfsd history."""


def format_of(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format. Raises an error for a file that this version must not read or write."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise DvfsdError(
            f"{path} is in format {version}, from a newer dvfsd; this one knows format {FORMAT} and leaves "
            "the file untouched. Upgrade dvfsd, or move the file away."
        )
    try:
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            return EMPTY
    except UnicodeDecodeError as error:  # SQLite's complaint quotes the damaged bytes.
        raise DamagedError("its list of tables cannot be read") from error
    if application != APPLICATION_ID or version not in ADDITIONS:
        raise DamagedError("it does not hold dvfsd's tables")
    _check_columns(connection, version)
    return version


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring a file, which may be empty, to the latest format, wholly or not at all.

    The file keeps SQLite's default journal, since a reader of WAL needs write access.
    """
    if format_of(connection, path) == FORMAT:
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Another daemon may have migrated the file while this one waited for the lock.
        _apply(connection, _added_between(format_of(connection, path), FORMAT))
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def view_as_latest(connection: sqlite3.Connection, version: int) -> None:
    """Show this connection the latest format without writing the file.

    It gets temporary views, which SQLite prefers to stored tables of the same names.
    """
    sources: dict[str, str] = {}  # For each table that changes, where its rows come from.
    columns: dict[str, dict[str, str]] = {}  # For each of those tables, each column's value as SQL.

    def start_view(table: str, source: str) -> None:
        sources[table] = source
        described = connection.execute(f"SELECT * FROM {source} LIMIT 0").description
        columns[table] = {name: name for name, *_ in described}

    for addition in _added_between(version, FORMAT):
        if isinstance(addition, NewTable):
            connection.execute(f"CREATE TEMP TABLE empty_{addition.name} ({addition.columns})")
            start_view(addition.name, f"empty_{addition.name}")
            continue
        for table in addition.tables:
            if table not in sources:
                start_view(table, f"main.{table}")
            columns[table][addition.name] = _substituted(_value_of(addition), columns[table])
    for table, source in sources.items():
        values = ", ".join(f"{value} AS {name}" for name, value in columns[table].items())
        connection.execute(f"CREATE TEMP VIEW {table} AS SELECT {values} FROM {source}")


def _value_of(addition: NewColumn | Conversion) -> str:
    return addition.earlier if isinstance(addition, NewColumn) else addition.value


def _substituted(sql: str, values: dict[str, str]) -> str:
    """Put each column's value in the place of its name."""
    return re.sub(r"\w+", lambda word: f"({values[word[0]]})" if word[0] in values else word[0], sql)


def _added_between(old: int, new: int) -> list[Addition]:
    return [addition for version in range(old + 1, new + 1) for addition in ADDITIONS[version]]


def _apply(connection: sqlite3.Connection, additions: list[Addition]) -> None:
    for addition in additions:
        if isinstance(addition, NewTable):
            connection.execute(f"CREATE TABLE {addition.name} ({addition.columns}) WITHOUT ROWID")
            continue
        for table in addition.tables:
            if isinstance(addition, NewColumn):
                connection.execute(f"ALTER TABLE {table} ADD COLUMN {addition.name} {addition.type}")
            value = _value_of(addition)
            connection.execute(
                f"UPDATE {table} SET {addition.name} = {value} WHERE {addition.name} IS NOT ({value})"
            )


def _check_columns(connection: sqlite3.Connection, version: int) -> None:
    """Raise DamagedError if a table lacks a column that its format has.

    SQLite's integrity check passes a file in which a flipped bit has renamed a column.
    """
    for table, columns in _tables_of(version).items():
        if not columns <= _columns(connection, table):
            raise DamagedError(f"its table {table} lacks some of dvfsd's columns")


@cache
def _tables_of(version: int) -> dict[str, set[tuple[object, ...]]]:
    with closing(sqlite3.connect(":memory:")) as model:
        _apply(model, _added_between(EMPTY, version))
        tables = model.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {table: _columns(model, table) for (table,) in tables}


def _columns(connection: sqlite3.Connection, table: str) -> set[tuple[object, ...]]:
    """Each column's name, type and place in the key. Names are in hexadecimal, as damage may spoil text."""
    return set(connection.execute("SELECT hex(name), hex(type), pk FROM pragma_table_info(?)", [table]))
