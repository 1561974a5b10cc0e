"""Between the node and the control law: feeds a team its observations, and reads its decisions."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dvfsd.policy.adaptive import law
from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.evidence import Evidence, Window, with_poll, with_window
from dvfsd.policy.adaptive.measure import is_surprise, window_slowdown
from dvfsd.policy.adaptive.probes import TOO_SLOW_ON_NODES
from dvfsd.policy.adaptive.team import Step, Team
from dvfsd.policy.adaptive.work_model import WorkModel
from dvfsd.policy.expected import modelled_effect
from dvfsd.policy.idle import decide_idle, wake_debt_s
from dvfsd.policy.obstacles import SILENT
from dvfsd.policy.reasons import Cause, Plan, sentence
from dvfsd.policy.watch import Watch, effect_by_profile
from dvfsd.records import (
    BaselineSource,
    Card,
    Decision,
    Effect,
    Instant,
    Observation,
    Setting,
    Terms,
    WorkDone,
)

UNMEASURED_S = 6.0  # With no window for this long, a counter that the law needs is gone.
MOST_UNSEEN = 0.1  # A larger budget may allow more delay on work with no price, but it must be reported.


def new_team(watches: Sequence[Watch], now: Instant) -> Team:
    """A new job inherits nothing. It starts with a reference, as it does on its other nodes.

    One that ran before the daemon did may be capped on those nodes.
    """
    end_s, joint = now.monotonic_s + law.STEP_S, all(watch.sees_starts for watch in watches)
    return Team(Step.REFERENCE, -math.inf, end_s, end_s, joint)


def advanced(
    before: Team,
    tuned: Mapping[str, Terms],
    untuned: tuple[Card, ...],
    watches: Mapping[str, Watch],
    fresh: Mapping[str, Sequence[Observation]],
    now: Instant,
) -> Team:
    """`watches` has all of the job's GPUs, since one that is not tuned may still set the pace."""
    evidence = {uuid: _gathered(before, uuid, watches, fresh.get(uuid, ())) for uuid in watches}
    curves = {uuid: curve for uuid, curve in before.curves.items() if uuid in tuned}
    adrift = not now.wall_synchronised and any(terms.spans_nodes for terms in tuned.values())
    team = replace(before, terms=tuned, untuned=untuned, evidence=evidence, curves=curves)
    team = replace(team, clock_adrift=adrift, joint=before.joint and not adrift)
    if tuned and before.terms and team.budget != before.budget:  # A new budget opens a new account.
        team = replace(team, evidence={u: replace(e, spells=()) for u, e in evidence.items()}, kept_mhz={})
    idle_s = min(math.inf if watch.latest.jobs == () else watch.idle_s for watch in watches.values())
    return law.advance(before, team, idle_s, now)


def _gathered(team: Team, uuid: str, watches: Mapping[str, Watch], fresh: Sequence[Observation]) -> Evidence:
    evidence, curve = team.evidence.get(uuid) or Evidence(), team.curves.get(uuid)
    for seen in fresh if uuid in team.terms else ():
        waking = seen.setting.cap_mhz is not None and law.cap_of(team, uuid) is None
        debt_s = wake_debt_s(evidence.wake_debt_s, team.terms[uuid], seen, waking=waking)
        evidence = replace(with_poll(evidence, seen, waking=waking), wake_debt_s=debt_s)
        if seen.work:
            peer_share = max((watches[peer].busy_share for peer in watches if peer != uuid), default=0.0)
            evidence = with_window(evidence, window := _window(team, seen, seen.work, peer_share))
            if curve and seen.work.is_busy:
                evidence = _with_alarms(evidence, team, curve.model, window)
    return evidence


def _with_alarms(evidence: Evidence, team: Team, model: WorkModel, window: Window) -> Evidence:
    """Notice work that the model cannot price, and work that no longer bears its cap."""
    if window_slowdown(model, window) is None:
        at_risk = max(model.safe_bound(window.cap_mhz) - min(team.budget, MOST_UNSEEN), 0.0)
        return replace(evidence, blind_delay_s=evidence.blind_delay_s + at_risk * window.work.busy_s)
    # The job's other nodes may still be probing.
    usual = max(team.allowance, team.budget * (TOO_SLOW_ON_NODES if team.spans_nodes else 1))
    changed = team.step is Step.KEEP and is_surprise(model, evidence.current, usual)
    return replace(evidence, blind_delay_s=0.0, changed_s=window.end_s if changed else evidence.changed_s)


def _window(team: Team, seen: Observation, work: WorkDone, peer_share: float) -> Window:
    in_step = team.since_s <= seen.end_s - work.seconds and seen.end_s <= team.until_s + law.LATE_S
    reference = team.step is Step.REFERENCE and in_step
    return Window(
        end_s=seen.end_s,
        cap_mhz=seen.setting.cap_mhz,
        work=work,
        work_class=seen.work_class,
        limit_w=seen.power_limit_w or math.inf,
        peer_busy_s=peer_share * work.seconds,
        reference=reference,
        joint=reference and team.joint,
    )


def decision(team: Team, uuid: str, watch: Watch) -> Decision:
    if idle := decide_idle(team.terms[uuid], watch, team.evidence[uuid].wake_debt_s):
        return idle
    plan = _plan(team, uuid)
    if plan.cap_mhz and watch.latest.end_s - team.evidence[uuid].last_window_s > UNMEASURED_S:
        return SILENT
    reason = "At full speed because the GPU is idle." if watch.idle_s and not plan.cap_mhz else sentence(plan)
    return Decision(Setting(plan.cap_mhz), reason, _effect(team, uuid, watch), cause=plan.cause.value)


def _plan(team: Team, uuid: str) -> Plan:
    cap_mhz = law.cap_of(team, uuid)
    if team.step is not Step.KEEP:
        return Plan(cap_mhz, Cause.REFERENCE if team.step is Step.REFERENCE else Cause.PROBE)
    if cap_mhz is None:
        return Plan(None, Cause.NO_SAVING)
    if bound_reason := team.bound_reason(uuid):
        return Plan(cap_mhz, Cause.SAFE_BOUND, bound_reason=bound_reason)
    if card := team.waits_for(uuid):
        return Plan(cap_mhz, Cause.SLACK, waits_for=card)
    cause = Cause.SATURATED if team.curves[uuid].model.saturated_share > 1 / 2 else Cause.MEASURED
    effect = _effect_at(team.curves[uuid], cap_mhz)
    return Plan(cap_mhz, cause, effect, spends_surplus=team.budget < min(effect.slowdown, team.allowance))


def _effect_at(curve: Curve, cap_mhz: int) -> Effect:
    point, source = curve.at(cap_mhz), BaselineSource.REFERENCE if curve.measured else BaselineSource.PROFILE
    return Effect(point.slowdown, point.energy_ratio, source)


def _effect(team: Team, uuid: str, watch: Watch) -> Effect:
    """Of the cap that was in force, which lags the plan."""
    terms, curve, seen = team.terms[uuid], team.curves.get(uuid), watch.latest
    if seen.setting.cap_mhz is None and curve and team.evidence[uuid].sustained_w < math.inf:
        return _effect_of_sprint(terms, seen, curve.model.reference_mhz)
    if seen.setting.cap_mhz is None or watch.ignores_cap:
        return Effect()
    if curve is None:
        return effect_by_profile(terms, seen, watch.uncapped.sm_mhz if watch.uncapped else None)
    if curve.model.time and team.evidence[uuid].is_blind:  # The curve is of other work.
        return effect_by_profile(terms, seen, curve.model.reference_mhz)
    return _effect_at(curve, seen.setting.cap_mhz)


def _effect_of_sprint(terms: Terms, seen: Observation, sustained_mhz: float) -> Effect:
    """A hot card cools under its cap. When that is lifted, it runs faster and dearer than its baseline."""
    sustained = modelled_effect(terms.profile, seen.work_class, seen.sm_mhz or 0, sustained_mhz)
    if sustained.energy_ratio >= 1:
        return Effect()
    return Effect(0.0, 1 / sustained.energy_ratio, sustained.source)
