"""From one workload's noisy runs to a curve that a real GPU could have.

A curve gives power and time at each clock. The runs at one clock are reduced to their median. Points that
contradict the others are dropped, and so is a top that a power limit flattened. The rest is smoothed, and
made monotonic.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean, geometric_mean, linear_regression, median

from dvfsd.calibrate.sweep.rows import SweepRow
from dvfsd.config.records import CurvePoint

MIN_CLOCKS = 3  # A curve needs this many clocks to show where the energy is least.
CLOCK_STEP_MHZ = 5  # No card has finer steps, so clocks that were read back within one are repeats.
MAX_CONTRADICTION = 1.10  # If two runs contradict each other by more than this factor, one is faulty.
POWER_EXPONENT = 3  # Power grows with the clock and the square of a voltage that rises no faster than it.
# Points closer than this share of the top clock are smoothed together. That averages a dense sweep, and
# leaves the knee of a coarse one.
SMOOTHING_SHARE = 0.02
PLATEAU_SPREAD = 0.02  # Runs whose power and time agree this closely ran at the same clock.
PLATEAU_WIDTH = 0.05  # A plateau spans at least this share of the clock, since nearby runs always agree.


def clean_curve(
    rows: Sequence[SweepRow], drop: Callable[[SweepRow, str], None] = lambda row, reason: None
) -> tuple[CurvePoint, ...]:
    """Power and time relative to the highest clock; empty if too few runs can be believed.

    `drop` is given each run that has no part in the curve, and why.
    """
    mem_mhz = _usual_memory_clock(rows)
    believed = _without_faults(_medians([row for row in rows if row.mem_mhz in (None, mem_mhz)]))
    points = _without_throttled_top(believed)
    believed_steps, kept_steps = ({_step(point.sm_mhz) for point in each} for each in (believed, points))
    for row in rows:
        if row.mem_mhz not in (None, mem_mhz):
            drop(row, f"the memory clock is not the usual {mem_mhz} MHz")
        elif _step(row.sm_mhz) not in believed_steps:
            drop(row, f"the power or the time contradicts other runs by over {MAX_CONTRADICTION - 1:.0%}")
        elif _step(row.sm_mhz) not in kept_steps:
            drop(row, f"nothing changed above {points[-1].sm_mhz} MHz, as under a power limit")
        elif len(points) < MIN_CLOCKS:
            drop(row, f"the workload has believable runs at fewer than {MIN_CLOCKS} clocks")
    if len(points) < MIN_CLOCKS:
        return ()
    clocks = [point.sm_mhz for point in points]
    power = _ascending(_smoothed(clocks, [math.log(point.relative_power) for point in points]))
    speed = _ascending(_smoothed(clocks, [-math.log(point.relative_time) for point in points]))
    return tuple(
        CurvePoint(mhz, math.exp(log_power - power[-1]), math.exp(speed[-1] - log_speed))
        for mhz, log_power, log_speed in zip(clocks, power, speed, strict=True)
    )


def _usual_memory_clock(rows: Sequence[SweepRow]) -> int | None:
    """The commonest memory clock. Only its runs are fitted, since dvfsd never changes it under work."""
    uses = Counter(row.mem_mhz for row in rows if row.mem_mhz)
    return max(uses, key=lambda mhz: (uses[mhz], mhz), default=None)


def _step(sm_mhz: int) -> int:
    return round(sm_mhz / CLOCK_STEP_MHZ)


def _medians(rows: Sequence[SweepRow]) -> list[CurvePoint]:
    """One point for each clock, with the median of its runs. The points are still in watts and seconds."""
    repeats = defaultdict(list)
    for row in rows:
        repeats[_step(row.sm_mhz)].append(row)
    return [
        CurvePoint(
            max(r.sm_mhz for r in runs), median(r.power_w for r in runs), median(r.time_s for r in runs)
        )
        for _, runs in sorted(repeats.items())
    ]


def _possible(low: CurvePoint, high: CurvePoint) -> bool:
    """Whether the higher clock draws more power and takes less time, by no more than clocks can explain."""
    clock_ratio = high.sm_mhz / low.sm_mhz
    return (
        1 / MAX_CONTRADICTION
        <= high.relative_power / low.relative_power
        <= MAX_CONTRADICTION * clock_ratio**POWER_EXPONENT
        and 1 / MAX_CONTRADICTION <= low.relative_time / high.relative_time <= MAX_CONTRADICTION * clock_ratio
    )


def _without_faults(points: Sequence[CurvePoint]) -> list[CurvePoint]:
    """Drop the point that contradicts most others, until none does."""
    conflicts: dict[CurvePoint, set[CurvePoint]] = {point: set() for point in points}
    for low, high in combinations(points, 2):
        if not _possible(low, high):
            conflicts[low].add(high)
            conflicts[high].add(low)
    usual = geometric_mean(map(_energy, points))
    while any(conflicts.values()):
        # When two only contradict each other, the one with the stranger energy goes.
        worst = max(
            conflicts, key=lambda point: (len(conflicts[point]), abs(math.log(_energy(point) / usual)))
        )
        for other in conflicts.pop(worst):
            conflicts[other].remove(worst)
    return list(conflicts)


def _without_throttled_top(points: list[CurvePoint]) -> list[CurvePoint]:
    """Drop the plateau at the top of a sweep, where a power limit kept the card below the clock asked for."""
    top, edge = points[-1], len(points) - 1
    while edge and _alike(points[edge - 1], top):
        edge -= 1
    if not edge or points[edge].sm_mhz > (1 - PLATEAU_WIDTH) * top.sm_mhz:
        return points
    below, limit = points[edge - 1 : edge + 1]
    # If power is flat for another reason, it is also flat below the plateau. If a limit made the plateau,
    # power below it falls at least as fast as the clock.
    steep = below.relative_power / limit.relative_power <= below.sm_mhz / limit.sm_mhz
    return points[: edge + 1] if steep and below.relative_time > limit.relative_time else points


def _alike(one: CurvePoint, other: CurvePoint) -> bool:
    return all(
        math.isclose(*pair, rel_tol=PLATEAU_SPREAD)
        for pair in ((one.relative_power, other.relative_power), (one.relative_time, other.relative_time))
    )


def _energy(point: CurvePoint) -> float:
    return point.relative_power * point.relative_time


def _smoothed(clocks: Sequence[int], values: Sequence[float]) -> list[float]:
    """Replace each value by the line through its neighbours, which unlike a mean is not skewed by a gap."""
    smoothed = []
    for mhz, value in zip(clocks, values, strict=True):
        near = [n for n, other in enumerate(clocks) if abs(other - mhz) < SMOOTHING_SHARE * clocks[-1]]
        offsets_mhz, heights = [clocks[n] - mhz for n in near], [values[n] for n in near]
        smoothed.append(linear_regression(offsets_mhz, heights).intercept if len(near) > 1 else value)
    return smoothed


def _ascending(values: Sequence[float]) -> list[float]:
    """The nearest sequence that never falls (isotonic regression). SciPy is too large a dependency for it."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [fmean(pool) for pool in pools for _ in pool]
