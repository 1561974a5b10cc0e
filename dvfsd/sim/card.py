"""One simulated card as it truly is: its settings, the clock that it holds, its heat and its energy.

An activity is what the card does at one clock: its speed, its power and its counters. An operating point is a
clock with the activity there. For work that was recorded on a real card, it also has a glimpse, which is that
card's own readings. Temperature approaches a level set by the power, exponentially.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

from msgspec import Struct

from dvfsd.gpu.records import Card
from dvfsd.sim.cycles import CycleCounter
from dvfsd.sim.kernels import IDLE, IDLE_RIPPLE
from dvfsd.sim.specs import CardSpec
from dvfsd.sim.timeline import Timeline
from dvfsd.sim.work import Activity, Glimpse, Recorded, Work, blend

# These are NVML's bits for the reasons why a clock is held down.
GPU_IDLE = 0x1
POWER_CAP = 0x4
THERMAL_SLOWDOWN = 0x20

INLET_C = 30.0
SLOWDOWN_C = 83.0
# A card that is held at the slowdown temperature settles a little below it, as clocks come in steps.
HOT_C = SLOWDOWN_C - 1.0
HEAT_LAG_S = 20.0
# A card remembers this much of its past, which is the most that any reading but utilization looks back over.
MEMORY_S = 1.5


class Truth(Struct, frozen=True):
    """What a card has really done since it was made. No reading shows these sums exactly."""

    work_s: float  # The work done, in the seconds that it takes at the boost clock.
    busy_s: float
    energy_j: float


class OperatingPoint(NamedTuple):
    sm_mhz: int
    event_reasons: int
    activity: Activity
    glimpse: Glimpse | None = None


class SimCard:
    def __init__(self, spec: CardSpec, card: Card, now_s: float) -> None:
        self.spec = spec
        self.card = card
        self.lock_mhz: tuple[int, int] | None = None
        self.memory_lock_mhz: int | None = None
        self.application_mhz = spec.boost_mhz
        self.limit_w = spec.limit_w  # This is the limit that was requested.
        self.controller_limit_w = math.inf  # What the node's management controller allows.
        self.pids: tuple[int, ...] = ()
        self.ceiling_mhz = spec.boost_mhz  # These three follow the settings after a delay.
        self._memory_ceiling_mhz = spec.mem_mhz
        self._enforced_w = spec.limit_w
        self._points: dict[tuple[Work, bool], OperatingPoint] = {}
        self.point = self.empty_point()
        # Utilization is a mean over one refresh period, which may have ended a whole period ago.
        self.timeline = Timeline(now_s, self.point.activity, MEMORY_S + 2 * spec.refresh_s)
        self.cycles = CycleCounter(now_s, self.point.sm_mhz)
        # The time and the temperature at the last change of activity.
        self._heat = (now_s, self._settling_c())

    @property
    def effective_limit_w(self) -> float:
        return min(self.limit_w, self.controller_limit_w)

    @property
    def mem_mhz(self) -> int:
        # The memory of an unused, unlocked card drops to its lowest clock, if it has one.
        rests = not (self.pids or self.lock_mhz or self.memory_lock_mhz)
        return (rests and self.spec.lowest_mem_mhz) or self._memory_ceiling_mhz

    def set_pids(self, pids: tuple[int, ...]) -> None:
        self.pids = pids

    def set_lock(self, lock_mhz: tuple[int, int] | None) -> None:
        """Lock the SM clock. Like every other setting, this takes effect only at `enforce_settings`."""
        self.lock_mhz = lock_mhz

    def set_memory_lock(self, mem_mhz: int | None) -> None:
        self.memory_lock_mhz = mem_mhz

    def set_application_clock(self, sm_mhz: int) -> None:
        self.application_mhz = sm_mhz

    def set_limit(self, limit_w: float) -> None:
        self.limit_w = limit_w

    def enforce_settings(self) -> None:
        wanted_mhz = min(self.lock_mhz[1] if self.lock_mhz else self.application_mhz, self.spec.boost_mhz)
        self.ceiling_mhz = self.spec.clocks_mhz[max(bisect_right(self.spec.clocks_mhz, wanted_mhz) - 1, 0)]
        self._memory_ceiling_mhz = self.memory_lock_mhz or self.spec.mem_mhz
        self._enforced_w = self.effective_limit_w
        self._points.clear()

    def empty_point(self) -> OperatingPoint:
        if self.lock_mhz:
            # A lock keeps an empty card out of its resting state. That is the worst that has been reported of
            # real cards.
            return OperatingPoint(self.ceiling_mhz, GPU_IDLE, self._activity(IDLE, self.ceiling_mhz))
        resting_w = self.spec.power.empty_w - self.spec.power.memory_w
        resting = Activity(power_w=resting_w * self.spec.power_scale, ripple=IDLE_RIPPLE)
        return OperatingPoint(self.spec.clocks_mhz[0], GPU_IDLE, resting)

    def point_for(self, work: Work, now_s: float) -> OperatingPoint:
        """The highest clock at which the work keeps within the cap, the power limit and the cooling."""
        key = (work, self.temperature_c(now_s) >= HOT_C)
        if key not in self._points:
            point = self._find_point(*key)
            if isinstance(work, Recorded):
                point = point._replace(glimpse=work.glimpse(self.spec, point.sm_mhz, point.activity))
            self._points[key] = point
        return self._points[key]

    def run(self, point: OperatingPoint, now_s: float) -> None:
        self._heat = (now_s, self.temperature_c(now_s))
        self.point = point
        self.timeline.switch(now_s, point.activity)
        # A recording's pipes are shares of the cycles at its own clock.
        self.cycles.switch(now_s, (point.glimpse or point).sm_mhz, point.activity)

    def temperature_c(self, now_s: float) -> float:
        since_s, start_c = self._heat
        settling_c = self._settling_c()
        return settling_c + (start_c - settling_c) * math.exp((since_s - now_s) / HEAT_LAG_S)

    def overheats_s(self) -> float:
        """When the present activity will bring a cool card to the slowdown temperature, if ever."""
        since_s, start_c = self._heat
        settling_c = self._settling_c()
        if settling_c <= SLOWDOWN_C or start_c >= HOT_C:
            return math.inf
        return since_s + HEAT_LAG_S * math.log((settling_c - start_c) / (settling_c - SLOWDOWN_C))

    def truth(self, now_s: float) -> Truth:
        totals = self.timeline.mark(now_s).totals  # Each is a rate's integral, so `power_w` is in joules.
        return Truth(work_s=totals.speed, busy_s=totals.busy, energy_j=totals.power_w)

    def _settling_c(self) -> float:
        return INLET_C + self.spec.full_load_rise_c * self.point.activity.power_w / self.spec.limit_w

    def _activity(self, work: Work, sm_mhz: int) -> Activity:
        activity = work.at(self.spec, sm_mhz)
        if self._memory_ceiling_mhz < self.spec.mem_mhz:
            activity = self._with_slow_memory(activity, sm_mhz)
        scale = self.spec.power_scale
        return activity if scale == 1 else activity._replace(power_w=activity.power_w * scale)

    def _with_slow_memory(self, activity: Activity, sm_mhz: int) -> Activity:
        """The activity under a memory lock.

        Bandwidth follows the memory clock. Work that needs more stalls, and stays as busy as it was.
        """
        spec, bandwidth = self.spec, self._memory_ceiling_mhz / self.spec.mem_mhz
        if activity.dram > bandwidth:
            stalled = IDLE.at(spec, sm_mhz)._replace(busy=activity.busy, graphics=activity.graphics)
            activity = blend(activity, stalled, bandwidth / activity.dram)
        slowest = (spec.lowest_mem_mhz or 0) / spec.mem_mhz
        saved_w = spec.power.memory_w * (1 - bandwidth) / (1 - slowest)
        return activity._replace(power_w=activity.power_w - saved_w)

    def _find_point(self, work: Work, hot: bool) -> OperatingPoint:
        # A hot card may draw only the power at which it would settle at the slowdown temperature.
        cooled_w = (
            self.spec.limit_w * (SLOWDOWN_C - INLET_C) / self.spec.full_load_rise_c if hot else math.inf
        )
        allowed_w = min(self._enforced_w, cooled_w)
        activity = self._activity(work, self.ceiling_mhz)
        # A recording already shows the effect of the default power limit, so only a lower one throttles it.
        if activity.power_w <= allowed_w or (isinstance(work, Recorded) and allowed_w >= self.spec.limit_w):
            return OperatingPoint(self.ceiling_mhz, 0, activity)
        clocks = [mhz for mhz in self.spec.clocks_mhz if mhz <= self.ceiling_mhz]
        fitting = bisect_right(clocks, allowed_w, key=lambda mhz: self._activity(work, mhz).power_w)
        sm_mhz = clocks[max(fitting - 1, 0)]
        reason = THERMAL_SLOWDOWN if cooled_w < self._enforced_w else POWER_CAP
        return OperatingPoint(sm_mhz, reason, self._activity(work, sm_mhz))
