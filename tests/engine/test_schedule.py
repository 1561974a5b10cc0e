import subprocess
import sys
import threading
import time
from datetime import datetime

import pytest

from dvfsd.config.schema import Config, Schedule
from dvfsd.engine.schedule import Calendar, next_edge_s, window_at
from dvfsd.records import Instant
from testbed.daemon import running_daemon

WEEKDAYS = ("mon", "tue", "wed", "thu", "fri")
PEAK = Schedule("peak", WEEKDAYS, "17:00", "20:00", gpu_power_budget_watts=1500)
NIGHT = Schedule("night", WEEKDAYS, "19:00", "06:00", slowdown_budget=0.15)
WEEKEND = Schedule("weekend", ("sat", "sun"), slowdown_budget=0.25)
BERLIN = Config(schedules=(PEAK, NIGHT, WEEKEND), timezone="Europe/Berlin")


def at(moment):
    return datetime.fromisoformat(moment).timestamp()


def changes(config, start, end):
    """Follow the edges as the calendar does, and list each change of window."""
    found = []
    wall_s = at(start)
    while (edge_s := next_edge_s(config, wall_s)) < at(end):
        if (window := window_at(config, edge_s)) != window_at(config, wall_s):
            found.append((edge_s, window and window.name))
        wall_s = edge_s
    return found


@pytest.mark.parametrize(
    ("moment", "window"),
    [
        ("2026-01-05T16:59:59+01:00", None),  # A Monday.
        ("2026-01-05T17:00:00+01:00", PEAK),
        ("2026-01-05T19:30:00+01:00", PEAK),  # Listed before the night that it overlaps.
        ("2026-01-05T20:00:00+01:00", NIGHT),
        ("2026-01-06T05:59:59+01:00", NIGHT),
        ("2026-01-06T06:00:00+01:00", None),
        ("2026-01-05T03:00:00+01:00", None),  # Sunday has no night.
        ("2026-01-10T03:00:00+01:00", NIGHT),  # Friday's runs into Saturday.
        ("2026-01-11T23:59:59+01:00", WEEKEND),
        ("2026-07-06T15:00:00+00:00", PEAK),  # Summer time.
    ],
)
def test_the_window_follows_from_the_time_alone(moment, window):
    assert window_at(BERLIN, at(moment)) == window


def test_the_nodes_own_zone_is_the_default(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        window = window_at(Config(schedules=(PEAK,)), at("2026-01-05T08:30:00+00:00"))
    time.tzset()
    assert window == PEAK


def test_a_window_that_starts_in_the_skipped_hour_starts_when_the_clocks_go_forward():
    config = Config(schedules=(Schedule("w", start="02:30", end="04:00"),), timezone="Europe/Berlin")
    assert changes(config, "2026-03-29T00:00+01:00", "2026-03-29T12:00+02:00") == [
        (at("2026-03-29T03:00+02:00"), "w"),
        (at("2026-03-29T04:00+02:00"), None),
    ]


def test_a_window_in_the_repeated_hour_applies_both_times():
    config = Config(schedules=(Schedule("w", start="02:15", end="02:45"),), timezone="Europe/Berlin")
    assert changes(config, "2026-10-25T00:00+02:00", "2026-10-25T12:00+01:00") == [
        (at("2026-10-25T02:15+02:00"), "w"),
        (at("2026-10-25T02:45+02:00"), None),
        (at("2026-10-25T02:15+01:00"), "w"),
        (at("2026-10-25T02:45+01:00"), None),
    ]


def test_an_edge_days_away_is_reached():
    config = Config(schedules=(WEEKEND,), timezone="UTC")
    assert changes(config, "2026-01-05T01:00+00:00", "2026-01-13T00:00+00:00") == [
        (at("2026-01-10T00:00+00:00"), "weekend"),
        (at("2026-01-12T00:00+00:00"), None),
    ]


@pytest.fixture
def set_clock(monkeypatch):
    """Step the wall clock, for dvfsd and for the real APScheduler."""
    real_time = time.time

    class Stepped(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time(), tz)

    def step(moment):
        offset_s = at(moment) - real_time()
        monkeypatch.setattr(time, "time", lambda: real_time() + offset_s)
        return Instant(time.monotonic(), time.time())

    monkeypatch.setattr("apscheduler.schedulers.base.datetime", Stepped)
    return step


@pytest.fixture
def edges():
    return threading.Semaphore(0)


@pytest.fixture
def calendar(edges):
    calendar = Calendar(edges.release)
    yield calendar
    calendar.close()


def test_apscheduler_reports_the_edge_of_a_window_added_by_a_reload(calendar, edges, set_clock):
    set_clock("2026-01-05T16:59:58+01:00")
    calendar.follow(Config(schedules=(WEEKEND,), timezone="Europe/Berlin"))
    calendar.follow(BERLIN)
    assert edges.acquire(timeout=30)
    assert window_at(BERLIN, time.time()) == PEAK


@pytest.mark.parametrize("before", ["2026-01-05T08:00:00+01:00", "2026-01-07T21:00:00+01:00"])
def test_a_step_of_the_clock_is_an_edge_and_the_next_one_is_not_missed(calendar, edges, set_clock, before):
    calendar.check(set_clock(before))
    calendar.follow(BERLIN)
    calendar.check(Instant(time.monotonic(), time.time()))
    assert not edges.acquire(blocking=False)

    calendar.check(set_clock("2026-01-05T19:59:59+01:00"))
    assert edges.acquire(blocking=False)
    assert edges.acquire(timeout=30)
    assert window_at(BERLIN, time.time()) == NIGHT


def test_apscheduler_is_not_imported_without_schedules():
    script = (
        "import sys; from dvfsd.engine.schedule import Calendar, Config;"
        "Calendar(print).follow(Config()); sys.exit('apscheduler' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_daemon_follows_windows_from_its_start_and_across_reloads(standin, tmp_path):
    gpus = [standin.add("h100", "compute"), standin.add("h100", "idle")]
    base = "mode: control\nslowdown_budget: 5%\n"
    always = "schedules: [{name: always, slowdown_budget: 20%%, gpu_power_budget_watts: %d}]\n"

    def limits_w():
        return [gpu.power_limit_w for gpu in gpus]

    with running_daemon(tmp_path, base + always % 800) as daemon:
        daemon.wait_until(lambda: limits_w() == [600, 200])
        assert daemon.metric("dvfsd_node_info", schedule="always") == 1
        assert daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu="0") == 0.2

        daemon.reload(base + always % 300)
        daemon.wait_for_log("add up to 400 W")
        assert limits_w() == [600, 200]

        daemon.reload(base)
        daemon.wait_until(lambda: limits_w() == [700, 700])
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu="0") == 0.05)
