"""Policy `adaptive`: the control law, for the GPUs of one job.

1. Reference: lift the cap for a moment, when the job starts and in its slots, and fit the work model.
2. Probe: after a reference, try a cap one step below the lowest so far, while that one fits the budget.
3. Keep the cap of least energy whose slowdown, with its error, fits what the account allows.
"""

import math

from msgspec.structs import replace

from dvfsd.policy.adaptive.account import account_of
from dvfsd.policy.adaptive.curve import best_cap, curve_of, effect_at, is_unpriced, lowest_mhz, point_at
from dvfsd.policy.adaptive.probes import probes
from dvfsd.policy.adaptive.slots import slot_at
from dvfsd.policy.adaptive.team import UNLIMITED, Member, Step, Team
from dvfsd.policy.reasons import Cause, Plan
from dvfsd.records import Effect, Instant

STEP_S = 2.5  # Of a reference or a probe: two whole windows, though other nodes change a moment later.
REVIEW_S = 5.0
MANY_WINDOWS = 12  # Of reference, for a GPU that waits.
LATE_S = 0.5  # A slot that is joined later than this is too short to measure in.
CLEARLY = 0.015  # Between references, the cap moves only when it is this far over, or to gain half as much.


def advance(team: Team, now: Instant) -> Team:
    """Move the team on, once its members have gathered the latest observations."""
    now_s = now.monotonic_s
    sync_key = min(terms.sync_key for terms in team.terms.values())
    number, into_slot_s = slot_at(sync_key, now.wall_s, rarely=team.budget == UNLIMITED and team.joint)
    if number != team.slot and 0 <= into_slot_s < LATE_S:
        return begin_reference(replace(team, slot=number), now_s - into_slot_s, joint=True)
    if number != team.extra_slot and _shows_new_work(team, now_s):
        return begin_reference(replace(team, extra_slot=number), now_s, joint=team.joint)
    return review(team, now_s) if now_s >= team.until_s else team


def _shows_new_work(team: Team, now_s: float) -> bool:
    """Whether a mix has come that no reference priced. A job on several GPUs must wait for its slot."""
    if team.step is not Step.KEEP or team.shared:
        return False
    return any(
        is_unpriced(curve, team.members[uuid].evidence, max(team.since_s, now_s - STEP_S))
        for uuid, curve in team.curves.items()
    )


def begin_reference(team: Team, start_s: float, *, joint: bool) -> Team:
    members = {uuid: replace(member, plan=Member().plan) for uuid, member in team.members.items()}
    since_s = team.since_s if team.step is Step.REFERENCE and team.joint else start_s
    team = replace(team, members=members, joint=joint and not team.clock_adrift)
    return replace(team, step=Step.REFERENCE, since_s=since_s, until_s=start_s + STEP_S)


def review(team: Team, now_s: float) -> Team:
    """End the present step: bring every estimate up to date, and choose the next step."""
    team = _with(team, {uuid: _estimated(team, uuid) for uuid in team.terms})
    if not team.curves:
        return begin_reference(team, now_s, joint=False)
    # Steps follow on exactly, so that the job's nodes stay together from one probe to the next.
    start_s = max(min(team.until_s, now_s), now_s - LATE_S)
    if team.step is Step.REFERENCE and _needs_more_reference(team):
        return begin_reference(team, start_s, joint=True)
    if team.step is not Step.KEEP and team.joint and (caps_mhz := probes(team)):
        step, length_s = Step.PROBE, STEP_S
        plans = {uuid: Plan(mhz, Cause.PROBE, _effect(team, uuid, mhz)) for uuid, mhz in caps_mhz.items()}
    else:
        step, length_s = Step.KEEP, REVIEW_S
        kept = {uuid: replace(team.members[uuid], kept_mhz=_cap_to_keep(team, uuid)) for uuid in team.curves}
        team = _with(team, kept)
        plans = {uuid: _plan_to_keep(team, uuid) for uuid in team.terms}
    team = _with(team, {uuid: replace(team.members[uuid], plan=plan) for uuid, plan in plans.items()})
    return replace(team, step=step, since_s=start_s, until_s=start_s + length_s)


def _needs_more_reference(team: Team) -> bool:
    """Regular waits average out only over many seconds. A job on several nodes must keep to its slots."""
    models = (curve.model for curve in team.curves.values())
    rough = (model.waits and len(model.references) < MANY_WINDOWS for model in models)
    return team.joint and not team.spans_nodes and any(rough)


def _with(team: Team, members: dict[str, Member]) -> Team:
    return replace(team, members={**team.members, **members})


def _estimated(team: Team, uuid: str) -> Member:
    member = team.members[uuid]
    curve = curve_of(
        member.evidence, team.terms[uuid].card, member.curve_since_s, member.curve, shared=team.shared
    )
    return replace(member, curve=curve, account=account_of(member.evidence, curve))


def _cap_to_keep(team: Team, uuid: str) -> int | None:
    member, terms, curve, budget = team.members[uuid], team.terms[uuid], team.curves[uuid], team.budget
    allowance = team.allowance
    most_bound = min(allowance, budget) if team.bound_reason(uuid) else math.inf
    best_mhz, kept_mhz = best_cap(curve, terms, allowance, most_bound), member.kept_mhz
    if kept_mhz is None or kept_mhz < lowest_mhz(curve, terms):
        return best_mhz
    if team.bound_reason(uuid) and curve.model.safe_bound(kept_mhz) > budget:
        return best_mhz
    kept, best = point_at(curve, terms, kept_mhz), point_at(curve, terms, best_mhz)
    good_enough = kept.at_most <= allowance + CLEARLY and kept.cost <= best.cost + CLEARLY / 2
    return kept_mhz if team.step is Step.KEEP and good_enough else best_mhz


def _effect(team: Team, uuid: str, cap_mhz: int | None) -> Effect:
    return effect_at(team.curves[uuid], team.terms[uuid], cap_mhz) if cap_mhz else Effect()


def _plan_to_keep(team: Team, uuid: str) -> Plan:
    curve, cap_mhz = team.curves.get(uuid), team.members[uuid].kept_mhz
    if curve is None or cap_mhz is None:
        return Plan(None, Cause.NO_SAVING)
    effect = _effect(team, uuid, cap_mhz)
    if bound_reason := team.bound_reason(uuid):
        return Plan(cap_mhz, Cause.SAFE_BOUND, effect, bound_reason=bound_reason)
    if card := team.waits_for(uuid):
        return Plan(cap_mhz, Cause.SLACK, effect, waits_for=card)
    return Plan(cap_mhz, Cause.SATURATED if curve.model.saturated_share > 1 / 2 else Cause.MEASURED, effect)
