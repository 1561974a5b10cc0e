"""What was seen of one GPU at one setting, boiled down to means and their uncertainty."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from dvfsd.records import Observation, Progress, Signal

WINDOW_S = 3.0  # Long enough for two readings of the once-a-second counters, clear of both edges.
# The edges are left out, since the job's other nodes change their caps up to a poll earlier or later.
LEAD_S = 0.6
SLOW_LEAD_S = 1.3  # A once-a-second reading that arrives sooner began before the window.
TAIL_S = 0.25
POLLS_PER_SECOND = 5
DRIFT_UNDERSTATES = 2.0  # The seconds of one window overlap, so they differ less than separate ones would.
BUSY_SHARE = 0.05  # Below this a window says nothing of the work: its counters are mostly rounding.
LEAST_READINGS = 5  # Fewer cannot show whether the work is steady.


class Tally(Struct, frozen=True):
    count: float
    mean: float
    variance: float
    drift: float  # The spread from second to second, which leaves out the ripple of short iterations.

    @property
    def spread(self) -> float:
        return math.sqrt(self.variance)

    @property
    def error(self) -> float:
        """The standard error of the mean. A regular ripple averages out faster than noise does."""
        if_noise = self.spread / math.sqrt(max(self.count - 1, 1))
        if_ripple = max(
            DRIFT_UNDERSTATES * self.drift * math.sqrt(POLLS_PER_SECOND / self.count),
            self.spread / self.count,
        )
        return min(if_noise, if_ripple)

    def merged(self, newer: "Tally", windows_kept: int) -> "Tally":
        """The past weighs at most `windows_kept` times the newer window, so that the mean follows drift."""
        count = min(self.count, windows_kept * newer.count) + newer.count
        share, step = newer.count / count, newer.mean - self.mean

        def pooled(older_square: float, newer_square: float) -> float:
            return (1 - share) * (older_square + share * step**2) + share * newer_square

        drift = math.sqrt(pooled(self.drift**2, newer.drift**2))
        return Tally(count, self.mean + share * step, pooled(self.variance, newer.variance), drift)


class Measurement(Struct, frozen=True):
    busy_share: Tally
    power_w: Tally
    sm_mhz: Tally
    saturated_share: float  # Of the polls, those in which utilization.memory read 100.
    rates_pct: Mapping[
        Signal, Tally
    ]  # Per busy second: when requests set the pace, per second never changes.

    def merged(self, newer: "Measurement", windows_kept: int) -> "Measurement":
        return Measurement(
            self.busy_share.merged(newer.busy_share, windows_kept),
            self.power_w.merged(newer.power_w, windows_kept),
            self.sm_mhz.merged(newer.sm_mhz, windows_kept),
            (self.saturated_share + newer.saturated_share) / 2,
            {
                signal: self.rates_pct[signal].merged(rate, windows_kept)
                if signal in self.rates_pct
                else rate
                for signal, rate in newer.rates_pct.items()
            },
        )


def is_busy(reading: Observation | Progress) -> bool:
    return (reading.busy_share or 0.0) >= BUSY_SHARE


def _moments(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    total = sum(weight for _, weight in pairs)
    mean = sum(value * weight for value, weight in pairs) / total
    return mean, sum((value - mean) ** 2 * weight for value, weight in pairs) / total


def _tally(values_and_weights: Iterable[tuple[float | None, float | None]]) -> Tally | None:
    pairs = [(value, weight) for value, weight in values_and_weights if value is not None and weight]
    if not pairs:
        return None
    # A series too short to smooth is one of the slow counters, each reading of which is a second's mean.
    span = POLLS_PER_SECOND if len(pairs) > POLLS_PER_SECOND + 1 else 1
    seconds = [(_moments(pairs[start : start + span])[0], 1.0) for start in range(len(pairs) - span + 1)]
    return Tally(len(pairs), *_moments(pairs), math.sqrt(_moments(seconds)[1]))


def measure(window: Sequence[Observation], start_s: float) -> Measurement | None:
    """Sum up the window that began at `start_s`. None without work or without a basic counter."""
    readings = [reading for reading in window if LEAD_S <= reading.end_s - start_s <= WINDOW_S - TAIL_S]
    busy = _tally((reading.busy_share, 1.0) for reading in readings)
    # Instantaneous power swings by a tenth on steady work, so the card's own mean is much the better.
    late = [reading for reading in readings if reading.end_s - start_s >= SLOW_LEAD_S]
    power = _tally((reading.mean_power_w or None, 1.0) for reading in late)
    power = power or _tally((reading.power_w or None, 1.0) for reading in readings)
    clock = _tally((reading.sm_mhz or None, reading.busy_share) for reading in readings)
    if (
        busy is None
        or power is None
        or clock is None
        or busy.mean < BUSY_SHARE
        or busy.count < LEAST_READINGS
    ):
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
        power,
        clock,
        saturated,
        {signal: rate for signal, rate in rates.items() if rate},
    )
