"""What the sampler makes of a GPU's readings.

A poll is one reading of the GPU, several times a second, and gives an `Observation`. About a second of polls
makes a window, which gives a `WorkDone`. A setting is the clock cap and power limit that dvfsd has applied.
GPM is NVML's set of fine counters, which Hopper and later cards have.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from dvfsd.config.records import (
    WorkClass,
)
from dvfsd.gpu.records import (
    Link,
    PowerFeatures,
    Setting,
    Traffic,
)
from dvfsd.jobs.records import Job

# This is utilization.memory divided by the share of peak bandwidth. It is 1.28 on an H100, and 1.1 to 1.4 on
# an A100.
UTILIZATION_PER_BANDWIDTH = 1.28
BUSY_SHARE = 0.05  # A GPU that is less busy than this shows too little work to measure.


class Amounts(NamedTuple):
    """Work that was done, in seconds at the card's peak rate. The same work gives the same at any clock.

    The first two count bytes. The others count cycles, and so are only as true as the reported clock.
    """

    dram: float = 0.0
    link: float = 0.0
    tensor: float = 0.0
    arithmetic: float = 0.0  # Cycles on every pipe but the tensor cores.
    opaque: float = 0.0  # Busy cycles that no counter explains.

    @property
    def cycles(self) -> float:
        return self.tensor + self.arithmetic + self.opaque


class WorkDone(Struct, frozen=True):
    """A window of about a second that lies wholly under one setting."""

    seconds: float
    busy_s: float
    energy_j: float
    clocks_mhz: tuple[int, ...]  # The SM clock at each poll that found the GPU working.
    throttles: frozenset[str]
    busy_cycles: float  # The busy time, scaled to the seconds that its cycles would take at the top clock.
    amounts: Amounts
    bytes_only: Amounts  # The same work without its cycles, unless it moved too few bytes to measure it by.
    from_gpm: bool = False
    flops: float = 0.0  # The floating-point part of the arithmetic. Busy-waiting for a peer adds none.
    # These describe utilization.memory, where there is no GPM. That counter dips when other work breaks into
    # memory-bound work.
    steady_rate: float | None = None  # The DRAM amount in a busy second, outside the counter's dips.
    rounding: float = 0.0  # The relative error of a reading that rests on one whole percent.
    saturated_share: float = 0.0  # The share of the busy time in which the counter was stuck at 100.

    @property
    def power_w(self) -> float:
        return self.energy_j / self.seconds

    @property
    def is_busy(self) -> bool:
        return self.busy_s >= BUSY_SHARE * self.seconds


class Gap(Struct, frozen=True):
    """A time in which a GPU was not polled, as while the daemon was stopped or the node suspended."""

    seconds: float
    energy_j: float  # The energy by the card's counter, or 0 if that cannot tell.


class Observation(Struct, frozen=True):
    """One GPU over the interval between two polls. Slow counters repeat their last recent reading."""

    uuid: str
    start_s: float
    end_s: float
    setting: Setting  # The setting that was in force during the interval.
    work_class: WorkClass
    settled: bool = True  # False while the readings may still span a change of setting.
    jobs: tuple[Job, ...] | None = None  # Empty: no process. None: cannot tell.
    # On a shared GPU, each job's use since it was last read, if this poll read it. It covers the earlier
    # intervals that were marked `awaits_use`.
    use_by_job: Mapping[Job, float] | None = None
    awaits_use: bool = False  # A later poll will say who did this interval's work.
    pids: frozenset[int] = frozenset()  # The pids of those jobs' processes, as last listed.
    graphics: bool = False  # Whether some of the work may be graphics.
    busy_share: float | None = None
    work: WorkDone | None = None  # The window of about a second that this poll ends, if it ends one.
    doubt: str = ""  # Why the counters cannot be believed just now, if they contradict each other.
    energy_j: float | None = None  # The energy used in this interval, which is never negative.
    energy_from_counter: bool = False  # If False, the energy is integrated power.
    counter_ratio: float | None = None  # The energy counter over integrated power, while they disagree.
    power_w: float | None = None  # The most instantaneous reading that the card has.
    mean_power_w: float | None = None  # The card's own mean over the last second, where it keeps one.
    power_limit_w: float | None = None  # The limit that is enforced.
    requested_limit_w: float | None = None
    power_features: PowerFeatures = PowerFeatures()
    sm_mhz: int | None = None
    mem_mhz: int | None = None
    util_mem_pct: float | None = None
    temp_c: float | None = None
    # Any of "power", "thermal", "hardware", "sync_boost" and "board".
    throttles: frozenset[str] | None = None
    links: Mapping[Link, Traffic] = {}
    gap: Gap | None = None  # A gap that ended at this poll. The interval then has no length.

    @property
    def window_s(self) -> float:
        """The time between the two polls, and not the length of the window in `work`."""
        return self.end_s - self.start_s

    @property
    def is_busy(self) -> bool:
        return (self.busy_share or 0.0) >= BUSY_SHARE

    @property
    def is_idle(self) -> bool:
        """Whether it is idle right now. The class alone is smoothed, and so lags the start of new work."""
        return self.work_class is WorkClass.IDLE and self.busy_share == 0
