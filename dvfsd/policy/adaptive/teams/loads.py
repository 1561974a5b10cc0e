"""How much of a job's work each of its GPUs does, and whether a difference between two is more than noise.

A GPU's load is the work that its counters show in a second. Loads are compared over the same windows of about
a second, so that the job's own phases cancel. What is left is that each card samples at its own moments.

A GPU with less work than its peers may spin, which is to busy-wait for a peer. It then looks fully busy, and
its count of cycles grows as if it worked. But spinning moves no data, so load is measured by the bytes moved,
as the time that they would take at the card's peak rate (`WorkDone.bytes_only`). Work that moves too few
bytes is measured by its busy cycles instead, spinning included.

Cards of different models count on different scales. They are compared by their duty, which is the share of
the time that their own work takes.

A tuned GPU is one whose cap dvfsd sets. An untuned GPU runs the same job, but is only watched.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean

from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.records import WorkDone

# Data-parallel peers do amounts of work that agree within this share. Unequal shares of a job do not.
LOAD_TOLERANCE = 0.06
# One load is clearly below another only by this many standard errors.
MIN_STANDARD_ERRORS = 3.0
# Only this many of the latest windows are remembered.
MAX_WINDOWS = 30
# A prior on the variance of the difference between two loads, since a few windows may agree by chance. It
# has the weight of one window, and its standard deviation is this share of the larger load.
ASSUMED_SCATTER = 0.1


class Loads:
    def __init__(self) -> None:
        self._windows: deque[Mapping[str, float]] = deque(maxlen=MAX_WINDOWS)  # Each has the loads by UUID.
        self._dropped_s = -math.inf  # When one of the GPUs' estimators last started again.
        self._latest: dict[str, float] = {}
        self._duties: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_WINDOWS))
        self._caps_mhz: dict[str, int | None] = {}  # The tuned GPUs that have ended the present window.

    @property
    def windows(self) -> int:
        return len(self._windows)

    def note(self, tuned: Mapping[str, Tracked], untuned: Mapping[str, Tracked]) -> None:
        """Take in one poll, and record a window once every tuned GPU has ended one.

        The window counts only if all GPUs had the same cap, since the cycles spent spinning follow the clock.
        """
        # Work that has changed may be divided anew.
        dropped_s = max((gpu.estimator.dropped_s for gpu in tuned.values()), default=-math.inf)
        if dropped_s > self._dropped_s:
            self._dropped_s = dropped_s
            self._windows.clear()
            self._duties.clear()
        for uuid, gpu in (*tuned.items(), *untuned.items()):
            if work := gpu.watch.latest.work:
                self._latest[uuid] = sum(work.bytes_only) / work.seconds
                if work.is_busy and gpu.watch.latest.setting.cap_mhz is None:
                    self._duties[uuid].append(_duty(work))
                if uuid in tuned:
                    self._caps_mhz[uuid] = gpu.watch.latest.setting.cap_mhz
        if tuned and self._caps_mhz.keys() >= tuned.keys():
            caps_mhz = set(self._caps_mhz.values())
            if untuned:
                caps_mhz.add(None)  # An untuned GPU counts as having no cap, so the others must have none.
            if len(caps_mhz) == 1 and any(self._latest[uuid] for uuid in tuned):
                self._windows.append(dict(self._latest))
            self._caps_mhz = {}

    def of(self, uuid: str) -> float:
        """A GPU's mean load, or 0 if no window shows it."""
        return fmean([window[uuid] for window in self._windows if uuid in window] or [0.0])

    def duty_ratio(self, uuid: str, other: str) -> float:
        """One GPU's duty with no cap over another's, but at most 1."""
        own, others = self._duties[uuid], self._duties[other]
        return min(fmean(own) / fmean(others), 1.0) if own and others else 1.0

    def seems_below(self, uuid: str, other: str) -> bool:
        return self.of(uuid) < (1 - LOAD_TOLERANCE) * self.of(other)

    def is_below(self, uuid: str, other: str) -> bool:
        """Whether one GPU clearly does less than another, by a paired test."""
        gaps = [
            window[other] - window[uuid] for window in self._windows if uuid in window and other in window
        ]
        if not (gaps and self.seems_below(uuid, other)):
            return False
        mean = fmean(gaps)
        squares = (ASSUMED_SCATTER * self.of(other)) ** 2 + sum((gap - mean) ** 2 for gap in gaps)
        return mean > MIN_STANDARD_ERRORS * math.sqrt(squares) / len(gaps)


def _duty(work: WorkDone) -> float:
    """The share of a window that a GPU spent on its own work.

    GPM (GPU Performance Monitoring) is the set of fine counters on Hopper and later cards. Without it, the
    time that a GPU spins shows as a dip below its steady rate of DRAM traffic, so its own work took its bytes
    divided by that rate. Where no steady rate is known, as with GPM, all of the busy time counts.
    """
    own_s = work.bytes_only.dram / work.steady_rate if work.steady_rate else work.busy_s
    return min(own_s, work.busy_s) / work.seconds
