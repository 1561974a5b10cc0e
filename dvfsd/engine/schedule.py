"""Calendar windows: which one is in force, and a call when that changes.

The window is always worked out from the time, never from the edges that have passed. So a start in the
middle of one, a reload, a daylight-saving change and a step of the clock need no cases of their own.
"""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any
from zoneinfo import ZoneInfo

from dvfsd.config.schema import Config, Schedule
from dvfsd.config.values import DAYS
from dvfsd.records import Instant

LOOK_AHEAD_MINUTES = 24 * 60  # Keeps the search for an edge to a few milliseconds.
STEP_S = 1.0  # The wall clock has been set if it moves this far against the monotonic one.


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
    return starts_today or (DAYS[local.weekday() - 1] in window.days and clock < window.end)


class Calendar:
    """Calls `on_edge` when the window may have changed. That may be on APScheduler's thread."""

    def __init__(self, on_edge: Callable[[], None]) -> None:
        self._on_edge = on_edge
        self._config = Config()
        self._scheduler: Any = None
        self._offset_s = time.time() - time.monotonic()

    def follow(self, config: Config) -> None:
        self._config = config
        if not config.schedules:
            self.close()
            return
        if self._scheduler is None:
            self._scheduler = _start_scheduler()
        self._arm()

    def check(self, now: Instant) -> None:
        """Notice a step of the clock, which APScheduler would sleep through."""
        before_s, self._offset_s = self._offset_s, now.wall_s - now.monotonic_s
        if abs(self._offset_s - before_s) > STEP_S and self._scheduler is not None:
            self._edge()

    def close(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            scheduler.shutdown(wait=False)

    def _edge(self) -> None:
        self._arm()
        self._on_edge()

    def _arm(self) -> None:
        if (scheduler := self._scheduler) is not None:
            edge = datetime.fromtimestamp(next_edge_s(self._config, time.time()), timezone.utc)
            scheduler.add_job(
                self._edge, "date", run_date=edge, id="edge", replace_existing=True, misfire_grace_time=None
            )


def _start_scheduler() -> Any:
    # Imported here, so that a node with no schedules does not pay for it in memory.
    from apscheduler.schedulers.background import BackgroundScheduler

    logging.getLogger("apscheduler").setLevel(logging.WARNING)
    scheduler = BackgroundScheduler(timezone=timezone.utc)
    scheduler.start()
    return scheduler
