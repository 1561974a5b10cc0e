"""What one cap did to the work: windows under it, set against the work model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from dvfsd.policy.adaptive.evidence import LATEST, Window
from dvfsd.policy.adaptive.regression import dot, totals_of
from dvfsd.policy.adaptive.work_model import (
    OUTLIER,
    WorkModel,
    amounts_of,
    energy_terms,
    job_time_s,
    saturated_share,
)
from dvfsd.sampler.work import DIP

STANDARD_ERRORS = 1.3  # Added to a slowdown before it is held against the budget: right 9 times in 10.
MOST_CORRELATION = 0.8  # Between neighbouring seconds. More than this is a change in the work, and no error.
SURPRISE = 0.04  # Windows that are slowed this much more than is allowed show new work.
UNPRICED_SPREAD = 0.5  # A few seconds may meet only work that has no price, and so say little of the rest.
WAIT_S = 0.15  # A GPU's wait for another may fall to either side of a window's edge.


class Estimate(NamedTuple):
    value: float
    error: float  # From the references. It is shared by all caps, so pooling them does not shrink it.
    noise: float  # From the capped windows alone.

    @property
    def upper_bound(self) -> float:
        return self.value + STANDARD_ERRORS * math.hypot(self.error, self.noise)


class Measurement(Struct, frozen=True):
    cap_mhz: int
    safe_bound: float
    slowdown: Estimate  # Time that the model could not price is taken to follow the clock.
    power: float  # The energy over the baseline's, less the part of that which the slowdown explains.
    unpriced_share: float
    saturated_share: float


def window_slowdown(model: WorkModel, window: Window) -> float | None:
    """None for work unlike any in the references. No cap can speed work up, or slow it past the bound."""
    if model.time is None or not window.work.is_busy:
        return None
    time_s = window.work.busy_s / model.own_share
    if (work_s := model.time.value(amounts_of(window, model.skips_dips))) <= 0:
        return None
    reach = OUTLIER * model.time.scatter / math.sqrt(time_s)
    slowdown = time_s / work_s - 1
    return slowdown if -reach <= slowdown <= model.worst_bound(window.cap_mhz) + reach else None


def measure_caps(model: WorkModel, windows: Iterable[Window]) -> list[Measurement]:
    """One measurement for each cap that had work."""
    by_cap: dict[int, list[Window]] = defaultdict(list)
    for window in windows:
        by_cap[window.cap_mhz or 0].append(window)
    return [
        _measure(model, cap_mhz, group)
        for cap_mhz, group in by_cap.items()
        if model.safe_bound(cap_mhz) and any(each.work.is_busy for each in group)
    ]


def _measure(model: WorkModel, cap_mhz: int, windows: Sequence[Window]) -> Measurement:
    bound = model.safe_bound(cap_mhz)
    work_s = rounding_s = 0.0  # The first is the time that the work would have taken with no cap.
    slowdowns: list[tuple[float, float]] = []  # Each with the part of that time which it vouches for.
    priced, energy = [], []  # Each window's terms in the two fits.
    for window, work in ((each, each.work) for each in windows):
        own_s = work.busy_s / model.own_share
        window_s = own_s / (1 + bound)
        if (slowdown := window_slowdown(model, window)) is not None:
            share = work.signal_share * (1 - work.dip_share * model.skips_dips)
            part_s = share * own_s / (1 + slowdown)
            window_s = part_s + (1 - share) * window_s
            priced.append([share * amount for amount in amounts_of(window, model.skips_dips)])
            slowdowns.append((slowdown, part_s))
            rounding_s += part_s * work.rounding
        idle_s = work.seconds - job_time_s(window, model.own_share)
        energy.append(energy_terms(window_s, idle_s, work.amounts, model.mix))
        work_s += window_s
    busy_s = sum(window.work.busy_s for window in windows)
    time_s = sum(job_time_s(window, model.own_share) for window in windows)
    slowdown = min(max(max(busy_s, time_s - WAIT_S) / work_s - 1, 0.0), model.worst_bound(cap_mhz))
    priced_s = sum(part_s for _, part_s in slowdowns)
    unpriced, error, noise = max(1 - priced_s / work_s, 0.0), 0.0, 0.0
    if model.time and priced_s:
        # The nearer a slowdown comes to the depth of a dip, the more of it passes for one.
        mistaken = model.skips_dips * unpriced * slowdown**2 / DIP
        error = math.hypot(model.time.error(totals_of(priced)) / work_s, rounding_s / work_s, mistaken)
        spread, lasting = _spread(slowdowns)
        noise = max(model.time.scatter * math.sqrt(priced_s) / work_s, spread * math.sqrt(lasting / work_s))
    if model.time:
        noise = math.hypot(noise, UNPRICED_SPREAD * unpriced * bound / math.sqrt(work_s))
    energy_j = sum(window.work.energy_j for window in windows)
    power = energy_j / max(model.energy.value(totals_of(energy)), energy_j / 4) * work_s / time_s
    return Measurement(
        cap_mhz, bound, Estimate(slowdown, error, noise), power, unpriced, saturated_share(windows)
    )


def is_surprise(model: WorkModel, windows: Sequence[Window], usual: float) -> bool:
    """Whether the latest windows were all slowed far more than is usual, by this GPU's own cap."""
    slowdowns = [window_slowdown(model, window) for window in windows[-LATEST:]]
    scatter = model.time.scatter if model.time else 0.0
    most = (1 + usual + max(SURPRISE, OUTLIER * scatter)) / model.own_share - 1
    return sum(each is not None and each > most for each in slowdowns) == LATEST


def _spread(weighted: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The standard deviation, and how many values in a row count as one because they err alike."""
    total = sum(weight for _, weight in weighted)
    mean = sum(value * weight for value, weight in weighted) / total
    misses = [(value - mean) * math.sqrt(weight / total) for value, weight in weighted]
    variance = dot(misses, misses)
    correlation = min(max(dot(misses, misses[1:]) / variance, 0.0), MOST_CORRELATION) if variance else 0.0
    return math.sqrt(variance), (1 + correlation) / (1 - correlation)
