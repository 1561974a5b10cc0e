"""A phase's slowdown and energy at any cap, from the few caps that were measured, and the best cap on it."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive.measurement import Measurement
from dvfsd.policy.adaptive.phase import Phase
from dvfsd.policy.adaptive.slowdown import Slowdown, busy_slowdown, run_time_ratio
from dvfsd.policy.clocks import floor_mhz, stretch
from dvfsd.policy.expected import expected_ratios
from dvfsd.records import Terms

WORTHWHILE = 0.005  # A smaller saving is within the noise of the power readings.
WIDE_GAP = 1.08  # Two caps this far apart are separate probes, not one cap that was nudged.
KEEP_UP_SHARE = 0.99  # Of the pace setter's busy time. Any closer, and a late iteration would hold it up.


class Pace(Struct, frozen=True):
    """The GPU that a card visibly waits for."""

    uuid: str
    busy_share: float
    slowdown: float = 0.0  # From its own cap.


class Point(Struct, frozen=True):
    stretch: float
    slowdown: float  # The likely value of what the budget limits.
    at_most: float
    time_ratio: float  # Of the whole run, waiting included.
    energy_ratio: float


class Curve(Struct, frozen=True):
    phase: Phase
    pace: Pace | None
    points: tuple[Point, ...]  # By rising stretch, from no cap.
    slack: float  # How much slower than at the last point the card could get, and still keep up.


NO_CAP = Point(0.0, 0.0, 0.0, 1.0, 1.0)


def _slack(window: Measurement, pace: Pace) -> float:
    return KEEP_UP_SHARE * pace.busy_share / (window.busy_share.mean + window.busy_share.error) - 1


def measured_point(phase: Phase, cap_mhz: int, pace: Pace | None) -> Point:
    window, busy = phase.capped[cap_mhz], busy_slowdown(phase, cap_mhz)
    time_ratio = run_time_ratio(phase, cap_mhz, busy.likely)
    if pace:
        # Only what a waiting card adds to the run time counts. That is measured and not assumed, since a
        # process that merely shares the job with a busier one looks the same at first.
        added = max(time_ratio / (1 + pace.slowdown) - 1, 0.0)
        busy = Slowdown(time_ratio - 1, added if _slack(window, pace) > 0 else time_ratio - 1)
    power_ratio = window.power_w.mean / phase.reference.power_w.mean
    return Point(
        stretch(phase.reference_mhz, cap_mhz), busy.likely, busy.at_most, time_ratio, power_ratio * time_ratio
    )


def _carried(slowdown: float, from_stretch: float, to_stretch: float) -> float:
    """The slowdown at another cap, if time moves in step with the clock. It can move no faster."""
    return (1 + slowdown) * (1 + to_stretch) / (1 + from_stretch) - 1


def _checked(point: Point, points: Sequence[Point]) -> Point:
    """A point that is too good to lead to the next probe down was flattered by its signal."""
    lower = next((other for other in points if 1 + other.stretch >= WIDE_GAP * (1 + point.stretch)), None)
    if lower is None:
        return point
    return replace(point, at_most=max(point.at_most, _carried(lower.slowdown, lower.stretch, point.stretch)))


def fit(phase: Phase, pace: Pace | None) -> Curve:
    caps = sorted((cap for cap in phase.capped if cap < phase.reference_mhz), reverse=True)
    points = [measured_point(phase, cap_mhz, pace) for cap_mhz in caps]
    slack = _slack(phase.capped[caps[-1]] if caps else phase.reference, pace) if pace else 0.0
    return Curve(phase, pace, (NO_CAP, *(_checked(point, points) for point in points)), slack)


def _between(left: Point, right: Point, at_stretch: float) -> Point:
    share = (at_stretch - left.stretch) / (right.stretch - left.stretch)
    return Point(
        at_stretch,
        left.slowdown + share * (right.slowdown - left.slowdown),
        left.at_most + share * (right.at_most - left.at_most),
        left.time_ratio + share * (right.time_ratio - left.time_ratio),
        left.energy_ratio + share * (right.energy_ratio - left.energy_ratio),
    )


def lowest_chord(curve: Curve, at_stretch: float) -> float:
    """The slowdown at most, between measured caps.

    Run time is convex in the stretch, so every chord bounds it from above. Taking the lowest also discounts
    a window in which another node's cap held the job back.
    """
    left = [point for point in curve.points if point.stretch < at_stretch]
    right = curve.points[len(left) :]
    return min((_between(one, other, at_stretch).at_most for one in left for other in right), default=0.0)


def point_at(curve: Curve, terms: Terms, cap_mhz: int | None) -> Point:
    reference_mhz = curve.phase.reference_mhz
    at_stretch = stretch(reference_mhz, cap_mhz)
    if cap_mhz is None or at_stretch == 0:
        return NO_CAP
    left = [point for point in curve.points if point.stretch < at_stretch]
    if right := curve.points[len(left) :]:
        return replace(_between(left[-1], right[0], at_stretch), at_most=lowest_chord(curve, at_stretch))
    last = left[-1]
    power, time = expected_ratios(
        terms.profile, curve.phase.work_class, reference_mhz / (1 + last.stretch), cap_mhz
    )
    if curve.pace:
        keeps_up = (1 + at_stretch) / (1 + last.stretch) - 1 <= curve.slack
        at_most = last.at_most if keeps_up else math.inf
        return replace(
            last, stretch=at_stretch, at_most=at_most, energy_ratio=last.energy_ratio * power * time
        )
    return Point(
        at_stretch,
        (1 + last.slowdown) * time - 1,
        _carried(last.at_most, last.stretch, at_stretch),
        last.time_ratio * time,
        last.energy_ratio * power * time,
    )


def _cost(point: Point, curve: Curve, terms: Terms) -> float:
    gpu_w = curve.phase.reference.power_w.mean
    return (gpu_w * point.energy_ratio + terms.host_w * point.time_ratio) / (gpu_w + terms.host_w)


def cost(curve: Curve, terms: Terms, cap_mhz: int | None) -> float:
    """The energy of GPU and host for a fixed amount of work, as a share of that with no cap."""
    return _cost(point_at(curve, terms, cap_mhz), curve, terms)


def best_cap(curve: Curve, terms: Terms, allowance: float, most_stretch: float) -> int | None:
    """The cap of least energy among those whose slowdown, with its uncertainty, is within the allowance."""
    reference_mhz = curve.phase.reference_mhz
    lowest_mhz = max(floor_mhz(terms, curve.phase.work_class), reference_mhz / (1 + most_stretch))
    best, least_cost = None, 1 - WORTHWHILE
    for cap_mhz in reversed(terms.card.clocks_mhz):
        if not lowest_mhz <= cap_mhz < reference_mhz:
            continue
        point = point_at(curve, terms, cap_mhz)
        if point.at_most <= allowance and (this_cost := _cost(point, curve, terms)) < least_cost:
            best, least_cost = cap_mhz, this_cost
    return best
