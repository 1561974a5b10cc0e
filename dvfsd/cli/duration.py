"""Lengths of time, as `--for` and `--duration` take them."""

import math

from dvfsd.base.errors import InputError
from dvfsd.config.values import duration_s, quoted


def parse_duration(text: str) -> float:
    if (seconds := duration_s(text)) is None:
        raise InputError(f"--for {text!r} is not a duration. Give it a unit: 90s, 30m, 2h, 1d or 1h30m.")
    return seconds


def seconds_in(text: str) -> float:
    """Parse `--duration`, which is a number of seconds or a time with units, such as 5m."""
    try:
        seconds = float(text) if not text.strip()[-1:].isalpha() else parse_duration(text)
    except (ValueError, InputError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"--duration {quoted(text)} is not a length of time. Write it like 30, 90s or 5m.")
    return seconds
