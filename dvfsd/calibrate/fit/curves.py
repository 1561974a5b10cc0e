"""From a sweep of one card to each class's curve and clocks.

A sweep runs several workloads at a range of clocks. A curve gives power and time at each clock, relative to
the top clock. A class is a kind of work, such as compute or memory, and its curve pools its workloads'.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import geometric_mean

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.calibrate.fit.cleaning import clean_curve
from dvfsd.calibrate.sweep.rows import DroppedRun, SweepRow
from dvfsd.config.curves import point_at
from dvfsd.config.records import CurvePoint, WorkClass

Curve = tuple[CurvePoint, ...]

# Work is classed by its slowdown at this share of the top clock, near which its energy is usually least.
CLASSIFY_AT_SHARE = 0.7
COMPUTE_BOUND = 0.6  # Work counts as compute if at least this share of its time follows the clock.
MEMORY_BOUND = 0.25  # Work may count as memory if at most this share of its time follows the clock.
MEMORY_TRAFFIC = 0.5  # Work that uses less than this share of peak bandwidth is not waiting for memory.
FLAT_ENERGY = 0.0025  # A lower clock that saves less than this share is not worth its slowdown.
# The fixed policy's clock slows a typical workload by this share, which is the default budget.
FIXED_SLOWDOWN = 0.05
KNEE_SLOPE = 0.5  # Idle power has levelled off where it falls less than half as steeply as on average.


class ClassFit(Struct, frozen=True):
    curve: Curve
    min_mhz: int  # The lowest clock worth setting, since a lower one would save next to nothing more.
    fixed_mhz: int | None  # The clock that the fixed policy sets, or None for full speed.
    workloads: int = 0  # The number of workloads that were measured.


class Fit(Struct, frozen=True):
    classes: dict[WorkClass, ClassFit]
    skipped: tuple[str, ...]  # Workloads with too few believable runs.
    dropped: tuple[DroppedRun, ...]


def fit_sweep(rows: Iterable[SweepRow]) -> Fit:
    runs = defaultdict(list)
    for row in rows:
        runs[row.source.casefold(), row.workload.casefold()].append(row)
    curves, skipped, dropped = defaultdict(list), [], []

    def drop(row: SweepRow, reason: str) -> None:
        dropped.append(DroppedRun(row.card, row.workload, row.sm_mhz, reason))

    fitted = []
    for workload in runs.values():
        if curve := clean_curve(workload, drop):
            work_classes = _classes(workload, curve)
            fitted.append((workload, curve, work_classes[0]))
            for work_class in work_classes:
                curves[work_class].append(curve)
        else:
            skipped.append(workload[0].workload)
    classes = {each: _fit_workloads(each, curves[each]) for each in WorkClass if curves[each]}
    for workload, curve, work_class in fitted:
        if curve[-1].sm_mhz < classes[work_class].curve[0].sm_mhz:
            for point in curve:
                run = replace(workload[0], sm_mhz=point.sm_mhz)
                drop(run, f"the workload's clocks are all below those of the other {work_class.value} work")
    return Fit(classes, tuple(skipped), tuple(dropped))


def _fit_workloads(work_class: WorkClass, curves: Sequence[Curve]) -> ClassFit:
    """Choose the clocks from the pooled curve, and only then limit its savings to the measured ones."""
    fit = fit_class(work_class, pool(curves), len(curves))
    return replace(fit, curve=_within_measured(fit.curve, curves))


def fit_class(work_class: WorkClass, curve: Curve, workloads: int = 0) -> ClassFit:
    if work_class is WorkClass.IDLE:
        knee_mhz = _knee_mhz(curve)
        timeless = tuple(CurvePoint(point.sm_mhz, point.relative_power, 1.0) for point in curve)
        return ClassFit(timeless, knee_mhz, knee_mhz, workloads)
    min_mhz = _least_energy_mhz(curve)
    fixed_mhz = None if work_class is WorkClass.UNKNOWN else _fixed_mhz(curve, min_mhz)
    return ClassFit(curve, min_mhz, fixed_mhz, workloads)


def saving(point: CurvePoint) -> float:
    return 1 - point.relative_power * point.relative_time


def pool(curves: Sequence[Curve]) -> Curve:
    """Combine several workloads' curves into a typical one.

    Each step down in clock averages the workloads that span it, so their ranges may differ.
    """
    clocks = sorted({point.sm_mhz for curve in curves for point in curve}, reverse=True)
    points = [CurvePoint(clocks[0], 1.0, 1.0)]
    for high_mhz, low_mhz in pairwise(clocks):
        spanning = (curve for curve in curves if curve[0].sm_mhz <= low_mhz and high_mhz <= curve[-1].sm_mhz)
        steps = [(point_at(curve, low_mhz), point_at(curve, high_mhz)) for curve in spanning]
        if not steps:
            break
        power = geometric_mean(low.relative_power / high.relative_power for low, high in steps)
        time = geometric_mean(low.relative_time / high.relative_time for low, high in steps)
        points.append(CurvePoint(low_mhz, points[-1].relative_power * power, points[-1].relative_time * time))
    return tuple(reversed(points))


def _within_measured(pooled: Curve, curves: Sequence[Curve]) -> Curve:
    """Cut each point's saving to the most that any workload saved at or above that clock.

    Power falls most steeply just below a workload's own top clock. Where a power limit gives each workload
    a different top, pooling strings those steep parts together, which no one workload can do.
    """
    points, most_saved = [], 0.0
    for point in reversed(pooled):
        most_saved = max(most_saved, *(saving(point_at(curve, point.sm_mhz)) for curve in curves))
        power = max(point.relative_power, (1 - most_saved) / point.relative_time)
        points.append(replace(point, relative_power=power))
    return tuple(reversed(points))


def _classes(runs: Sequence[SweepRow], curve: Curve) -> list[WorkClass]:
    """The classes whose curves this workload counts towards, with its own class first.

    Work of unknown class may well follow the clock, so `unknown` learns from `compute` too.
    """
    # A workload may declare its class in its name, as in "memory/stream".
    declared, slash, _ = runs[0].workload.lower().partition("/")
    known = slash and declared in {work_class.value for work_class in WorkClass}
    work_class = WorkClass(declared) if known else _class_from_behaviour(runs, curve)
    return [work_class, WorkClass.UNKNOWN] if work_class is WorkClass.COMPUTE else [work_class]


def _class_from_behaviour(runs: Sequence[SweepRow], curve: Curve) -> WorkClass:
    top_mhz = curve[-1].sm_mhz
    lowered = point_at(curve, max(curve[0].sm_mhz, round(CLASSIFY_AT_SHARE * top_mhz)))
    # This is the share of its time that follows the clock: 1 if it slowed as much as the clock did.
    clock_bound = (lowered.relative_time - 1) / (top_mhz / lowered.sm_mhz - 1)
    if clock_bound >= COMPUTE_BOUND:
        return WorkClass.COMPUTE
    traffic = [run.dram_util for run in runs if run.dram_util is not None]
    if clock_bound <= MEMORY_BOUND and (not traffic or max(traffic) >= MEMORY_TRAFFIC):
        return WorkClass.MEMORY
    return WorkClass.UNKNOWN


def _least_energy_mhz(curve: Curve) -> int:
    best = max(map(saving, curve))
    return max(point.sm_mhz for point in curve if saving(point) >= best - FLAT_ENERGY)


def _fixed_mhz(curve: Curve, min_mhz: int) -> int | None:
    points = (point_at(curve, mhz) for mhz in range(min_mhz, curve[-1].sm_mhz + 1))
    lowest = next(point for point in points if point.relative_time <= 1 + FIXED_SLOWDOWN)
    return lowest.sm_mhz if saving(lowest) > FLAT_ENERGY else None


def _knee_mhz(curve: Curve) -> int:
    """The clock at which idle power levels off.

    Below it the voltage has stopped falling, and a lower cap would only slow the start of new work.
    """
    # Power less a line of this slope is least where the curve becomes flatter than the line.
    slope = KNEE_SLOPE * (1 - curve[0].relative_power) / (curve[-1].sm_mhz - curve[0].sm_mhz)
    return min(reversed(curve), key=lambda point: point.relative_power - slope * point.sm_mhz).sm_mhz
