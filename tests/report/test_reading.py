"""Reading a history that is large, that the daemon is writing, or whose last write was interrupted."""

import io
import os
import sqlite3
import tempfile
import tracemalloc
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.config.schema import Config
from dvfsd.jobs.records import Job, JobKind
from dvfsd.report import export
from dvfsd.report.groupings import By
from dvfsd.report.node import Question, open_report
from tests.support.actuator import kill_self, was_killed
from tests.support.ledger import KWH, hour, write_history

EVERY_JOB = Question(groupings=(By.JOB,))


@pytest.fixture
def path():
    """Not under tmp_path, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder, "history.sqlite")


def jobs(numbers):
    (entry,) = hour(0, jobs=["1"])
    return [replace(entry, job=Job(str(number), JobKind.SLURM)) for number in numbers]


def total_kwh(path):
    with open_report(path, Config(), Question()) as report:
        return report.total.energy_joules / KWH


@contextmanager
def as_ordinary_user(path, mode):
    own = os.geteuid()
    path.chmod(mode)
    os.seteuid(own or 65534)
    try:
        yield
    finally:
        os.seteuid(own)
        path.chmod(0o644)


@pytest.mark.parametrize("write", [export.write_csv, export.write_json])
def test_memory_does_not_grow_with_the_number_of_jobs(path, monkeypatch, write):
    monkeypatch.setattr(export, "BATCH_ROWS", 50)

    def peak_bytes():
        tracemalloc.start()
        try:
            with Path(os.devnull).open("w") as output, open_report(path, Config(), EVERY_JOB) as report:
                write(report, output)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    write_history(path, jobs(range(150)))
    few_bytes = peak_bytes()
    write_history(path, jobs(range(150, 1500)))
    assert peak_bytes() < 1.5 * few_bytes


def test_a_slow_reader_of_the_rows_does_not_keep_the_daemon_from_writing(path, monkeypatch):
    monkeypatch.setattr(export, "BATCH_ROWS", 2)
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
    write_history(path, jobs(range(9)))

    class Pager(io.StringIO):
        def write(self, text):
            write_history(path, jobs(["later"]))
            return super().write(text)

    with open_report(path, Config(), EVERY_JOB) as report:
        export.write_csv(report, pager := Pager())
    assert len(pager.getvalue().splitlines()) == 1 + 9
    assert total_kwh(path) == 9 + 6


def test_an_interrupted_write_is_named_and_the_fix_works(path):
    write_history(path, jobs(range(300)))

    def die_while_writing():
        connection = sqlite3.connect(path)
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("UPDATE usage SET energy_j = 0.5")
        kill_self()

    assert was_killed(die_while_writing)
    with (
        as_ordinary_user(path, 0o444),
        pytest.raises(DvfsdError, match=r"was interrupted.*Start dvfsd, or .* sudo"),
    ):
        total_kwh(path)
    assert total_kwh(path) == 300
    with as_ordinary_user(path, 0o444):
        assert total_kwh(path) == 300


def test_other_obstacles_are_not_called_an_interrupted_write(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
    write_history(path, jobs([1]))
    with as_ordinary_user(path, 0o000), pytest.raises(DvfsdError, match="join the group dvfsd"):
        total_kwh(path)
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        writer.execute("DELETE FROM usage")
        with pytest.raises(DvfsdError, match=r"keeps .* locked"):
            total_kwh(path)
