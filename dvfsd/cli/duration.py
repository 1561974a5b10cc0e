"""The value of `--duration`."""

import math

from dvfsd.cli.hold import parse_duration
from dvfsd.config.values import quoted
from dvfsd.errors import InputError


def seconds_in(text: str) -> float:
    """Seconds, or a time with units as `hold --for` takes it."""
    try:
        seconds = float(text) if not text.strip()[-1:].isalpha() else parse_duration(text)
    except (ValueError, InputError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"--duration {quoted(text)} is not a length of time. Write it like 30, 90s or 5m.")
    return seconds
