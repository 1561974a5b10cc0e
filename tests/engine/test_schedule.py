import time
from datetime import datetime

import pytest

from dvfsd.config.schema import Config, Schedule
from dvfsd.engine.schedule import next_edge_s, window_at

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
