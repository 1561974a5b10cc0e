"""A phase is a stretch of steady work: its reference, what caps did to it, and how to tell it from others."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive.measurement import POLLS_PER_SECOND, Measurement, Tally, is_busy
from dvfsd.policy.clocks import stretch
from dvfsd.records import Observation, Signal, WorkClass

MAX_CAPS_KEPT = 12  # A full survey and the last few holds.
HOLDS_KEPT = 6  # Windows remembered at one cap, which come every few seconds,
REFERENCES_KEPT = 2  # and with no cap, which come a minute apart.
SLACK_PCT = 1.5  # Whole-percent counters differ by this much for no reason.
STEADY_DRIFT = 0.05  # Training varies by 1 or 2% from second to second, bursty serving by 25%.
LIKE = (
    0.17  # Wider than any probe on another node can slow the job, so that one is not taken for a new phase.
)
SAME = 0.025  # Two windows of unchanged work agree within this, beyond their noise.
SAME_POWER = 0.10  # Power also drifts as the card warms up.
SURPRISE = 0.25  # Beyond this, a few polls are enough to know that the work has changed.
SURPRISE_POLLS = 2
ROOM_C = 25.0  # A card's temperature rises above this in step with its power,
COOLING_MARGIN_C = 3.0  # give or take this.


class Phase(Struct, frozen=True):
    work_class: WorkClass  # As seen with no cap: under one, memory-bound work looks compute-bound.
    reference: Measurement
    power_limit_w: float | None  # A reference holds only under the limit that it was taken at.
    hot_c: float | None  # The temperature, if heat held the reference's clock down.
    capped: Mapping[int, Measurement] = {}  # By cap, the most recently measured last.
    surveyed_for: float = 0.0  # The largest budget for which its survey has run to the end.

    @property
    def reference_mhz(self) -> float:
        """The clock that the card really holds, which under a power or thermal limit is not its top one."""
        return self.reference.sm_mhz.mean

    def with_reference(self, newer: "Phase") -> "Phase":
        reference = self.reference.merged(newer.reference, REFERENCES_KEPT)
        return replace(newer, reference=reference, capped=self.capped, surveyed_for=self.surveyed_for)

    def with_window(self, cap_mhz: int, window: Measurement) -> "Phase":
        capped = dict(self.capped)
        earlier = capped.pop(cap_mhz, None)
        if len(capped) >= MAX_CAPS_KEPT:
            del capped[min(capped, key=lambda other: abs(other - cap_mhz))]
        return replace(
            self, capped={**capped, cap_mhz: earlier.merged(window, HOLDS_KEPT) if earlier else window}
        )


def is_steady(window: Measurement) -> bool:
    # A link is read for only 20 ms at a time, so its readings say little of how steady the work is.
    rates = [rate for signal, rate in window.rates_pct.items() if signal is not Signal.LINK]
    power = window.power_w  # It may be read at instants, and then its noise does not cancel within a second.
    return (
        window.busy_share.drift <= STEADY_DRIFT
        and power.drift <= STEADY_DRIFT * power.mean + power.spread / math.sqrt(POLLS_PER_SECOND)
        and all(rate.drift <= STEADY_DRIFT * rate.mean + SLACK_PCT for rate in rates)
    )


def _close(one: Tally, other: Tally, tolerance: float, slack: float = 0.0) -> bool:
    allowed = tolerance * max(one.mean, other.mean) + 3 * (one.error + other.error) + slack
    return abs(one.mean - other.mean) <= allowed


def agree(one: Measurement, other: Measurement, tolerance: float) -> bool:
    """Whether two windows at one setting could be the same work."""
    return (
        one.rates_pct.keys() == other.rates_pct.keys()
        and _close(one.busy_share, other.busy_share, tolerance, SLACK_PCT / 100)
        and _close(one.sm_mhz, other.sm_mhz, tolerance)
        and _close(one.power_w, other.power_w, max(tolerance, SAME_POWER))
        and all(
            _close(rate, other.rates_pct[key], tolerance, SLACK_PCT) for key, rate in one.rates_pct.items()
        )
    )


def same_limit(phase: Phase, reading: Observation) -> bool:
    if phase.power_limit_w is None or reading.power_limit_w is None:
        return True
    return abs(reading.power_limit_w - phase.power_limit_w) <= SAME * phase.power_limit_w


def hot_c(readings: Sequence[Observation]) -> float | None:
    """The temperature at which the card was thermally throttled, if it was."""
    return next((reading.temp_c for reading in readings if "thermal" in (reading.throttles or ())), None)


def cooled_by_cap(phase: Phase, readings: Sequence[Observation]) -> bool:
    """Whether a card that was thermally throttled is no cooler now than its cap alone would make it.

    Such a card boosts for the seconds of a reference, to a clock that it could not hold.
    """
    temp_c = readings[0].temp_c
    if phase.hot_c is None or temp_c is None or hot_c(readings[:1]) or not phase.capped:
        return False
    power_share = list(phase.capped.values())[-1].power_w.mean / phase.reference.power_w.mean
    return temp_c >= ROOM_C + (phase.hot_c - ROOM_C) * power_share - COOLING_MARGIN_C


def _within(value: float, reference: Tally, most_stretch: float, slack: float = 0.0) -> bool:
    slack += 2 * reference.spread
    lowest = reference.mean / (1 + most_stretch) * (1 - SURPRISE) - slack
    return lowest <= value <= reference.mean * (1 + SURPRISE) + slack


def _could_be(phase: Phase, reading: Observation) -> bool:
    """Whether one poll shows what this phase could do under the cap in force."""
    reference = phase.reference
    most = stretch(phase.reference_mhz, reading.setting.cap_mhz)
    rates_fit = all(
        _within(entry.rate_pct / entry.busy_share, reference.rates_pct[entry.signal], most, SLACK_PCT)
        for entry in reading.progress
        if entry.signal is Signal.MEMORY and entry.signal in reference.rates_pct and is_busy(entry)
    )
    # Power falls at most with the cube of the clock, since voltage falls at most in step with it.
    power_w = reading.mean_power_w or reading.power_w
    power_fits = power_w is None or _within(power_w, reference.power_w, (1 + most) ** 3 - 1)
    busy = reference.busy_share
    still_busy = (reading.busy_share or 0.0) >= busy.mean * (1 - 2 * SURPRISE) - 2 * busy.spread
    newly_hot = phase.hot_c is None and hot_c([reading]) is not None
    return rates_fit and power_fits and still_busy and same_limit(phase, reading) and not newly_hot


def has_ended(phase: Phase, readings: Sequence[Observation]) -> bool:
    """The quick test, run on every poll: the last few cannot be this phase."""
    latest = readings[-SURPRISE_POLLS:]
    return len(latest) == SURPRISE_POLLS and not any(_could_be(phase, reading) for reading in latest)


def continues(phase: Phase, cap_mhz: int | None, window: Measurement) -> bool:
    """The close test, run on every whole window: it looks as this phase did before at this cap."""
    if cap_mhz is None:
        return agree(phase.reference, window, LIKE)  # The caps of its peers slow it too.
    if cap_mhz in phase.capped:
        return agree(phase.capped[cap_mhz], window, 2 * SAME)
    rates = phase.reference.rates_pct
    # A cap never speeds work up. If it seems to, the reference was not this work's.
    return window.rates_pct.keys() == rates.keys() and all(
        rate.mean <= rates[key].mean or _close(rate, rates[key], 2 * SAME, SLACK_PCT)
        for key, rate in window.rates_pct.items()
    )
