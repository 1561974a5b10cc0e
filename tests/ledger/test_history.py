import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from dvfsd.config.schema import Config
from dvfsd.ledger.formats import FORMAT
from dvfsd.ledger.history import DAY_S, History, history_path
from dvfsd.report.build import By, Question, build_report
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
    return build_report(path, Config(), Question()).total.energy_joules / KWH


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


def test_a_missing_directory_is_made_readable_by_all_whatever_the_umask(tmp_path):
    path = tmp_path / "new" / "history.sqlite"
    umask = os.umask(0o077)
    try:
        run_once(path, hour(time.time()))
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o755, 0o644]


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
from dvfsd.report.build import Config, Question, build_report
with tempfile.TemporaryDirectory() as shared:
    path = Path(shutil.copy(path, shared))
    os.chmod(shared, 0o555)
    own = os.geteuid()
    os.seteuid(own or 65534)
    history = History(path, 400)
    history.submit(hour(time.time()))
    history.close(60)
    print(history.problem, build_report(path, Config(), Question()).total.energy_joules, os.listdir(shared))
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


@pytest.mark.parametrize("damage", [overwrite, truncate, spoil_last_page, drop_a_table])
def test_a_damaged_file_is_set_aside_and_never_overwritten(path, damage, caplog):
    damaged = []
    for _ in range(2):
        damage(write_history(path, hour(time.time())))
        damaged.append(path.read_bytes())
        assert run_once(path, hour(time.time())).problem == ""
        assert stored_kwh(path) == 1
    assert [kept.read_bytes() for kept in sorted(path.parent.glob("*.damaged-*"))] == damaged
    assert "history.sqlite.damaged-2" in caplog.text


def test_a_newer_file_is_refused_untouched_and_said_once(path, caplog):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    assert "newer dvfsd" in run_once(path, hour(time.time()), hour(time.time())).problem
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    assert len(caplog.records) == 1


def test_a_locked_file_does_not_hold_up_the_caller(path):
    with closing(sqlite3.connect(write_history(path))) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        history = History(path, 400)
        history.submit(hour(time.time()))
        history.close(timeout_s=0)
        assert connection.execute("SELECT count(*) FROM usage").fetchone() == (0,)
    history.close(timeout_s=60)
    assert stored_kwh(path) == 1


def test_hours_past_retention_go_and_a_job_keeps_only_its_later_ones(path):
    old, recent, now = (time.time() - days * DAY_S for days in (31, 29, 0))
    write_history(path, hour(old, jobs=["gone"]), *(hour(when, jobs=["long"]) for when in (old, recent, now)))
    run_once(path, days=30)
    tables = build_report(path, Config(), Question(groupings=(By.DAY, By.GPU, By.CLASS, By.JOB))).tables
    assert [sum(row.energy_joules for row in rows) for rows in tables.values()] == [2 * KWH] * 4
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT job FROM caps").fetchall() == [("long",)]


def test_a_wall_clock_that_steps_years_ahead_erases_nothing(tmp_path, path, monkeypatch):
    later = tmp_path / "later"
    later.write_text("keeps the first pruning from happening")
    now_s = time.time()
    history = History(later / path.name, 30)
    wait_until(lambda: history.problem)
    monkeypatch.setattr(time, "time", lambda: now_s + 3650 * DAY_S)
    write_history(path, hour(now_s), hour(time.time()))
    later.unlink()
    later.symlink_to(tmp_path)
    history.submit(hour(now_s))
    history.close(timeout_s=60)
    assert stored_kwh(path) == 3


def test_a_boot_with_the_wall_clock_years_ahead_erases_nothing(path, monkeypatch):
    now_s = time.time()
    write_history(path, hour(now_s))
    monkeypatch.setattr(time, "time", lambda: now_s + 3650 * DAY_S)
    run_once(path, days=30)
    assert stored_kwh(path) == 1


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
    job = build_report(path, Config(), Question(job_id="42"))
    assert job.total.estimated_net_saved_joules == pytest.approx(2 * (0.25 * KWH - 150 * 100))
    assert [(cap.cause, cap.lowest_cap_mhz) for cap in job.caps] == [("measured", 1005)]
