"""What `control` might save on a GPU that is only observed, going by the cap that its profile suggests.

`control` is the mode in which dvfsd sets caps, while in `observe` it only reads. The profile holds the curves
expected of the card's model, and a `Curve` applies them to this work. A GPU's terms are the settings in force
for it. The slowdown budget has one of two measures: the GPU's busy time, or the job's run time.
"""

import math

from msgspec.structs import replace

from dvfsd.config.records import Mode, PolicyName, SlowdownOf, WorkClass
from dvfsd.estimate.curve import Curve, Impact
from dvfsd.estimate.model import Model
from dvfsd.estimate.rows import total
from dvfsd.policy.choose import Feasible, choose, floor_mhz
from dvfsd.policy.fixed import fixed_cap_mhz
from dvfsd.policy.idle import idle_cap_mhz
from dvfsd.policy.latency.energy import forecast_saving
from dvfsd.policy.obstacles import obstacle
from dvfsd.policy.records import Prediction, Terms
from dvfsd.policy.tracked import Tracked

# The predicted range reaches this factor to either side of the likely saving. Single jobs lie further out,
# but the mixed jobs of a node seldom do.
RANGE = 1.4
# In an hour, `control` makes this share of the best cap's saving. The rest goes to its safety margins, and to
# the moments in which it lifts the cap to measure the work.
REALISED = 0.95
ALWAYS_BUSY = 0.99  # Above this busy share, a budget of run time allows hardly any more delay.


class _AsIfMeasured(Curve):
    """The curve that `control` would measure, down to the profile's minimum, if the profile is right."""

    def __init__(self, curve: Curve, slowdown_of: SlowdownOf, lowest_mhz: int) -> None:
        super().__init__(curve.model, curve.amounts, slowdown_of, curve.heat)
        # A utilization.memory that is stuck at 100 can hide slowdown. No cap has been tried to see where it
        # comes unstuck, so it is taken to stay at 100 down to the lowest cap.
        self.saturated_until = curve.model.stretch(lowest_mhz)

    def _impact(self, cap_mhz: int | None) -> Impact:
        # The margin is for the estimate's uncertainty, which measuring is taken to remove.
        return replace(super()._impact(cap_mhz), margin=0.0)


class Forecaster:
    """Predicts one GPU's saving. It chooses a cap again only for a new model, opaque share or terms."""

    def __init__(self) -> None:
        self._inputs: object = None
        self._savings = (0.0, 0.0)  # Under a budget of busy time, and under one of run time.

    def predict(self, gpu: Tracked) -> Prediction | None:
        """The predicted saving, or None unless the GPU is only observed or its job is opted out."""
        terms, latest, curve = gpu.terms, gpu.watch.latest, gpu.estimator.curve
        if terms.untuned_by_choice:
            terms = replace(terms, hold="")  # Predict as if nothing kept the job at full speed.
        elif terms.mode is not Mode.OBSERVE:
            return None
        if (unbudgeted := _saving_in_any_measure(gpu, terms)) is not None:
            by_busy_time = by_run_time = max(unbudgeted, 0.0)
        else:
            # Work that is too brief to measure makes the mix opaque for a while, and brings no new model.
            if self._inputs != (inputs := (curve.model, round(curve.shares.opaque, 1), terms)):
                self._inputs, self._savings = inputs, _adaptive_savings(gpu, terms)
            by_busy_time, by_run_time = self._savings
        saving = by_run_time if terms.slowdown_of is SlowdownOf.RUN_TIME else by_busy_time
        low, high = saving_range(saving)
        trusted = not latest.doubt and latest.busy_share is not None
        return Prediction(
            low_share=low,
            likely_share=saving,
            high_share=high,
            signal_share=1 - curve.shares.opaque if trusted else 0.0,
            scatter=curve.model.time.scatter if curve.shares.opaque < 1 else None,
            busy_time_share=by_busy_time,
            run_time_share=by_run_time,
        )


def saving_range(likely_share: float) -> tuple[float, float]:
    return likely_share / RANGE, min(likely_share * RANGE, 1.0)


def _saving_in_any_measure(gpu: Tracked, terms: Terms) -> float | None:
    """The saving where it is the same under a budget of busy time and one of run time.

    It is None if the budget would decide the cap, since the measure then matters.
    """
    latest, curve = gpu.watch.latest, gpu.estimator.curve
    if obstacle(terms, gpu.watch) or not latest.sm_mhz:
        return 0.0
    if terms.serving:
        return REALISED * forecast_saving(curve, terms, terms.serving.used)
    if latest.work_class is WorkClass.IDLE and (cap_mhz := idle_cap_mhz(gpu, terms)):
        return 1 - curve.watts(cap_mhz).idle / curve.watts(None).idle
    if terms.policy is PolicyName.FIXED:
        return (
            0.0 if latest.work_class is WorkClass.IDLE else 1 - curve.energy_ratio(fixed_cap_mhz(gpu, terms))
        )
    return None if curve.model.has_work else 0.0


def _adaptive_savings(gpu: Tracked, terms: Terms) -> tuple[float, float]:
    """The saving under a budget of busy time, and that under one of run time."""
    by_busy_time = _adaptive_saving(gpu, terms, SlowdownOf.BUSY_TIME)
    # Latency-sensitive work is always held to its busy time. For work that never pauses, the two are one.
    if terms.latency_sensitive or _never_pauses(gpu.estimator.model):
        return by_busy_time, by_busy_time
    return by_busy_time, _adaptive_saving(gpu, terms, SlowdownOf.RUN_TIME)


def _never_pauses(model: Model) -> bool:
    whole = total(row for row in model.rows if row.shows_power)  # The first window began before the work.
    return whole.busy_s >= ALWAYS_BUSY * whole.seconds


def _adaptive_saving(gpu: Tracked, terms: Terms, slowdown_of: SlowdownOf) -> float:
    budget, lowest_mhz = terms.slowdown_budget, floor_mhz(terms, gpu.watch.classes)
    curve = _AsIfMeasured(gpu.estimator.curve, slowdown_of, lowest_mhz)
    # `control` gives latency-sensitive work, and work that no counter measures, only a cap that would keep
    # the budget even if the work followed the clock in full.
    is_bounded = terms.latency_sensitive or curve.is_opaque
    cap_mhz = choose(curve, terms, Feasible(lowest_mhz, budget, budget if is_bounded else math.inf))
    return REALISED * max(1 - curve.energy_ratio(cap_mhz), 0.0)
