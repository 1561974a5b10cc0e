"""The work that goes by the calendar: the starts and ends of schedules, and the history's daily pruning.

A schedule is a configured span of the week with settings of its own. Its start and its end are its edges.
"""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timezone

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.interval import IntervalTrigger

from dvfsd.base.instant import Instant
from dvfsd.config.schema import Config
from dvfsd.engine.schedule import next_edge_s

STEP_S = 0.5  # The wall clock has been set if it moves this far against the monotonic one.


class _Edges(BaseTrigger):  # type: ignore[misc]  # APScheduler has no type annotations.
    def __init__(self, config: Config) -> None:
        self._config = config

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return _moment(next_edge_s(self._config, now.timestamp()))


class Calendar:
    """Calls `on_edge` when the schedule in force may have changed, and `daily` once a day.

    APScheduler times both, and calls them on its own thread.
    """

    def __init__(self, config: Config, on_edge: Callable[[], None], daily: Callable[[], None]) -> None:
        logging.getLogger("apscheduler").setLevel(logging.WARNING)
        self._on_edge = on_edge
        self._offset_s = time.time() - time.monotonic()
        self._scheduler = BackgroundScheduler(
            timezone=timezone.utc,
            job_defaults={"misfire_grace_time": None, "coalesce": True},  # A late job still runs, once.
            executors={"default": DebugExecutor()},  # It runs jobs in place. Ours return at once.
        )
        self._scheduler.add_job(daily, IntervalTrigger(days=1, timezone=timezone.utc))
        self._scheduler.start()
        self.follow(config)

    def follow(self, config: Config) -> None:
        """Go by this configuration's schedules from now on.

        The first call of `on_edge` comes at once, in case a schedule began or ended in the meantime.
        """
        now = _moment(time.time())
        self._scheduler.add_job(
            self._on_edge, _Edges(config), id="edge", replace_existing=True, next_run_time=now
        )

    def check(self, now: Instant) -> None:
        """Run every job now if the clock has been set or the node suspended.

        APScheduler would sleep through either.
        """
        before_s, self._offset_s = self._offset_s, now.wall_s - now.monotonic_s
        if abs(self._offset_s - before_s) > STEP_S:
            for job in self._scheduler.get_jobs():
                job.modify(next_run_time=_moment(now.wall_s))

    def close(self) -> None:
        self._scheduler.shutdown(wait=False)


def _moment(wall_s: float) -> datetime:
    return datetime.fromtimestamp(wall_s, timezone.utc)
