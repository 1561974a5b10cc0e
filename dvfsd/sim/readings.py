"""A simulated card as NVML would show it: late, rounded, clipped and noisy.

An activity is what the card truly does, and its timeline holds the recent ones. Ripple is the relative size
of the noise in a reading. A glimpse holds a real card's own readings, for work that was recorded on one. GPM
is NVML's set of fine counters.
"""

import math
from bisect import bisect_right
from collections.abc import Set
from random import Random

from dvfsd.gpu.records import Counter, Gpm, Link, Sample, Traffic
from dvfsd.sim.card import POWER_CAP, THERMAL_SLOWDOWN, SimCard
from dvfsd.sim.timeline import mean_between
from dvfsd.sim.work import Activity

# These follow what an H100 with driver 580 shows.
POWER_REFRESH_S = 0.1  # The power reading and the energy counter are updated this often.
POWER_MEAN_S = 1.0
POWER_RIPPLE_GAIN = 6.0  # Instantaneous power moves this many times as much as the counters do.
RIPPLE_WINDOW_S = 0.2  # A ripple is the noise of a mean over this long.
PCIE_WINDOW_S = 0.02
SHORTEST_GPM_WINDOW_S = 0.02  # Over a shorter window, the driver answers with nothing of use.
# A throttled clock varies by this share, as the card hunts around the clock that its limit allows.
THROTTLED_CLOCK_RIPPLE = 0.027
LINK_CHATTER_BYTES_S = 1e6  # A link carries this much when nothing uses it.


class Readings:
    def __init__(self, card: SimCard, random: Random, now_s: float) -> None:
        self._card = card
        self._random = random
        self._phase_s = now_s - random.uniform(0, card.spec.refresh_s)  # Cards refresh out of step.
        self._energy_origin_j = random.uniform(1e5, 1e7)
        # The time of the last refresh and its two values, which are repeated until the next.
        self._utilization: tuple[float, int, int | None] = (-math.inf, 0, None)
        windowed = (Counter.GPM, Counter.NVLINK, Counter.PROCESS_USE)
        self._marks = dict.fromkeys(windowed, card.timeline.mark(now_s))
        self._cycles = card.cycles.at(now_s)  # As of the last reading of GPM.
        self.idle_pids: tuple[int, ...] = ()  # They hold a context, and do no work.

    def read(self, counters: Set[Counter], now_s: float) -> Sample:
        card = self._card
        has = (card.spec.counters & counters).__contains__
        busy_pct, memory_pct = self._utilization_pct(now_s) if has(Counter.UTILIZATION) else (None, None)
        power_w, instant_w = self._power_w(now_s) if has(Counter.POWER) else (None, None)
        if glimpse := card.point.glimpse:
            instant_w = instant_w and glimpse.power_w
        reasons = card.point.event_reasons | (glimpse.event_reasons if glimpse else 0)
        return Sample(
            util_gpu_pct=busy_pct,
            util_mem_pct=memory_pct,
            sm_mhz=self._sm_mhz() if has(Counter.CLOCKS) else None,
            mem_mhz=card.mem_mhz if has(Counter.CLOCKS) else None,
            power_w=power_w,
            power_instant_w=instant_w,
            event_reasons=reasons if has(Counter.EVENT_REASONS) else None,
            temp_c=round(card.temperature_c(now_s)) if has(Counter.TEMPERATURE) else None,
            power_limit_w=card.effective_limit_w if has(Counter.POWER_LIMIT) else None,
            requested_limit_w=card.limit_w if has(Counter.POWER_LIMIT) else None,
            pids=card.pids + self.idle_pids if has(Counter.PROCESSES) else None,
            use_pct=self._use_pct(now_s) if has(Counter.PROCESS_USE) else None,
            media_active=False if has(Counter.MEDIA) else None,
            energy_j=self._energy_j(now_s) if has(Counter.ENERGY) else None,
            pcie=self._pcie(now_s) if has(Counter.PCIE) else None,
            nvlink=self._nvlink(now_s) if has(Counter.NVLINK) else None,
            gpm=self._gpm(now_s) if has(Counter.GPM) else None,
        )

    def _refreshed_s(self, now_s: float, period_s: float) -> float:
        """When a counter with this period was last updated."""
        return self._phase_s + (now_s - self._phase_s) // period_s * period_s

    def _noise(self, ripple: float, window_s: float = RIPPLE_WINDOW_S) -> float:
        """A random factor around 1, which averages out over a longer window."""
        return max(self._random.gauss(1, ripple * math.sqrt(RIPPLE_WINDOW_S / window_s)), 0)

    def _utilization_pct(self, now_s: float) -> tuple[int, int | None]:
        spec = self._card.spec
        end_s = self._refreshed_s(now_s, spec.refresh_s)
        if end_s != self._utilization[0]:
            if glimpse := self._card.point.glimpse:
                # A real card samples only half of each refresh period, and a recording's rows last that long.
                # So one row is used, the one at the middle of the period's later half.
                busy, memory = glimpse.utilization(self._card.timeline.at(end_s - spec.refresh_s / 4))
            else:
                busy, memory = self._modelled_utilization(end_s)
            memory_pct = None if spec.memory_gain is None else _whole_pct(memory)
            self._utilization = (end_s, _whole_pct(busy), memory_pct)
        return self._utilization[1:]

    def _modelled_utilization(self, end_s: float) -> tuple[float, float]:
        spec = self._card.spec
        mean = self._card.timeline.mean(end_s - spec.refresh_s, end_s)
        noise = self._noise(mean.ripple, spec.refresh_s)
        # A card that is always busy reads 100 however its work varies.
        busy = mean.busy + min(mean.busy, 1 - mean.busy) * (noise - 1)
        return busy, mean.dram * (spec.memory_gain or 0.0) * noise

    def _power_w(self, now_s: float) -> tuple[float, float | None]:
        """The main power reading, and the instantaneous one if the main one is a mean."""
        timeline = self._card.timeline
        end_s = self._refreshed_s(now_s, POWER_REFRESH_S)
        latest_w, ripple = timeline.mean_power(end_s - POWER_REFRESH_S, end_s)
        instant_w = round(latest_w * self._noise(ripple * POWER_RIPPLE_GAIN), 3)
        if not self._card.spec.averages_power:
            return instant_w, None
        mean_w, ripple = timeline.mean_power(end_s - POWER_MEAN_S, end_s)
        return round(mean_w * self._noise(ripple, POWER_MEAN_S), 3), instant_w

    def _energy_j(self, now_s: float) -> float:
        used_j = self._card.timeline.mark(self._refreshed_s(now_s, POWER_REFRESH_S)).totals.power_w
        return round(self._energy_origin_j + used_j, 3)

    def _sm_mhz(self) -> int:
        point = self._card.point
        if point.glimpse:
            return point.glimpse.sm_mhz
        if not point.event_reasons & (POWER_CAP | THERMAL_SLOWDOWN):
            return point.sm_mhz
        clocks = self._card.spec.clocks_mhz
        half_step_mhz = (clocks[-1] - clocks[-2]) / 2
        hunting_mhz = point.sm_mhz * self._noise(THROTTLED_CLOCK_RIPPLE) + half_step_mhz
        return clocks[max(bisect_right(clocks, min(hunting_mhz, self._card.ceiling_mhz)) - 1, 0)]

    def _pcie(self, now_s: float) -> Traffic:
        mean = self._card.timeline.mean(now_s - PCIE_WINDOW_S, now_s)
        return _traffic(mean, Link.PCIE, self._noise(mean.ripple, PCIE_WINDOW_S))

    def _since_last_read(
        self, counter: Counter, now_s: float, shortest_s: float
    ) -> tuple[Activity, float] | None:
        """The mean activity since this counter was last read, and the noise on it."""
        first = self._marks[counter]
        last = self._marks[counter] = self._card.timeline.mark(now_s)
        if now_s - first.time_s <= shortest_s:
            return None
        mean = mean_between(first, last)
        return mean, self._noise(mean.ripple, now_s - first.time_s)

    def _use_pct(self, now_s: float) -> dict[int, float]:
        first = self._marks[Counter.PROCESS_USE]
        last = self._marks[Counter.PROCESS_USE] = self._card.timeline.mark(now_s)
        if now_s <= first.time_s:
            return {}
        return dict.fromkeys(self._card.pids, _whole_pct(mean_between(first, last).busy))

    def _nvlink(self, now_s: float) -> Traffic | None:
        window = self._since_last_read(Counter.NVLINK, now_s, 0)
        return None if window is None else _traffic(window[0], Link.NVLINK, window[1])

    def _gpm(self, now_s: float) -> Gpm | None:
        window = self._since_last_read(Counter.GPM, now_s, SHORTEST_GPM_WINDOW_S)
        before, self._cycles = self._cycles, self._card.cycles.at(now_s)
        if window is None:
            return None
        mean, noise = window
        spec, pipes = self._card.spec, self._cycles.shares_since(before)
        shares = {
            "graphics_pct": mean.graphics,
            "sm_pct": mean.sm,
            "occupancy_pct": mean.occupancy,
            "dram_pct": mean.dram * noise,
            "int_pct": pipes.integer * noise,
            "tensor_pct": pipes.tensor * noise,
            "fp64_pct": pipes.fp64 * noise,
            "fp32_pct": pipes.fp32 * noise,
            "fp16_pct": pipes.fp16 * noise,
        }
        return Gpm(
            **{name: min(max(100 * shares[name], 0.0), 100.0) for name in spec.gpm_metrics},
            links={link: _traffic(mean, link, noise) for link in spec.links},
        )


def _whole_pct(share: float) -> int:
    return min(max(round(100 * share), 0), 100)


def _traffic(mean: Activity, link: Link, noise: float) -> Traffic:
    if link is Link.NVLINK:
        both_ways = LINK_CHATTER_BYTES_S + mean.nvlink_bytes_s * noise
        return Traffic(tx_bytes_s=both_ways, rx_bytes_s=both_ways)
    received = mean.pcie_bytes_s if link is Link.PCIE else mean.c2c_bytes_s
    return Traffic(tx_bytes_s=LINK_CHATTER_BYTES_S, rx_bytes_s=LINK_CHATTER_BYTES_S + received * noise)
