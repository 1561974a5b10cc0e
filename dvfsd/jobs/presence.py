"""Which jobs are on one GPU, and which of them leads, steadied against the noise in process lists."""

import math

from dvfsd.jobs.records import Job, JobKind

LINGER_S = 5.0  # A list that is empty for less than this is a blip, or a job restarting its workers.
QUIET_S = 2.0  # A GPU with no work for this long is between jobs, not between two bursts of one.


class Presence:
    """The jobs on one GPU, and its lead: the job whose slowdown budget the GPU's delay is charged to.

    A job stays the lead while it has processes, so that a helper process changes nothing. The lead passes to
    a newcomer that brings work to a quiet GPU, so that a display server or an idle notebook does not lead for
    ever.
    """

    def __init__(self) -> None:
        self.jobs: tuple[Job, ...] = ()
        self.lead: Job | None = None
        self._newcomer: Job | None = None
        self._listed_s = self._busy_s = -math.inf

    def update(self, jobs: tuple[Job, ...] | None, now_s: float, *, busy: bool) -> None:
        """Take in one process list.

        None means that it could not be read, and leaves the jobs as they were.
        """
        if jobs:
            arrivals = [job for job in jobs if job not in self.jobs]
            if arrivals and now_s - self._busy_s >= QUIET_S:
                self._newcomer = arrivals[-1]
            self.jobs, self._listed_s = jobs, now_s
        elif jobs is not None and now_s - self._listed_s >= LINGER_S:
            self.jobs = ()
        if busy:
            if self._newcomer in self.jobs:
                self.lead = self._newcomer
            self._newcomer, self._busy_s = None, now_s
        self._elect()

    def remove(self, job: Job) -> None:
        self.jobs = tuple(other for other in self.jobs if other != job)
        self._elect()

    def _elect(self) -> None:
        """Make the last job the lead if the lead has gone. A scheduler's job comes before a bare process."""
        candidates = [job for job in self.jobs if job.kind is not JobKind.PROCESS] or self.jobs
        if self.lead not in candidates:
            self.lead = candidates[-1] if candidates else None
