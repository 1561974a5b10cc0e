"""What `control` might save on a GPU that is only observed.

Nothing is measured without changing a clock, so the answer is a range around the profile's curves.
"""

from dvfsd.policy.clocks import floor_mhz
from dvfsd.policy.expected import expected_ratios, pays_for_host
from dvfsd.policy.fixed import fixed_clock_mhz
from dvfsd.policy.idle import IDLE_S, idle_cap_mhz
from dvfsd.policy.obstacles import obstacle
from dvfsd.policy.watch import SILENT_S, Watch
from dvfsd.records import PolicyName, Prediction, Terms, WorkClass

# A profile's curve is the middle of many programs, whose savings lie this far to either side of it.
LOW_SHARE_OF_CURVE = 0.5
HIGH_SHARE_OF_CURVE = 1.2
# At best, the time that memory or a link is busy does not slow at all. At worst, half of it does.
WORST_SPARED = 0.5


def _adaptive_saving(terms: Terms, watch: Watch, held_mhz: int, spared_share: float) -> float:
    """The saving at the budget, if all but a share of the work's time slows in step with the clock."""
    work_class, sensitivity = watch.latest.work_class, 1 - spared_share
    most_stretch = max(0.0, held_mhz / floor_mhz(terms, work_class) - 1)
    stretch = min(terms.slowdown_budget / sensitivity, most_stretch) if sensitivity else most_stretch
    power_ratio, _ = expected_ratios(terms.profile, work_class, held_mhz, held_mhz / (1 + stretch))
    time_ratio = 1 + stretch * sensitivity
    worth_it = pays_for_host(terms, watch.latest.power_w or 0.0, power_ratio, time_ratio)
    return max(0.0, 1 - power_ratio * time_ratio) if worth_it else 0.0


def _spared_share(terms: Terms, watch: Watch, has_signal: bool) -> float:
    latest = watch.latest
    if not has_signal or terms.latency_sensitive:
        return 0.0
    if latest.work_class is WorkClass.COMMUNICATION:
        return 1.0
    return min((latest.util_mem_pct or 0.0) / 100 / (latest.busy_share or 1.0), 1.0)


def _savings(terms: Terms, watch: Watch, has_signal: bool) -> list[float]:
    work_class, held_mhz = watch.latest.work_class, watch.latest.sm_mhz
    if not held_mhz or obstacle(terms, watch):
        return [0.0]
    wanted_mhz: float | None
    if work_class is WorkClass.IDLE:
        wanted_mhz = idle_cap_mhz(terms, held_mhz) if watch.latest.jobs and watch.idle_s >= IDLE_S else None
    elif terms.policy is PolicyName.FIXED:
        wanted_mhz = fixed_clock_mhz(terms, work_class, held_mhz)
    else:
        spared = _spared_share(terms, watch, has_signal)
        return [_adaptive_saving(terms, watch, held_mhz, share) for share in (WORST_SPARED * spared, spared)]
    power_ratio, time_ratio = expected_ratios(terms.profile, work_class, held_mhz, wanted_mhz or held_mhz)
    return [max(0.0, 1 - power_ratio * time_ratio)]


def predict(terms: Terms, watch: Watch) -> Prediction:
    has_signal = watch.latest.end_s - watch.progress_s <= SILENT_S
    savings = _savings(terms, watch, has_signal)
    low, high = min(savings) * LOW_SHARE_OF_CURVE, min(max(savings) * HIGH_SHARE_OF_CURVE, 1.0)
    return Prediction(low, (low + high) / 2, high, has_signal)
