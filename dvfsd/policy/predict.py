"""What `control` might save on a GPU that is only observed.

Nothing is measured without changing a clock, so the answer is a range around the profile's curves.
"""

from dvfsd.policy.clocks import floor_mhz
from dvfsd.policy.fixed import fixed_clock_mhz
from dvfsd.policy.idle import IDLE_S, idle_cap_mhz
from dvfsd.policy.model import expected_ratios
from dvfsd.policy.watch import SILENT_S, Watch
from dvfsd.records import Lever, PolicyName, Prediction, Terms, WorkClass

# A profile's curve is the middle of many programs, whose savings lie this far to either side of it.
LOW_SHARE_OF_CURVE = 0.5
HIGH_SHARE_OF_CURVE = 1.3


def _saving(
    terms: Terms, work_class: WorkClass, from_mhz: int, to_mhz: float, slowdown: float | None
) -> float:
    """The saving at a clock, given this slowdown or else the profile's own."""
    power_ratio, time_ratio = expected_ratios(terms.profile, work_class, from_mhz, to_mhz)
    return max(0.0, 1 - power_ratio * (time_ratio if slowdown is None else 1 + slowdown))


def _adaptive_savings(terms: Terms, watch: Watch, held_mhz: int, has_signal: bool) -> tuple[float, float]:
    """At worst the work slows in step with the clock. At best it slows only while memory is not busy."""
    latest, budget = watch.latest, terms.slowdown_budget
    work_class = latest.work_class
    most_stretch = max(0.0, held_mhz / floor_mhz(terms, work_class) - 1)
    safe_stretch = best_stretch = min(budget, most_stretch)
    sensitivity = 1.0
    if has_signal and not terms.latency_sensitive:
        memory_share = (latest.util_mem_pct or 0.0) / 100 / (latest.busy_share or 1.0)
        sensitivity = 0.0 if work_class is WorkClass.COMMUNICATION else max(0.0, 1 - memory_share)
        best_stretch = min(budget / sensitivity, most_stretch) if sensitivity else most_stretch
    worst = _saving(terms, work_class, held_mhz, held_mhz / (1 + safe_stretch), safe_stretch)
    best = _saving(terms, work_class, held_mhz, held_mhz / (1 + best_stretch), best_stretch * sensitivity)
    return worst, max(worst, best)


def _savings(terms: Terms, watch: Watch, has_signal: bool) -> tuple[float, float]:
    work_class, held_mhz = watch.latest.work_class, watch.latest.sm_mhz
    fixed = terms.policy is PolicyName.FIXED
    if (
        not held_mhz
        or terms.hold
        or terms.lever is Lever.NONE
        or (terms.lever is Lever.POWER_LIMIT and not fixed)
    ):
        return 0.0, 0.0
    wanted_mhz: float | None
    if work_class is WorkClass.IDLE:
        wanted_mhz = idle_cap_mhz(terms, held_mhz) if watch.latest.jobs and watch.idle_s >= IDLE_S else None
    elif fixed:
        wanted_mhz = fixed_clock_mhz(terms, work_class, held_mhz)
    else:
        return _adaptive_savings(terms, watch, held_mhz, has_signal)
    saving = _saving(terms, work_class, held_mhz, wanted_mhz or held_mhz, None)
    return saving, saving


def predict(terms: Terms, watch: Watch) -> Prediction:
    has_signal = watch.latest.end_s - watch.progress_s <= SILENT_S
    worst, best = _savings(terms, watch, has_signal)
    return Prediction(worst * LOW_SHARE_OF_CURVE, min(best * HIGH_SHARE_OF_CURVE, 1.0), has_signal)
