import json
import logging
import os
import re
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from dvfsd.base import access
from dvfsd.config.schema import Config
from dvfsd.ledger import history as module
from dvfsd.ledger import store
from dvfsd.ledger.formats import FORMAT
from dvfsd.ledger.history import History, history_path
from dvfsd.ledger.history_file import HistoryFile
from dvfsd.ledger.job_record import append_record
from dvfsd.ledger.store import DAY_S
from dvfsd.report.groupings import By
from dvfsd.report.node import Question, open_report
from testbed.daemon import running_daemon, wait_until
from tests.support.ledger import KWH, hour, write_history

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.sqlite"


def run_once(path, *hours, days=400):
    history = History(path, days)
    for entries in hours:
        history.submit(entries)
    history.close(timeout_s=60)
    return history


def stored_kwh(path):
    with open_report(path, Config(), Question()) as report:
        return report.total.energy_joules / KWH


def run_script(script, *arguments):
    """For faults that take a whole process."""
    prelude = """
import os, resource, signal, sqlite3, sys, time
from pathlib import Path
from dvfsd.ledger.history import History
from testbed.daemon import wait_until
from tests.support.ledger import hour
path = Path(sys.argv[1])
"""
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_runs_add_to_the_same_hour(path):
    for _ in range(2):
        assert run_once(path, hour(time.time())).problem == ""
    assert stored_kwh(path) == 2


def test_a_missing_directory_is_made_readable_by_all_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "GROUP", "no such group")
    path = tmp_path / "new" / "history.sqlite"
    umask = os.umask(0o077)
    try:
        run_once(path, hour(time.time()))
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o755, 0o600]


def test_what_could_not_be_written_is_written_once_the_directory_works(tmp_path):
    (tmp_path / "state").write_text("a file where the directory should be")
    path = tmp_path / "state" / "history.sqlite"
    history = History(path, 400)
    history.submit(hour(time.time()))
    assert "state_dir" in wait_until(lambda: history.problem)
    (tmp_path / "state").unlink()
    history.close(timeout_s=60)
    assert (history.problem, stored_kwh(path)) == ("", 1)


def test_a_daemon_that_can_keep_no_history_still_tunes_and_says_so(tmp_path):
    (tmp_path / "state").write_text("a file where the directory should be")
    with running_daemon(tmp_path, "mode: control\npolicy: fixed\n", ("--simulate", "h100")) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_history_up") == 0)
        daemon.wait_until(lambda: daemon.metrics("dvfsd_gpu_clock_cap_hertz"))
        assert daemon.stop() == 0
        assert daemon.log().count("history is not being kept") == 1


def test_a_directory_removed_while_running_comes_back(tmp_path):
    path = tmp_path / "state" / "history.sqlite"
    history = History(path, 400)
    wait_until(lambda: path.exists() and path.stat().st_size)
    shutil.rmtree(path.parent, ignore_errors=True)
    history.submit([])
    wait_until(path.exists)
    history.submit(hour(time.time()))
    history.close(timeout_s=60)
    assert stored_kwh(path) == 1


def test_a_full_disk_is_reported_and_loses_nothing(path):
    write_history(path, hour(time.time()))
    script = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1]))
history = History(path, 400)
history.submit([entry for job in range(500) for entry in hour(time.time(), jobs=[str(job)])])
print(wait_until(lambda: history.problem))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
history.close(60)
"""
    assert "Free some space" in run_script(script, path).stdout
    assert stored_kwh(path) == 501
    assert list(path.parent.iterdir()) == [path]


def test_a_user_who_may_not_write_is_told_so_and_can_still_read(path):
    write_history(path, hour(time.time())).chmod(0o444)
    script = """
import tempfile, shutil
from dvfsd.report.node import Config, Question, open_report
with tempfile.TemporaryDirectory() as shared:
    path = Path(shutil.copy(path, shared))
    os.chmod(shared, 0o555)
    own = os.geteuid()
    os.seteuid(own or 65534)
    history = History(path, 400)
    history.submit(hour(time.time()))
    history.close(60)
    with open_report(path, Config(), Question()) as report:
        print(history.problem, report.total.energy_joules, os.listdir(shared))
    os.seteuid(own)
"""
    result = run_script(script, path)
    assert "readonly database" in result.stdout, result.stderr
    assert result.stdout.endswith(f"{KWH} ['history.sqlite']\n")


def test_a_crash_in_the_middle_of_a_write_loses_only_that_write(path):
    write_history(path, hour(time.time()))
    script = """
from dvfsd.ledger import store
class Fatal(list):
    passes = 0
    def __iter__(self):
        yield from super().__iter__()
        self.passes += 1
        if self.passes == 2:
            os.kill(os.getpid(), signal.SIGKILL)
connection = sqlite3.connect(path)
connection.execute("PRAGMA cache_size = 1")
store.add(connection, Fatal(entry for job in range(500) for entry in hour(time.time(), jobs=[str(job)])))
"""
    assert run_script(script, path).returncode == -signal.SIGKILL
    assert path.with_name("history.sqlite-journal").exists()
    assert run_once(path, hour(time.time())).problem == ""
    assert stored_kwh(path) == 2


def overwrite(path):
    path.write_bytes(b"not a database" * 100)


def truncate(path):
    path.write_bytes(path.read_bytes()[:10_000])


def spoil_last_page(path):
    path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096)


def drop_a_table(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("DROP TABLE usage")


def rename_a_column(path):
    """SQLite may leave stale copies of the schema in the file, so every copy is changed."""
    path.write_bytes(path.read_bytes().replace(b"baseline_j", b"baseline_k"))


def make_a_column_s_name_no_text(path):
    path.write_bytes(path.read_bytes().replace(b"baseline_j", b"baseline_\xea"))


def forbid_writes_in_the_header(path):
    data = bytearray(path.read_bytes())
    data[18] ^= 2
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        overwrite,
        truncate,
        spoil_last_page,
        drop_a_table,
        rename_a_column,
        make_a_column_s_name_no_text,
        forbid_writes_in_the_header,
    ],
)
def test_a_damaged_file_is_set_aside_and_never_overwritten(path, damage, caplog):
    damaged = []
    for _ in range(2):
        damage(write_history(path, hour(time.time())))
        damaged.append(path.read_bytes())
        assert run_once(path, hour(time.time())).problem == ""
        assert stored_kwh(path) == 1
    assert [kept.read_bytes() for kept in sorted(path.parent.glob("*.damaged-*"))] == damaged
    assert "history.sqlite.damaged-2" in caplog.text


@pytest.mark.parametrize("name", [b"GPU-0", b"Tesla V100", b"job-41"])
def test_a_flipped_bit_in_a_stored_name_costs_only_that_name(path, name):
    write_history(path, hour(time.time(), jobs=["job-41"]))
    path.write_bytes(path.read_bytes().replace(name, name[:-1] + bytes([name[-1] ^ 0x80])))
    assert run_once(path, hour(time.time())).problem == ""
    with open_report(path, Config(), Question(groupings=(By.GPU, By.JOB))) as report:
        assert [sum(row.energy_joules for row in rows) for rows in report.tables.values()] == [2 * KWH] * 2


@pytest.mark.parametrize("damage", [overwrite, Path.unlink])
def test_what_went_with_a_damaged_or_removed_file_is_counted_and_logged(path, damage, caplog):
    file = HistoryFile(path)
    file.add(hour(time.time()), check=False)
    damage(path)
    file.add(hour(time.time()), check=False)
    assert (file.losses.lost_j, stored_kwh(path)) == (KWH, 1)
    assert "3600000 J" in caplog.text


def test_a_newer_file_is_refused_untouched_and_said_once(path, caplog):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    assert "newer dvfsd" in run_once(path, hour(time.time()), hour(time.time())).problem
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    assert [record.levelname for record in caplog.records] == ["WARNING", "ERROR"]  # The second is the loss.


def test_a_locked_file_does_not_hold_up_the_caller(path):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        history = History(path, 400)
        history.submit(hour(time.time()))
        history.close(timeout_s=0)
        assert connection.execute("SELECT count(*) FROM usage").fetchone() == (0,)
    history.close(timeout_s=60)
    assert stored_kwh(path) == 1


def daily(now_s, days, **fields):
    """An hour on each of these many days ago."""
    return [hour(now_s - day * DAY_S, **fields) for day in days]


def test_hours_past_retention_go_and_a_job_keeps_only_its_later_ones(path, caplog):
    caplog.set_level(logging.INFO)
    now_s = time.time()
    write_history(path, *daily(now_s, [31], jobs=["gone"]), *daily(now_s, range(32), jobs=["long"]))
    for days in (31, 29):
        append_record({"format": 1, "job_id": days, "end_time": now_s - days * DAY_S}, path.parent)
    assert run_once(path, days=30).losses.pruned_j == 2 * KWH
    assert "pruned 7200000 J" in caplog.text
    with open_report(path, Config(), Question(groupings=(By.DAY, By.GPU, By.CLASS, By.JOB))) as report:
        assert [sum(row.energy_joules for row in rows) for rows in report.tables.values()] == [31 * KWH] * 4
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT job FROM caps").fetchall() == [("long",)]
    assert json.loads(path.with_name("jobs.jsonl").read_text())["job_id"] == 29


@pytest.mark.parametrize("ahead_days", [4, 29, 730, 3650, -730])
def test_a_wrong_wall_clock_erases_nothing_however_often_the_daemon_starts(path, monkeypatch, ahead_days):
    now_s = time.time()
    write_history(path, *daily(now_s, range(30)))
    append_record({"format": 1, "end_time": now_s - 29 * DAY_S}, path.parent)
    for wall_s in [now_s + ahead_days * DAY_S] * 3 + [now_s]:
        monkeypatch.setattr(time, "time", lambda wall_s=wall_s: wall_s)
        run_once(path, hour(wall_s), days=30)
    assert stored_kwh(path) == 34
    assert path.with_name("jobs.jsonl").read_text()


def test_hours_from_a_wrong_clock_neither_hasten_nor_stop_pruning(path):
    now_s = time.time()
    write_history(path, *daily(now_s, range(33)), *daily(now_s + 730 * DAY_S, range(5)))
    assert run_once(path, days=30).losses.pruned_j == 2 * KWH


def test_pruning_can_be_asked_for_and_follows_a_new_retention(path):
    history = History(write_history(path, *daily(time.time(), range(10))), 8)
    wait_until(lambda: history.losses.pruned_j == KWH)
    history.follow(path, 7)
    wait_until(lambda: history.losses.pruned_j == 2 * KWH)
    history.submit(*daily(time.time(), [8]))
    history.prune()
    history.close(timeout_s=60)
    assert (history.losses.pruned_j, stored_kwh(path)) == (3 * KWH, 8)


def test_the_backlog_follows_a_reload_to_another_directory(tmp_path):
    (tmp_path / "state").write_text("a file where the directory should be")
    with running_daemon(tmp_path, args=("--simulate", "mixed-a100")) as daemon:

        def served_j():
            return sum(series.value for series in daemon.metrics("dvfsd_gpu_energy_joules_total"))

        daemon.wait_until(lambda: daemon.metric("dvfsd_history_up") == 0 and served_j())
        before_j = served_j()
        daemon.reload(f"state_dir: {tmp_path / 'roomy'}\n")
        daemon.wait_until(lambda: daemon.metric("dvfsd_history_up") == 1)
        before_j = max(before_j, served_j())
        assert daemon.metric("dvfsd_history_lost_joules_total") == 0
        assert daemon.stop() == 0
    assert stored_kwh(tmp_path / "roomy" / "history-simulated.sqlite") * KWH >= before_j * (1 - 1e-9)


def test_a_disk_that_hangs_is_named_and_can_be_left(path, tmp_path, monkeypatch):
    entered, answers, add = threading.Event(), threading.Event(), store.add

    def hang_once(connection, entries):
        if entries and not entered.is_set():
            entered.set()
            answers.wait()
            raise sqlite3.OperationalError("disk I/O error")
        add(connection, entries)

    monkeypatch.setattr(store, "add", hang_once)
    history = History(path, 400)
    history.submit(hour(time.time()))
    wait_until(entered.is_set)
    with monkeypatch.context() as patch:
        patch.setattr(module, "HUNG_S", 0)
        assert "does not answer" in history.problem
    moved = tmp_path / "moved" / path.name
    history.follow(moved, 400)
    wait_until(moved.exists)
    answers.set()
    assert history.close(timeout_s=60) == 0
    assert stored_kwh(moved) == 1


def test_what_a_reader_keeps_from_being_written_at_the_stop_is_reported(path, caplog):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute("BEGIN")
        connection.execute("SELECT * FROM usage")
        history = History(path, 400)
        history.submit(hour(time.time()))
        assert history.close(timeout_s=0.1) == KWH
        assert re.search("3600000 J of history are lost.*locked", caplog.text)
    history.close(timeout_s=60)


def test_an_entry_that_cannot_be_stored_does_not_leave_history_looking_well(path):
    assert "UnicodeEncodeError" in run_once(path, hour(time.time(), jobs=["\udcff"])).problem


def test_a_reader_that_keeps_the_file_locked_is_named_as_the_cause(path, monkeypatch):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute("BEGIN")
        connection.execute("SELECT * FROM usage")
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
        assert "Close the program" in run_once(path, hour(time.time())).problem


def test_simulation_and_ordinary_users_keep_out_of_the_system_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert history_path(Config(), simulated=False) == Path("/var/lib/dvfsd/history.sqlite")
    assert history_path(Config(), simulated=True) == tmp_path / "dvfsd/history-simulated.sqlite"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert history_path(Config(), simulated=False) == tmp_path / "dvfsd/history.sqlite"
    assert history_path(Config(state_dir=Path("/x")), simulated=True) == Path("/x/history-simulated.sqlite")


def test_a_file_written_in_format_1_can_be_read_and_added_to(path):
    """Every later version must pass this with the same fixture."""
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("history-format-1.sql").read_text())
    assert run_once(path, hour(time.time()), days=100_000).problem == ""
    assert stored_kwh(path) == 4
    with open_report(path, Config(), Question(job_id="42")) as job:
        assert job.total.estimated_net_saved_joules == pytest.approx(2 * (0.25 * KWH - 150 * 100))
        assert [(cap.cause, cap.lowest_cap_mhz) for cap in job.caps] == [("measured", 1005)]
