"""What a server would have used with no cap.

With no cap a job does the same work sooner, and the work model prices that. A server would not rest for all
of the time gained: while any request is open it takes more steps, with smaller batches. Those repeat the
reading of the weights, and add no arithmetic.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from msgspec import Struct
from msgspec.structs import astuple, replace

from dvfsd.policy.adaptive.evidence import Evidence, Window, with_window
from dvfsd.policy.adaptive.work_model import WorkModel, energy_terms, fit_work_model
from dvfsd.policy.watch import Watch, effect_by_profile
from dvfsd.records import Amounts, Effect, Observation, Terms, WorkDone

FADING_S = 30.0  # Longer than most requests, and short enough to follow the load.
IDLE_POLLS = 25  # Their median drops the few at which work had begun and utilization did not show it yet.


class Sums(Struct, frozen=True):
    """Over the recent windows under one cap."""

    seconds: float = 0.0
    busy_s: float = 0.0
    work_s: float = 0.0  # What the same steps would have taken with no cap.
    energy_j: float = 0.0
    baseline_j: float = 0.0


class Baseline(Struct, frozen=True):
    evidence: Evidence = Evidence()  # Any window with no cap is a reference, whatever lifted the cap.
    idle_w: tuple[float, ...] = ()
    model: WorkModel | None = None
    by_cap: Mapping[int, Sums] = {}
    priced_s: float = 0.0


def baseline_after(baseline: Baseline, terms: Terms, fresh: Sequence[Observation]) -> Baseline:
    for seen in fresh:
        if seen.setting.cap_mhz is None:
            baseline = _with_reference(baseline, seen)
        elif seen.work:
            baseline = _with_capped(baseline, terms, seen.work, seen.setting.cap_mhz)
    return baseline


def _with_reference(before: Baseline, seen: Observation) -> Baseline:
    evidence, idle_w = before.evidence, before.idle_w
    if seen.work:
        limit_w = seen.power_limit_w or math.inf
        window = Window(seen.end_s, None, seen.work, seen.work_class, limit_w, reference=True, joint=True)
        evidence = with_window(evidence, window)
    if seen.settled and seen.busy_share == 0 and seen.power_w:
        idle_w = (*idle_w, seen.power_w)[-IDLE_POLLS:]
    return replace(before, evidence=evidence, idle_w=idle_w)


def _with_capped(before: Baseline, terms: Terms, work: WorkDone, cap_mhz: int) -> Baseline:
    model, references = before.model, before.evidence.references
    if model is None or model.references is not references:
        model = fit_work_model(references, terms.card)
    if model is None:
        return Baseline(before.evidence, before.idle_w)
    fading = math.exp(-work.seconds / FADING_S)
    old = Sums(*(fading * each for each in astuple(before.by_cap.get(cap_mhz, Sums()))))
    seconds, busy_s = old.seconds + work.seconds, old.busy_s + work.busy_s
    if work.busy_s or not before.idle_w:
        work_s, baseline_j = _price(model, work, model.safe_bound(cap_mhz), busy_s / seconds)
    else:
        work_s, baseline_j = 0.0, median(before.idle_w) * work.seconds
    sums = Sums(
        seconds, busy_s, old.work_s + work_s, old.energy_j + work.energy_j, old.baseline_j + baseline_j
    )
    by_cap = {**before.by_cap, cap_mhz: sums}
    return replace(before, model=model, by_cap=by_cap, priced_s=before.priced_s + work.seconds)


def _price(model: WorkModel, work: WorkDone, safe_bound: float, busy_share: float) -> tuple[float, float]:
    """With no cap: the time of the window's own steps, and the energy of all that the server would do."""
    work_s = work.busy_s / (1 + safe_bound)  # Work that no counter follows is taken to follow the clock.
    if model.time and work.amounts:
        work_s = min(max(model.time.value(work.amounts), work_s), work.busy_s)
    busy_s = work.busy_s and work.busy_s * _busy_ratio(busy_share, work_s / work.busy_s)
    amounts = _filling(model, work.amounts, busy_s, safe_bound)
    baseline_j = model.energy.value(energy_terms(busy_s, work.seconds - busy_s, amounts, model.mix))
    return work_s, max(baseline_j, work.energy_j / 2)  # A poor fit must not make the ratio absurd.


def _busy_ratio(busy_share: float, time_ratio: float) -> float:
    """The busy time with no cap over that with one, if each request would take `time_ratio` as long.

    Requests that arrive at random leave a server idle for exp(-their rate x their length) of the time.
    """
    return (1 - math.pow(max(1 - busy_share, 0.0), time_ratio)) / busy_share


def _filling(model: WorkModel, amounts: Amounts | None, busy_s: float, safe_bound: float) -> Amounts | None:
    """The amounts, with the memory traffic of as many more steps as fill this time."""
    if amounts is None or model.time is None:
        return None
    memory_s = model.time.value(Amounts(amounts.memory, amounts.dram))
    more = (busy_s - model.time.value(amounts)) / memory_s if memory_s > 0 else 0.0
    scale = 1 + min(max(more, -1.0), safe_bound)
    return amounts._replace(memory=scale * amounts.memory, dram=scale * amounts.dram)


def effect_of(baseline: Baseline, terms: Terms, watch: Watch) -> Effect:
    cap_mhz = watch.latest.setting.cap_mhz
    if cap_mhz is None or watch.ignores_cap:
        return Effect()
    if (sums := baseline.by_cap.get(cap_mhz)) is None:
        return effect_by_profile(terms, watch.latest, watch.uncapped.sm_mhz if watch.uncapped else None)
    return Effect(sums.busy_s / sums.work_s - 1 if sums.work_s else 0.0, sums.energy_j / sums.baseline_j)
