"""Lengths of time, as `--for` and `--duration` take them."""

import math
import re

from dvfsd.base.errors import InputError
from dvfsd.config.values import quoted

UNITS_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(min|[smhd]) ?")


def parse_duration(text: str) -> float:
    cleaned = text.strip().lower()
    spans = _SPAN.findall(cleaned)
    if not spans or _SPAN.sub("", cleaned):
        raise InputError(f"--for {text!r} is not a duration. Give it a unit: 90s, 30m, 2h, 1d or 1h30m.")
    return sum(float(number) * UNITS_S[unit] for number, unit in spans)


def seconds_in(text: str) -> float:
    """Seconds, or a time with units as `hold --for` takes it."""
    try:
        seconds = float(text) if not text.strip()[-1:].isalpha() else parse_duration(text)
    except (ValueError, InputError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"--duration {quoted(text)} is not a length of time. Write it like 30, 90s or 5m.")
    return seconds
