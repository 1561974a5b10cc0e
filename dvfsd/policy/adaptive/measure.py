"""What one cap did to the work: windows under it, set against the work model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from dvfsd.policy.adaptive.evidence import Window
from dvfsd.policy.adaptive.regression import Vector, dot
from dvfsd.policy.adaptive.work_model import OUTLIER, WorkModel, amounts_of, energy_terms, job_time_s

STANDARD_ERRORS = 1.3  # Added to a slowdown before it is held against the budget: right 9 times in 10.
MOST_CORRELATION = 0.8  # Between neighbouring seconds. More than this is a change in the work, and no error.
WAIT_S = 0.15  # A GPU's wait for another may fall to either side of a window's edge.


class Measurement(Struct, frozen=True):
    cap_mhz: int
    safe_bound: float
    slowdown: float  # Time that the model could not price is taken to follow the clock.
    unpriced_share: float
    error: float  # From the references. It is shared by all caps, so pooling them does not shrink it.
    noise: float  # From these windows alone.
    spread: float  # Of the slowdown from second to second, which the mix of work adds to.
    saturated_share: float
    busy_share: float  # That the work would have had with no cap.
    power_ratio: float
    power_error: float  # This and the noise are shares of the ratio, and are split as the slowdown's are.
    power_noise: float


def window_slowdown(model: WorkModel, window: Window, safe_bound: float) -> float | None:
    """None for work unlike any in the references. No cap can speed work up, or slow it past the bound."""
    if model.time is None or not window.work.is_busy:
        return None
    time_s = window.work.busy_s / model.own_share
    if (work_s := model.time.fit.value(amounts_of(window, model.time.skips_dips))) <= 0:
        return None
    reach = OUTLIER * model.time.scatter / math.sqrt(time_s)
    slowdown = time_s / work_s - 1
    return slowdown if -reach <= slowdown <= safe_bound + reach else None


def measure_caps(model: WorkModel, windows: Iterable[Window]) -> list[Measurement]:
    """One measurement for each cap that had work, from the highest down."""
    by_cap: dict[int, list[Window]] = defaultdict(list)
    for window in windows:
        by_cap[window.cap_mhz or 0].append(window)
    return [
        _measure(model, cap_mhz, group)
        for cap_mhz, group in sorted(by_cap.items(), reverse=True)
        if model.safe_bound(cap_mhz) and any(each.work.is_busy for each in group)
    ]


def _measure(model: WorkModel, cap_mhz: int, windows: Sequence[Window]) -> Measurement:
    bound, works = model.safe_bound(cap_mhz), [window.work for window in windows]
    skips_dips = bool(model.time and model.time.skips_dips)
    work_s = rounding_s = 0.0  # The first is the time that the work would have taken with no cap.
    slowdowns: list[tuple[float, float]] = []  # Each with the part of that time which it vouches for.
    priced = amounts = [0.0] * len(model.mix)
    for window, work in zip(windows, works, strict=True):
        own_s = work.busy_s / model.own_share
        window_s = own_s / (1 + bound)
        if (slowdown := window_slowdown(model, window, bound)) is not None:
            share = work.signal_share * (1 - work.dip_share * skips_dips)
            part_s = share * own_s / (1 + slowdown)
            window_s = part_s + (1 - share) * window_s
            priced = _added(priced, amounts_of(window, skips_dips), share)
            slowdowns.append((slowdown, part_s))
            rounding_s += part_s * work.rounding
        if model.mix:
            amounts = _added(amounts, work.amounts or model.mix, 1.0 if work.amounts else window_s)
        work_s += window_s
    priced_s, error, noise, spread = sum(part_s for _, part_s in slowdowns), 0.0, 0.0, 0.0
    if model.time and priced_s:
        error = math.hypot(model.time.fit.error(priced), rounding_s, model.own_share_error * work_s) / work_s
        spread, lasting = _spread(slowdowns)
        noise = max(model.time.scatter * math.sqrt(priced_s) / work_s, spread * math.sqrt(lasting / work_s))
    unpriced = max(1 - priced_s / work_s, 0.0)
    seconds, energy_j = sum(work.seconds for work in works), sum(work.energy_j for work in works)
    busy_s, time_s = sum(work.busy_s for work in works), sum(job_time_s(e, model.own_share) for e in windows)
    terms, uncapped_s = energy_terms(work_s, seconds - time_s, amounts, model.mix), seconds - time_s + work_s
    baseline_j = max(model.energy.value(terms), energy_j / 4)
    return Measurement(
        cap_mhz=cap_mhz,
        safe_bound=bound,
        slowdown=min(max(max(busy_s, time_s - WAIT_S) / work_s - 1, 0.0), bound),
        unpriced_share=unpriced,
        error=error,
        noise=noise,
        spread=max(spread, bound * math.sqrt(unpriced * (1 - unpriced))),
        saturated_share=sum(work.busy_s * work.saturated_share for work in works) / busy_s,
        busy_share=work_s / uncapped_s,
        power_ratio=energy_j / seconds / (baseline_j / uncapped_s),
        power_error=model.energy.error(terms) / baseline_j,
        power_noise=model.power_scatter_w * math.sqrt(seconds) / baseline_j,
    )


def _spread(weighted: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The standard deviation, and how many values in a row count as one because they err alike."""
    total = sum(weight for _, weight in weighted)
    mean = sum(value * weight for value, weight in weighted) / total
    misses = [(value - mean) * math.sqrt(weight / total) for value, weight in weighted]
    variance = dot(misses, misses)
    correlation = min(max(dot(misses, misses[1:]) / variance, 0.0), MOST_CORRELATION) if variance else 0.0
    return math.sqrt(variance), (1 + correlation) / (1 - correlation)


def _added(total: Vector, amounts: Vector, weight: float) -> list[float]:
    return [each + weight * amount for each, amount in zip(total, amounts, strict=True)]
