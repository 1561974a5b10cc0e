"""What was seen of one GPU at one setting, boiled down to means and their uncertainty."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from dvfsd.records import Observation, Progress, Signal

WINDOW_S = 3.0  # Long enough for two readings of the once-a-second counters, clear of both edges.
# The edges are left out, since the job's other nodes change their caps up to a poll earlier or later.
LEAD_S = 0.6
SLOW_LEAD_S = 1.3  # A once-a-second reading that arrives sooner began before the window.
TAIL_S = 0.25
POLLS_PER_SECOND = 5
BUSY_SHARE = 0.05  # Below this a window says nothing of the work: its counters are mostly rounding.
READINGS_KEPT = 40  # How much of the past a tally keeps when merged, so that it follows slow drift.


class Tally(Struct, frozen=True):
    count: float
    mean: float
    variance: float

    @property
    def spread(self) -> float:
        return math.sqrt(self.variance)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return math.sqrt(self.variance / max(self.count - 1, 1))

    def merged(self, newer: "Tally") -> "Tally":
        count = min(self.count, READINGS_KEPT) + newer.count
        share, step = newer.count / count, newer.mean - self.mean
        variance = (1 - share) * (self.variance + share * step**2) + share * newer.variance
        return Tally(count, self.mean + share * step, variance)


class Measurement(Struct, frozen=True):
    busy_share: Tally
    busy_drift: float  # Its spread from second to second, which the ripple of short iterations leaves out.
    power_w: Tally
    sm_mhz: Tally
    saturated_share: float  # Of the polls, those in which utilization.memory read 100.
    rates_pct: Mapping[
        Signal, Tally
    ]  # Per busy second: when requests set the pace, per second never changes.

    def merged(self, newer: "Measurement") -> "Measurement":
        return Measurement(
            self.busy_share.merged(newer.busy_share),
            (self.busy_drift + newer.busy_drift) / 2,
            self.power_w.merged(newer.power_w),
            self.sm_mhz.merged(newer.sm_mhz),
            (self.saturated_share + newer.saturated_share) / 2,
            {
                signal: self.rates_pct[signal].merged(rate) if signal in self.rates_pct else rate
                for signal, rate in newer.rates_pct.items()
            },
        )


def is_busy(reading: Observation | Progress) -> bool:
    return (reading.busy_share or 0.0) >= BUSY_SHARE


def _tally(values_and_weights: Iterable[tuple[float | None, float | None]]) -> Tally | None:
    pairs = [(value, weight) for value, weight in values_and_weights if value is not None and weight]
    if not pairs:
        return None
    total = sum(weight for _, weight in pairs)
    mean = sum(value * weight for value, weight in pairs) / total
    variance = sum((value - mean) ** 2 * weight for value, weight in pairs) / total
    return Tally(len(pairs), mean, variance)


def _drift(values: Sequence[float]) -> float:
    starts = range(max(len(values) - POLLS_PER_SECOND, 0) + 1)
    seconds = _tally((fmean(values[start : start + POLLS_PER_SECOND]), 1.0) for start in starts)
    return seconds.spread if seconds else 0.0


def measure(window: Sequence[Observation], start_s: float) -> Measurement | None:
    """Sum up the window that began at `start_s`. None without work or without a basic counter."""
    readings = [reading for reading in window if LEAD_S <= reading.end_s - start_s <= WINDOW_S - TAIL_S]
    busy = _tally((reading.busy_share, 1.0) for reading in readings)
    # Instantaneous power swings by a tenth on steady work, so the card's own mean is much the better.
    late = [reading for reading in readings if reading.end_s - start_s >= SLOW_LEAD_S]
    power = _tally((reading.mean_power_w or None, 1.0) for reading in late)
    power = power or _tally((reading.power_w or None, 1.0) for reading in readings)
    clock = _tally((reading.sm_mhz or None, reading.busy_share) for reading in readings)
    if busy is None or power is None or clock is None or busy.mean < BUSY_SHARE:
        return None
    progress = [
        entry
        for reading in readings
        for entry in reading.progress
        if is_busy(entry) and (entry.signal is Signal.MEMORY or reading.end_s - start_s >= SLOW_LEAD_S)
    ]
    rates = {
        signal: _tally((p.rate_pct / p.busy_share, p.busy_share) for p in progress if p.signal is signal)
        for signal in Signal
    }
    saturated = sum(reading.util_mem_pct == 100 for reading in readings) / len(readings)
    return Measurement(
        busy,
        _drift([reading.busy_share or 0.0 for reading in readings]),
        power,
        clock,
        saturated,
        {signal: rate for signal, rate in rates.items() if rate},
    )
