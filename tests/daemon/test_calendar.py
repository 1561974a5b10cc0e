import sys
import time
from contextlib import closing
from datetime import datetime
from queue import SimpleQueue

import pytest

from dvfsd.base.instant import Instant
from dvfsd.config.schema import Config, Schedule
from dvfsd.daemon.calendar import Calendar
from dvfsd.engine.schedule import window_at
from dvfsd.ledger.store import DAY_S
from testbed.daemon import PATIENCE_S, running_daemon
from tests.support.ledger import KWH, hour, write_history

PEAK = Schedule("peak", start="17:00", end="20:00")
NIGHT = Schedule("night", start="20:00", end="06:00")
BERLIN = Config(schedules=(PEAK, NIGHT), timezone="Europe/Berlin")
# A daemon whose days pass in a second.
SHORT_DAYS = """
from dvfsd.cli.main import main
from dvfsd.daemon import calendar
real = calendar.IntervalTrigger
calendar.IntervalTrigger = lambda days, timezone: real(seconds=days, timezone=timezone)
main()
"""


@pytest.fixture
def set_clock(monkeypatch):
    """Step the wall clock, for dvfsd and for the real APScheduler."""
    real_time = time.time

    class Stepped(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time(), tz)

    def step(moment):
        offset_s = datetime.fromisoformat(moment).timestamp() - real_time()
        monkeypatch.setattr(time, "time", lambda: real_time() + offset_s)
        return Instant(time.monotonic(), time.time())

    for module in ("schedulers.base", "executors.base", "triggers.interval"):
        monkeypatch.setattr(f"apscheduler.{module}.datetime", Stepped)
    return step


class Calls:
    """What a calendar has called: the window in force at each edge, and the time of each daily call."""

    def __init__(self):
        self.edges, self.days = SimpleQueue(), SimpleQueue()

    def calendar(self, config):
        calendar = Calendar(
            config, lambda: self.edges.put(window_at(BERLIN, time.time())), lambda: self.days.put(time.time())
        )
        self.next_edge()
        return closing(calendar)

    def next_edge(self):
        return self.edges.get(timeout=PATIENCE_S)

    def wait_for(self, window):
        while self.next_edge() != window:
            pass


def test_apscheduler_reports_the_edge_of_a_window_added_by_a_reload(set_clock):
    set_clock("2026-01-05T16:59:58+01:00")
    with (calls := Calls()).calendar(Config()) as calendar:
        calendar.follow(BERLIN)
        calls.wait_for(PEAK)
        assert calls.days.empty()


@pytest.mark.parametrize("before", ["2026-01-05T08:00:00+01:00", "2028-01-07T12:00:00+01:00"])
def test_a_step_of_the_clock_runs_both_jobs_and_the_next_edge_is_not_missed(set_clock, before):
    set_clock(before)
    with (calls := Calls()).calendar(BERLIN) as calendar:
        calendar.check(Instant(time.monotonic(), time.time()))
        assert calls.edges.empty()

        calendar.check(set_clock("2026-01-05T18:00:00+01:00"))
        assert calls.next_edge() == PEAK
        assert calls.days.get(timeout=PATIENCE_S) == pytest.approx(time.time(), abs=PATIENCE_S)

        calendar.check(set_clock("2026-01-05T19:59:59+01:00"))
        calls.wait_for(NIGHT)


def test_a_running_daemon_prunes_its_history_each_day(standin, tmp_path, monkeypatch):
    standin.add("h100")
    monkeypatch.setattr("testbed.daemon.DVFSD", (sys.executable, "-c", SHORT_DAYS))
    path, now_s = tmp_path / "state" / "history.sqlite", time.time()
    path.parent.mkdir()
    write_history(path, *(hour(now_s - days * DAY_S) for days in range(3)))
    with running_daemon(tmp_path, "history_days: 1\n") as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_history_pruned_joules_total") == KWH)
        write_history(path, hour(now_s - 2 * DAY_S))
        daemon.wait_until(lambda: daemon.metric("dvfsd_history_pruned_joules_total") == 2 * KWH)


def test_the_daemon_follows_windows_from_its_start_and_across_reloads(standin, tmp_path):
    gpus = [standin.add("h100", "compute"), standin.add("h100", "idle")]
    base = "mode: control\nslowdown_budget: 5%\n"
    always = "schedules: [{name: always, slowdown_budget: 20%%, gpu_power_budget_watts: %d}]\n"

    def limits_w():
        return [gpu.power_limit_w for gpu in gpus]

    with running_daemon(tmp_path, base + always % 800) as daemon:
        daemon.wait_until(lambda: limits_w() == [600, 200])
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu="0") == 0.2)
        assert daemon.metric("dvfsd_node_info", schedule="always") == 1

        daemon.reload(base + always % 300)
        daemon.wait_for_log("add up to 400 W")
        assert limits_w() == [600, 200]

        daemon.reload(base)
        daemon.wait_until(lambda: limits_w() == [700, 700])
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu="0") == 0.05)
