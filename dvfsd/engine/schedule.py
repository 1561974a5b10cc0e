"""Calendar windows: which one is in force, and when that next changes.

A window is a configured span of the week with settings of its own, and its edges are its start and its end.
The window is always worked out from the time, never from the edges that have passed. So a start in the middle
of one, a reload, a daylight-saving change and a step of the clock need no cases of their own.
"""

from datetime import datetime
from zoneinfo import ZoneInfo

from dvfsd.config.schema import Config, Schedule
from dvfsd.config.values import DAYS

LOOK_AHEAD_MINUTES = 24 * 60  # Looking only this far for the next change takes a few milliseconds.


def window_at(config: Config, wall_s: float) -> Schedule | None:
    """The first window listed that covers this moment, as a clock on the wall reads it."""
    if not config.schedules:
        return None
    local = datetime.fromtimestamp(wall_s, ZoneInfo(config.timezone) if config.timezone else None)
    return next((window for window in config.schedules if _covers(window, local)), None)


def next_edge_s(config: Config, wall_s: float) -> float:
    """When the window in force next changes, or a day from now if that is sooner.

    Trying each minute finds the edges in an hour that is skipped or repeated, which a cron rule misses.
    """
    window = window_at(config, wall_s)
    minutes_s = [(wall_s // 60 + ahead) * 60 for ahead in range(1, LOOK_AHEAD_MINUTES + 1)]
    return next((at_s for at_s in minutes_s if window_at(config, at_s) != window), minutes_s[-1])


def _covers(window: Schedule, local: datetime) -> bool:
    clock = f"{local.hour:02}:{local.minute:02}"
    starts_today = DAYS[local.weekday()] in window.days and clock >= window.start
    if window.start < window.end:
        return starts_today and clock < window.end
    # The window runs past midnight, so it may have begun yesterday.
    return starts_today or (DAYS[local.weekday() - 1] in window.days and clock < window.end)
