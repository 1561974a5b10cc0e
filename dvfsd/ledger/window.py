"""What one observation adds to the ledger's sums. Its window is the time between two polls of one GPU.

Delay is the time that caps added, and the baseline is the energy that the same work would have used with no
cap. The terms are the settings in force for a GPU. Time is tuned if dvfsd chose the clock in it.
"""

import math

from msgspec.structs import replace

from dvfsd.config.records import Mode, SlowdownOf
from dvfsd.estimate.records import Effect
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.jobs.records import Job
from dvfsd.ledger.records import Totals
from dvfsd.policy.records import Estimate, Prediction, Terms
from dvfsd.sampler.records import Observation

# Utilization lags the work by up to a second, so a GPU can look busy this long after its job has gone.
JOB_TAIL_S = 2.0


class RunTime:
    """Counts one GPU's time as run time of its jobs.

    A GPU that a job holds and never uses would dilute the job's slowdown. So the time before the first work
    is held back, and counted when that work comes.

    A GPU that looks busy and lists no process is taken to run a job that dvfsd cannot see, whose time counts.
    But it looks the same just after a job has ended, so in those moments being busy does not count as work.
    """

    def __init__(self) -> None:
        self._jobs: tuple[Job, ...] | None = ()
        self._has_worked = False
        self._tail_s = 0.0  # For this long since the jobs changed, any work is that of the job that left.
        self._seconds = self._tuned_s = 0.0

    def take(self, observation: Observation, tuned: bool, delayed: bool) -> tuple[float, float]:
        """The run time to book with this window, and the tuned part of it."""
        if observation.jobs != self._jobs:
            self._tail_s = JOB_TAIL_S if self._jobs and observation.jobs is None else 0.0
            self._jobs, self._has_worked = observation.jobs, False
            self._seconds = self._tuned_s = 0.0
        if observation.jobs == ():
            return 0.0, 0.0
        self._seconds += observation.window_s
        self._tuned_s += observation.window_s if tuned else 0.0
        if (observation.is_busy or delayed) and self._seconds > self._tail_s:
            self._has_worked = True
        if not self._has_worked:
            return 0.0, 0.0
        taken = self._seconds, self._tuned_s
        self._seconds = self._tuned_s = 0.0
        return taken


def window_totals(observation: Observation, estimate: Estimate, terms: Terms, run_time: RunTime) -> Totals:
    """One window's contribution. An estimate that makes no sense claims nothing."""
    seconds = observation.end_s - observation.start_s
    busy_s = seconds * _share(observation.busy_share or 0.0)
    energy_j = positive(observation.energy_j or 0.0)
    capped = observation.setting != FULL_SPEED or estimate.deep_idle
    tuned, effect = capped or estimate.tuned, estimate.effect
    # A window with no cap saves nothing, but it can lose: a card that cooled under a cap runs faster than
    # its baseline for a while.
    energy_ratio = effect.energy_ratio if capped else max(effect.energy_ratio, 1.0)
    totals = Totals(
        seconds=seconds,
        busy_s=busy_s,
        energy_j=energy_j,
        baseline_j=energy_j / (positive(energy_ratio) or 1.0),
        control_s=seconds if terms.mode is Mode.CONTROL else 0.0,
        tuned_j=energy_j if tuned else 0.0,
        tuned_busy_s=busy_s if tuned else 0.0,
    )
    if capped:
        totals = _with_doubts(_with_delay(totals, effect, terms), effect, terms.slowdown_of)
    elif estimate.prediction and not tuned:
        totals = _with_prediction(totals, estimate.prediction, estimate)
    if terms.slowdown_of is SlowdownOf.RUN_TIME:
        totals = _with_run_time(totals, effect, *run_time.take(observation, tuned, totals.delay_s > 0))
    return totals


def _with_delay(window: Totals, effect: Effect, terms: Terms) -> Totals:
    slowdown = positive(effect.slowdown)
    # The slowdown is a share of the uncapped time, which is busy_s / (1 + slowdown).
    delay_s = window.busy_s * slowdown / (1 + slowdown)
    # Delay that overlaps the host's own work does not keep the host on for longer.
    host_delay_j = terms.host_w * delay_s * (1 - _share(effect.overlap))
    return replace(window, capped_s=window.seconds, delay_s=delay_s, host_delay_j=host_delay_j)


def _with_doubts(window: Totals, effect: Effect, measure: SlowdownOf) -> Totals:
    below_s, above_s = (positive(rate) * window.busy_s for rate in effect.delay_doubt)
    below_j, above_j = (positive(watts) * window.seconds for watts in effect.saving_doubt_w)
    if window.energy_j:  # A card that gives no power reading claims no saving.
        window = replace(window, saved_below_j=below_j, saved_above_j=above_j)
    if measure is SlowdownOf.RUN_TIME:
        return replace(window, run_delay_below_s=below_s, run_delay_above_s=above_s)
    return replace(window, delay_below_s=below_s, delay_above_s=above_s)


def _with_prediction(window: Totals, prediction: Prediction, estimate: Estimate) -> Totals:
    energy_j, busy_s = window.energy_j, window.busy_s
    return replace(
        window,
        observed_j=energy_j,
        observed_busy_s=busy_s,
        predicted_low_j=energy_j * _share(prediction.low_share),
        predicted_likely_j=energy_j * _share(prediction.likely_share),
        predicted_high_j=energy_j * _share(prediction.high_share),
        no_signal_s=busy_s * (1 - _share(prediction.signal_share)),
        compared_j=energy_j,
        predicted_busy_time_j=energy_j * _share(prediction.busy_time_share),
        predicted_run_time_j=energy_j * _share(prediction.run_time_share),
        held_idle_j=energy_j if estimate.held_idle else 0.0,
        predicted_deep_idle_j=energy_j * _share(estimate.deep_idle_share),
    )


def _with_run_time(window: Totals, effect: Effect, run_s: float, tuned_run_s: float) -> Totals:
    hidden_delay_s = window.delay_s * _share(effect.overlap)
    return replace(
        window,
        run_s=run_s,
        tuned_run_s=tuned_run_s,
        run_delay_s=window.delay_s - hidden_delay_s,
        hidden_delay_s=hidden_delay_s,
        run_busy_s=window.busy_s,
        tuned_run_busy_s=window.tuned_busy_s,
    )


def positive(value: float) -> float:
    return value if 0 < value < math.inf else 0.0


def _share(value: float) -> float:
    return min(value, 1.0) if value > 0 else 0.0
