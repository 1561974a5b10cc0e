import math
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from dvfsd.base.errors import InputError
from dvfsd.report.period import Span, choose_span

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime(2026, 3, 31, 14, 20, tzinfo=BERLIN)  # A Tuesday, two days after the clocks went forward.


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp() if text else math.inf


@pytest.mark.parametrize(
    ("period", "since", "until"),
    [
        ("today", "2026-03-31", "2026-04-01"),
        ("Yesterday", "2026-03-30", "2026-03-31"),
        ("last week", "2026-03-23", "2026-03-30"),
        ("this month", "2026-03-01", "2026-04-01"),
        (" Last  Month ", "2026-02-01", "2026-03-01"),
        ("last-month", "2026-02-01", "2026-03-01"),
        ("last year", "2025-01-01", "2026-01-01"),
        ("2024", "2024-01-01", "2025-01-01"),
        ("2025-12", "2025-12-01", "2026-01-01"),
        ("2026-3-29", "2026-03-29", "2026-03-30"),
        ("2026-03-02 14:30", "2026-03-02 14:00", "2026-03-02 15:00"),
        ("2026-03-02T13:00Z", "2026-03-02 14:00", "2026-03-02 15:00"),
        ("24h", "2026-03-30 15:00", None),
        ("last 2 days", "2026-03-29 15:00", None),
    ],
)
def test_periods_follow_the_local_calendar(period, since, until):
    assert choose_span(period, None, None, NOW) == Span(at(since), at(until))


def test_until_takes_in_a_whole_day_but_stops_at_a_time():
    assert choose_span(None, "2026-02-01", "2026-02-28", NOW) == choose_span("2026-02", None, None, NOW)
    assert choose_span(None, None, "2026-02-28 12:00", NOW).until_wall_s == at("2026-02-28 12:00")


@pytest.mark.parametrize(
    "text", ["", "03/04/2026", "2026-13", "2026-02-30", "20260301", "soon", "9999", "0d"]
)
def test_what_is_not_a_period_gets_examples(text):
    with pytest.raises(InputError, match="Write it like today"):
        choose_span(text, None, None, NOW)


@pytest.mark.parametrize("words", [("today", "2026", None), (None, "2026-03-02", "2026-03-01")])
def test_contradictions_are_refused(words):
    with pytest.raises(InputError, match="--since"):
        choose_span(*words, NOW)
