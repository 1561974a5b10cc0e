"""A job's slowdown and energy at any cap, pooled from the caps that were measured, and the best cap on it."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dvfsd.policy.adaptive.evidence import LATEST, Evidence, Window
from dvfsd.policy.adaptive.measure import STANDARD_ERRORS, Measurement, measure_caps, window_slowdown
from dvfsd.policy.adaptive.work_model import OUTLIER, WorkModel, fit_work_model
from dvfsd.policy.clocks import floor_mhz
from dvfsd.policy.expected import expected_ratios
from dvfsd.records import BaselineSource, Card, Effect, Terms, WorkClass

SURPRISE = 0.04  # Beyond their scatter, windows this far from the curve show new work.
CARRY_ERROR = 0.3  # What a measurement loses in being carried to another cap, per unit of the safe bound.
PROFILE_ERROR = 0.3  # A profile's curve is the middle of many programs, which lie about this far from it.
WORTHWHILE = 0.005  # A smaller saving is within the noise of the power readings.
# utilization.memory reads 100 from about 78% of peak bandwidth, while streaming kernels reach 92%.
HIDDEN_SLOWDOWN = 92 / 78 - 1
# An assumption. A roofline loses nothing until its knee, and a mix of kernels loses in a straight line (a
# power of 1). Streaming programs lie between the two.
KNEE_POWER = 3.0


class Curve(Struct, frozen=True):
    model: WorkModel
    measured: Sequence[Measurement]  # From the highest cap down.
    shared: bool  # Whether other GPUs of the job may have added to the slowdowns.


class Point(Struct, frozen=True):
    slowdown: float = 0.0  # The likeliest value.
    at_most: float = 0.0  # The upper bound, which is what must fit the allowance.
    energy_ratio: float = 1.0
    cost: float = 1.0  # The least that the energy of GPU and host may be, as a share of that with no cap.


def curve_of(
    evidence: Evidence, card: Card, since_s: float, before: Curve | None, *, shared: bool
) -> Curve | None:
    """None until a reference has seen some work."""
    fitted = before and before.model.references is evidence.references
    model = before.model if before and fitted else fit_work_model(evidence.references, card)
    own = (window for window in evidence.capped if window.end_s >= since_s and not window.bystander)
    return Curve(model, measure_caps(model, own), shared) if model else None


def surprise_s(curve: Curve, evidence: Evidence, since_s: float, by_peers: float) -> float | None:
    """When the work began to answer its cap quite unlike before, if the latest windows show that.

    `by_peers` is the slowdown that the job's other GPUs may add or take away.
    """
    latest = evidence.capped[-LATEST:]
    if len(latest) < LATEST or latest[0].end_s <= since_s or not all(map(_counts, latest)):
        return None
    known = next((each for each in curve.measured if each.cap_mhz == latest[0].cap_mhz), None)
    if known is None or any(abs((each.cap_mhz or 0) / known.cap_mhz - 1) > SURPRISE for each in latest):
        return None
    bound, least = known.safe_bound, SURPRISE + by_peers
    priced = (window_slowdown(curve.model, each, curve.model.safe_bound(each.cap_mhz)) for each in latest)
    slowdowns = [
        max(curve.model.own_share * (1 + (bound if each is None else each)) - 1, 0.0) for each in priced
    ]
    if _gap(slowdowns, known.slowdown) <= least:
        return None
    # The curve may already hold some of the latest windows, which would widen its spread.
    earlier = (e for e in evidence.capped[:-LATEST] if e.cap_mhz == known.cap_mhz and e.end_s >= since_s)
    for before in measure_caps(curve.model, filter(_counts, earlier)):
        if _gap(slowdowns, before.slowdown) > least + OUTLIER * before.spread:
            return latest[0].end_s
    return None


def is_unpriced(curve: Curve, evidence: Evidence, since_s: float) -> bool:
    """Whether the last two windows both show work that the counters follow, but the model cannot price."""
    model, latest = curve.model, evidence.capped[-2:]
    return len(latest) > 1 and all(
        window.end_s > since_s
        and window.work.is_busy
        and window.work.amounts
        and not window.work.amounts.memory  # With one counter there is only one price to learn.
        and window_slowdown(model, window, model.safe_bound(window.cap_mhz)) is None
        for window in latest
    )


def _counts(window: Window) -> bool:
    return window.work.is_busy and not window.bystander


def _gap(values: Sequence[float], centre: float) -> float:
    """How far all of the values lie to one side of the centre."""
    return max(min(values) - centre, centre - max(values))


def hidden_slowdown(curve: Curve, safe_bound: float) -> float:
    """The most that a memory counter which is stuck at 100 can hide.

    At the lowest cap where it still reads 100, all may be lost. Above that the loss shrinks quickly.
    """
    share = curve.model.saturated_share
    if not share:
        return 0.0
    edge = max((each.safe_bound for each in curve.measured if each.saturated_share >= share / 2), default=0.0)
    return float(share * HIDDEN_SLOWDOWN * (min(safe_bound / edge, 1.0) ** KNEE_POWER if edge else 1.0))


def _pooled(estimates: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The mean of values with independent errors, each weighed by its precision, and the error of that."""
    precision = sum(error**-2 for _, error in estimates)
    return sum(value * error**-2 for value, error in estimates) / precision, math.sqrt(1 / precision)


def _by_lower_caps(curve: Curve, safe_bound: float) -> float:
    """The most that this GPU's own cap can cost, since run time is convex in the clock's period."""
    slopes = (
        (each.slowdown + STANDARD_ERRORS * math.hypot(each.error, each.noise)) / each.safe_bound
        for each in curve.measured
        if each.safe_bound >= safe_bound
    )
    return safe_bound * min(slopes, default=1.0)


def _carry_error(measurement: Measurement, safe_bound: float) -> float:
    return CARRY_ERROR * abs(safe_bound - measurement.safe_bound) + 1e-4


def _slowdown_at(curve: Curve, bound: float, expected: float) -> tuple[float, float, float]:
    """The likeliest slowdown, its upper bound, and the share of the time that it applies to."""
    if not curve.measured:
        return expected, bound, 1.0
    carried, errors, unpriced, busy = [], [], [], []
    for each in curve.measured:
        scale = bound / each.safe_bound
        noise = math.hypot(each.noise * scale, _carry_error(each, bound))
        carried.append((each.slowdown * scale, noise))
        errors.append((each.error * scale, noise))
        unpriced.append((each.unpriced_share, noise))
        busy.append((each.busy_share, noise))
    measured, noise = _pooled(carried)
    error, hidden = math.hypot(noise, _pooled(errors)[0]), hidden_slowdown(curve, bound)
    at_most = min(measured + hidden + STANDARD_ERRORS * error, bound)
    if curve.shared:
        at_most = min(at_most, _by_lower_caps(curve, bound) + hidden)
    if curve.model.own_share == 1:
        measured -= _pooled(unpriced)[0] * (bound - expected)
    slowdown = _pooled([(measured + hidden / 3, error), (expected, PROFILE_ERROR * bound)])[0]
    return min(max(slowdown, 0.0), at_most), at_most, _pooled(busy)[0]


def _power_at(curve: Curve, terms: Terms, bound: float, expected: float) -> tuple[float, float]:
    """The likeliest power ratio, and the share of it that holding this very cap might yet take off."""
    prior = expected, PROFILE_ERROR * bound
    if not curve.measured:
        return prior
    carried, errors = [], []
    for each in curve.measured:
        noise = math.hypot(each.power_noise, _carry_error(each, bound))
        carried.append((each.power_ratio * expected / _expected(curve, terms, each.safe_bound)[0], noise))
        errors.append((each.power_error, noise))
    measured, noise = _pooled(carried)
    ratio = _pooled([(measured, math.hypot(noise, _pooled(errors)[0])), prior])[0]
    return ratio, _pooled([(measured, noise), prior])[1]


def point_at(curve: Curve, terms: Terms, cap_mhz: int | None) -> Point:
    model, bound = curve.model, curve.model.safe_bound(cap_mhz)
    if not bound:
        return Point()
    expected_power, expected_time = _expected(curve, terms, bound)
    slowdown, at_most, busy_share = _slowdown_at(curve, bound, expected_time - 1)
    power, power_error = _power_at(curve, terms, bound, expected_power)
    gpu_share = model.busy_w / (model.busy_w + terms.host_w) if model.busy_w > 0 else 1.0
    # Where no counter will ever show the slowdown, a cap must save energy even at the worst.
    costed = slowdown if model.time or not curve.measured else at_most
    cost = (1 - gpu_share * (1 - power * (1 - power_error))) * (1 + costed * busy_share)
    return Point(slowdown, at_most, power * (1 + slowdown * busy_share), cost)


def _expected(curve: Curve, terms: Terms, safe_bound: float) -> tuple[float, float]:
    reference_mhz = curve.model.reference_mhz
    return expected_ratios(
        terms.profile, curve.model.classes[0], reference_mhz, reference_mhz / (1 + safe_bound)
    )


def effect_at(curve: Curve, terms: Terms, cap_mhz: int) -> Effect:
    point = point_at(curve, terms, cap_mhz)
    source = BaselineSource.REFERENCE if curve.measured else BaselineSource.PROFILE
    return Effect(point.slowdown, point.energy_ratio, source)


def lowest_mhz(curve: Curve, terms: Terms) -> int:
    known: list[WorkClass] = [each for each in curve.model.classes if each is not WorkClass.UNKNOWN]
    return max(floor_mhz(terms, work_class) for work_class in known or [WorkClass.UNKNOWN])


def best_cap(curve: Curve, terms: Terms, allowance: float, most_bound: float) -> int | None:
    """The cap of least cost, going down from the top until the upper bound is well past the allowance."""
    best, least_cost, lowest = None, 1 - WORTHWHILE, lowest_mhz(curve, terms)
    for cap_mhz in reversed(terms.card.clocks_mhz[:-1]):
        if cap_mhz < lowest or curve.model.safe_bound(cap_mhz) > most_bound:
            break
        point = point_at(curve, terms, cap_mhz)
        if point.at_most > 2 * allowance + 0.05:
            break
        if point.at_most <= allowance and point.cost < least_cost:
            best, least_cost = cap_mhz, point.cost
    return best
