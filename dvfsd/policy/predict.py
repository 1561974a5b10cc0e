"""What `control` might save on a GPU that is only observed.

Nothing is measured without changing a clock. So the work model gives the mix of work, the profile gives
each kind's answer to a cap, and the cap of least energy within the budget is taken.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive.curve import HIDDEN_SLOWDOWN, KNEE_POWER, WORTHWHILE
from dvfsd.policy.adaptive.evidence import REFERENCE_WINDOWS, Window
from dvfsd.policy.adaptive.work_model import WorkModel, fit_work_model
from dvfsd.policy.clocks import floor_mhz
from dvfsd.policy.expected import expected_ratios, pays_for_host
from dvfsd.policy.fixed import fixed_clock_mhz
from dvfsd.policy.idle import IDLE_S, idle_cap_mhz
from dvfsd.policy.obstacles import obstacle
from dvfsd.policy.watch import Watch
from dvfsd.records import Job, Observation, PolicyName, Prediction, Terms, WorkClass, WorkDone

REFIT_S = 30.0  # A fit costs as much as ten polls. A young job is fitted sooner.
RANGE = 1.4  # To either side. Single jobs lie further out, but the mixed jobs of a node seldom do.
REALISED = 0.85  # Of the best cap's saving. The rest goes to references and to the margin for error.
# Shares of the peak bandwidth. Matrix products move up to the first, and streaming kernels from the second.
COMPUTE_BANDWIDTH, MEMORY_BANDWIDTH = 0.2, 0.78


class Forecast(Struct, frozen=True):
    jobs: tuple[Job, ...] | None = None
    windows: tuple[Window, ...] = ()  # The latest that were busy and had no cap.
    refit_s: float = -math.inf
    saving: float = 0.0  # This and the scatter are as of the last fit.
    scatter: float | None = None


def forecast_after(before: Forecast, terms: Terms, watch: Watch, fresh: Sequence[Observation]) -> Forecast:
    new = [
        Window(seen.end_s, None, seen.work, seen.work_class, joint=True)
        for seen in fresh
        if seen.work and seen.work.is_busy and seen.setting.cap_mhz is None
    ]
    if watch.latest.jobs == ():
        return Forecast()
    if watch.latest.jobs not in (None, before.jobs):
        before = Forecast(watch.latest.jobs)
    if not new:
        return before
    windows, now_s = (*before.windows, *new)[-REFERENCE_WINDOWS:], watch.latest.end_s
    if now_s < before.refit_s:
        return replace(before, windows=windows)
    model = fit_work_model(windows, terms.card)
    saving = _adaptive_saving(terms, model) if model and terms.card.clocks_mhz else 0.0
    scatter = model.time.scatter if model and model.time else None
    fitted_s = sum(window.work.seconds for window in windows)
    return Forecast(before.jobs, windows, now_s + min(2 * fitted_s, REFIT_S), saving, scatter)


def predict(terms: Terms, watch: Watch, forecast: Forecast) -> Prediction:
    stopped = obstacle(terms, watch)
    saving = 0.0 if stopped else _saving(terms, watch, forecast)
    signal_share = _signal_share(forecast.windows[-1].work) if forecast.windows else 0.0
    if watch.latest.doubt or watch.latest.busy_share is None:
        signal_share = 0.0
    return Prediction(saving / RANGE, saving, min(saving * RANGE, 1.0), signal_share, forecast.scatter)


def _signal_share(work: WorkDone) -> float:
    return work.signal_share * (1 - work.dip_share)


def _saving(terms: Terms, watch: Watch, forecast: Forecast) -> float:
    work_class, held_mhz = watch.latest.work_class, watch.latest.sm_mhz
    wanted_mhz: float | None
    if not held_mhz:
        return 0.0
    if work_class is WorkClass.IDLE:
        wanted_mhz = idle_cap_mhz(terms, held_mhz) if watch.latest.jobs and watch.idle_s >= IDLE_S else None
    elif terms.policy is PolicyName.FIXED:
        wanted_mhz = fixed_clock_mhz(terms, work_class, held_mhz)
    else:
        return forecast.saving
    power_ratio, time_ratio = expected_ratios(terms.profile, work_class, held_mhz, wanted_mhz or held_mhz)
    return max(0.0, 1 - power_ratio * time_ratio)


def _kinds(work: WorkDone) -> Mapping[WorkClass, float]:
    """The shares of a window's busy time that answer a cap as each of the profile's curves does."""
    if work.amounts is None:
        return {WorkClass.COMPUTE: 1.0}
    if work.amounts.link:
        return {WorkClass.COMMUNICATION: 1.0}
    bandwidth = work.amounts.memory_traffic / work.busy_s
    memory = min(max((bandwidth - COMPUTE_BANDWIDTH) / (MEMORY_BANDWIDTH - COMPUTE_BANDWIDTH), 0.0), 1.0)
    return {WorkClass.MEMORY: memory, WorkClass.COMPUTE: 1 - memory}


def _adaptive_saving(terms: Terms, model: WorkModel) -> float:
    works = [window.work for window in model.references]
    weights, kinds = [work.busy_s for work in works], [_kinds(work) for work in works]
    mix = {kind: _mean([each.get(kind, 0.0) for each in kinds], weights) for kind in set().union(*kinds)}
    seen = 0.0 if terms.latency_sensitive else _mean([_signal_share(work) for work in works], weights)
    lowest_mhz = max(floor_mhz(terms, kind) for kind in mix if mix[kind])
    top_mhz, deepest, best = model.reference_mhz, model.safe_bound(lowest_mhz), 0.0
    for cap_mhz in reversed([mhz for mhz in terms.card.clocks_mhz[:-1] if mhz >= lowest_mhz]):
        if not (bound := model.safe_bound(cap_mhz)):
            continue
        ratios = [expected_ratios(terms.profile, kind, top_mhz, top_mhz / (1 + bound)) for kind in mix]
        time_ratio = _mean([time for _, time in ratios], list(mix.values()))
        energy_ratio = _mean([power * time for power, time in ratios], list(mix.values()))
        hidden = model.saturated_share * HIDDEN_SLOWDOWN * (bound / deepest) ** KNEE_POWER
        if seen * min(time_ratio - 1 + hidden, bound) + (1 - seen) * bound > terms.slowdown_budget:
            break
        if pays_for_host(terms, fmean(work.power_w for work in works), energy_ratio / time_ratio, time_ratio):
            best = max(best, 1 - energy_ratio)
    return REALISED * best if best > WORTHWHILE else 0.0


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
