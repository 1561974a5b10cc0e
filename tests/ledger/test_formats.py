"""Migrations, tried on a released file with a made-up next format on top of the real ones."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.ledger import formats, store
from dvfsd.ledger.formats import SUM_TABLES, NewColumn, NewTable
from tests.support.actuator import kill_self, was_killed
from tests.support.ledger import hour, write_history

RELEASED = Path(__file__).parents[1] / "data/released/state/history.sqlite"
MADE_UP = (
    NewColumn(SUM_TABLES, "rest_j", earlier="energy_j - observed_j"),
    NewColumn(("jobs",), "colour", "TEXT NOT NULL DEFAULT ''", "''"),
    NewTable("racks", "rack TEXT PRIMARY KEY"),
    NewColumn(("racks",), "watts"),
)


@pytest.fixture
def path():
    """Not under tmp_path, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(shutil.copy(RELEASED, folder))


@pytest.fixture
def next_format(monkeypatch):
    def add(*additions):
        monkeypatch.setitem(formats.ADDITIONS, formats.FORMAT + 1, additions)
        monkeypatch.setattr(formats, "FORMAT", formats.FORMAT + 1)

    return add


def contents(path):
    """Every table of the latest format, as a reader sees it."""
    tables = [each.name for added in formats.ADDITIONS.values() for each in added if type(each) is NewTable]
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN")
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        formats.view_as_latest(connection, version)
        cursors = {table: connection.execute(f"SELECT * FROM {table}") for table in tables}
        return {table: (rows.description, list(map(dict, rows))) for table, rows in cursors.items()}


def test_a_file_reads_the_same_before_and_after_its_migration(path, next_format):
    next_format(*MADE_UP)
    before = contents(path)
    assert path.read_bytes() == RELEASED.read_bytes()
    write_history(path)
    assert contents(path) == before
    with closing(sqlite3.connect(path)) as connection:
        assert formats.format_of(connection, path) == formats.FORMAT
        tuned, observed = connection.execute("SELECT rest_j, energy_j FROM jobs WHERE job IN ('41', '42')")
    assert (tuned[0], observed[0]) == (tuned[1], 0)


def test_a_user_who_may_not_write_reads_a_file_that_is_not_migrated(path, next_format):
    next_format(*MADE_UP)
    expected = contents(path)
    path.chmod(0o444)
    own = os.geteuid()
    os.seteuid(own or 65534)
    try:
        assert contents(path) == expected
    finally:
        os.seteuid(own)


def test_a_migration_that_fails_halfway_changes_nothing(path, next_format):
    next_format(*MADE_UP, NewColumn(("no_such_table",), "x"))
    with pytest.raises(sqlite3.OperationalError):
        write_history(path)
    assert path.read_bytes() == RELEASED.read_bytes()


def test_a_migration_that_is_killed_halfway_is_done_again(path, next_format):
    next_format(*MADE_UP)
    expected = contents(path)

    def migrate_until_the_last_step():
        connection = sqlite3.connect(path)
        connection.execute("PRAGMA cache_size = 1")
        connection.set_trace_callback(lambda sql: "user_version =" in sql and kill_self())
        formats.migrate(connection, path)

    assert was_killed(migrate_until_the_last_step)
    assert contents(write_history(path)) == expected


def test_a_newer_format_is_refused_untouched(path, next_format, monkeypatch):
    next_format(*MADE_UP)
    newer = write_history(path).read_bytes()
    monkeypatch.setattr(formats, "FORMAT", formats.FORMAT - 1)
    with pytest.raises(DvfsdError, match="newer dvfsd"):
        write_history(path, hour(0))
    assert path.read_bytes() == newer


def test_every_sum_has_its_column(path):
    for table in SUM_TABLES:
        assert set(store.SUMS) <= contents(path)[table][1][0].keys()


def test_a_flipped_bit_in_the_list_of_tables_is_harmless_or_known_for_damage(path):
    sound = RELEASED.read_bytes()
    damaged = 0
    for position in range(sound.index(b"CREATE TABLE"), 4096, 13):
        data = bytearray(sound)
        data[position] ^= 1 << position % 8
        path.write_bytes(data)
        try:
            write_history(path, hour(0, jobs=["1"]))
        except (sqlite3.Error, DvfsdError) as error:
            assert store.is_damage(error), (position, error)
            damaged += 1
    assert damaged > 100
