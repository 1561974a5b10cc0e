"""From the words that an operator types to a span of time. A zone of None is the node's own."""

import math
import re
from datetime import datetime, timedelta, tzinfo
from typing import Annotated, Literal, cast

from msgspec import Meta, Struct

from dvfsd.base.errors import InputError
from dvfsd.config.values import quoted
from dvfsd.ledger.ledger import HOUR_S

Unit = Literal["hour", "day", "week", "month", "year"]
Moment = Annotated[datetime, Meta(tz=True)]
LAST_WALL_S = 250e9  # This is in the year 9892, safely before Python's dates end in any zone.

EXAMPLES = "today, yesterday, 'last week', 'this month', 7d, 24h, 2026-11, 2026-11-03 or '2026-11-03 14:00'"
_DATE_FORMATS: dict[str, Unit] = {"%Y": "year", "%Y-%m": "month", "%Y-%m-%d": "day"}
_LABEL_FORMATS: dict[Unit, str] = {
    "hour": "%Y-%m-%d %H:%M",
    "day": "%Y-%m-%d",
    "week": "%G-W%V",
    "month": "%Y-%m",
    "year": "%Y",
}
_MOST_DAYS_IN = {"day": 1, "week": 7, "month": 31, "year": 366}


class Span(Struct, frozen=True):
    """A span of time. An hour of history belongs to the span in which it begins, and so counts only once."""

    since_wall_s: float = -math.inf
    until_wall_s: float = math.inf


def choose_span(period: str | None, since: str | None, until: str | None, now: datetime) -> Span:
    if period is not None:
        if since is not None or until is not None:
            raise InputError("give either a period or --since and --until, not both.")
        return _parse(period, now)[0]
    since_wall_s = -math.inf if since is None else _parse(since, now)[0].since_wall_s
    until_wall_s = math.inf if until is None else _parse(until, now)[1]
    if since_wall_s >= until_wall_s:
        raise InputError("--since is not before --until. Swap them, or widen the span.")
    return Span(since_wall_s, until_wall_s)


def label(wall_s: float, unit: Unit, zone: tzinfo | None) -> str:
    return datetime.fromtimestamp(wall_s, zone).strftime(_LABEL_FORMATS[unit])


def labels_between(since: datetime, until: datetime, unit: Unit) -> set[str]:
    step_s = HOUR_S if unit == "hour" else 24 * HOUR_S
    moments_s = range(int(since.timestamp()), int(until.timestamp()), step_s)
    return {label(wall_s, unit, since.tzinfo) for wall_s in moments_s}


def fitting_unit(length_s: float) -> Unit:
    """The finest unit that keeps a table to about a screen."""
    if length_s <= 48 * HOUR_S:
        return "hour"
    return "day" if length_s <= 62 * 24 * HOUR_S else "month"


def _parse(text: str, now: datetime) -> tuple[Span, float]:
    """The span that the text names, and the moment that it means after `--until`.

    That moment is the end of a day or a month, but the start of a span such as `7d`.
    """
    # A dash or underscore after a letter is a space, as in `last-week`. Those in a date are kept.
    words = " ".join(re.sub(r"(?<=[a-z])[-_]", " ", text.lower()).split())
    words = {"today": "this day", "yesterday": "last day"}.get(words, words)
    try:
        if found := re.fullmatch(r"(?:last )?([1-9]\d{0,4}) ?(h|hours?|d|days?|w|weeks?)", words):
            hours = int(found[1]) * {"h": 1, "d": 24, "w": 168}[found[2][0]]
            # The hour in progress counts as one of them.
            since_wall_s = _hour_of(now) - (hours - 1) * HOUR_S
            return Span(since_wall_s), since_wall_s
        if span := _calendar_span(words, now):
            return span, span.until_wall_s
        # Python 3.10 does not take Z for UTC.
        moment = datetime.fromisoformat(words.upper().replace("Z", "+00:00"))
        moment = moment if moment.tzinfo else moment.replace(tzinfo=now.tzinfo)
        return Span(_hour_of(moment), _hour_of(moment) + HOUR_S), moment.timestamp()
    except (ValueError, OverflowError) as error:
        raise InputError(f"{quoted(text)} is not a period or a date. Write it like {EXAMPLES}.") from error


def _calendar_span(words: str, now: datetime) -> Span | None:
    if found := re.fullmatch(r"(this|last) (day|week|month|year)", words):
        unit = cast(Unit, found[2])
        return _whole(unit, now if found[1] == "this" else _start(unit, now) - timedelta(days=1))
    if re.fullmatch(r"\d{4}(-\d\d?){0,2}", words):
        pattern, unit = list(_DATE_FORMATS.items())[words.count("-")]
        return _whole(unit, datetime.strptime(words, pattern).replace(tzinfo=now.tzinfo))
    # Only a date with a time of day is left for the caller to parse.
    if ":" not in words:
        raise ValueError(words)
    return None


def _whole(unit: Unit, moment: datetime) -> Span:
    """The day, week, month or year that holds this moment."""
    start = _start(unit, moment)
    # Adding the unit's greatest length always lands in the next one, whose start ends the span.
    return Span(start.timestamp(), _start(unit, start + timedelta(days=_MOST_DAYS_IN[unit])).timestamp())


def _start(unit: Unit, moment: datetime) -> datetime:
    midnight = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    return {
        "day": midnight,
        "week": midnight - timedelta(days=midnight.weekday()),
        "month": midnight.replace(day=1),
        "year": midnight.replace(month=1, day=1),
    }[unit]


def _hour_of(moment: datetime) -> float:
    return moment.timestamp() // HOUR_S * HOUR_S
