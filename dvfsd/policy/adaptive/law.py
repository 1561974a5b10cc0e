"""Policy `adaptive`: the control law, for the GPUs of one job.

1. Reference: lift the cap for a moment, when the job starts and in its slots, and fit the work model.
2. Keep the cap of least energy whose slowdown, with its error, fits what the account allows.
3. Probe: after a reference, go down a ladder of clocks until the slowdown is well past the budget.
"""

import math

from msgspec.structs import replace

from dvfsd.policy.adaptive.account import allowance_of
from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.measure import measure_caps
from dvfsd.policy.adaptive.probes import free_mhz, probes
from dvfsd.policy.adaptive.slots import slot_at
from dvfsd.policy.adaptive.team import UNLIMITED, Step, Team
from dvfsd.policy.adaptive.work_model import fit_work_model
from dvfsd.policy.idle import IDLE_S
from dvfsd.records import Instant

STEP_S = 2.5  # Of a reference or a probe: two whole windows, though other nodes change a moment later.
MANY_WINDOWS = 12  # Of reference, for a GPU that waits.
LATE_S = 0.5  # A slot that is joined later than this is too short to measure in.
CLEARLY = 0.015  # Between references, the cap moves only when it is this far over, or to gain half as much.


def advance(before: Team, team: Team, idle_s: float, now: Instant) -> Team:
    """Move the team on. `before` is how it stood without the latest observations and terms."""
    now_s, in_reference = now.monotonic_s, team.step is Step.REFERENCE
    # A long pause is seen with no cap before the idle cap is due. The job's nodes all end it at once.
    if idle_s >= IDLE_S - STEP_S:
        return _reference(team, now_s, joint=True)
    if idle_s and in_reference and not team.curves:
        return _reference(team, now_s, joint=team.joint)  # The first work is still to come.
    if not team.terms:
        return team
    sync_key = min(terms.sync_key for terms in team.terms.values())
    number, into_slot_s = slot_at(sync_key, now.wall_s, rarely=team.budget == UNLIMITED and team.joint)
    if number != team.slot and 0 <= into_slot_s < LATE_S:
        return _reference(replace(team, slot=number), now_s - into_slot_s, joint=True)
    outdated = any(not team.evidence[uuid].references for uuid in team.curves)
    if not in_reference and (outdated or team.terms.keys() - before.terms.keys()):
        return _reference(team, now_s, joint=team.joint and not team.shared)
    due = now_s >= team.until_s or (not in_reference and _changed(before, team))
    return _review(team, now_s) if due else team


def _changed(before: Team, team: Team) -> bool:
    """Whether the terms are new, or some GPU's work has changed, or has lost or regained its signal."""
    return (team.terms, team.clock_adrift) != (before.terms, before.clock_adrift) or any(
        team.evidence[uuid].changed_s != before.evidence[uuid].changed_s
        or team.evidence[uuid].is_blind != before.evidence[uuid].is_blind
        for uuid in team.curves
    )


def _reference(team: Team, start_s: float, *, joint: bool) -> Team:
    since_s = team.since_s if team.step is Step.REFERENCE and team.joint else start_s
    team = replace(team, step=Step.REFERENCE, probes={}, joint=joint and not team.clock_adrift)
    return replace(team, since_s=since_s, until_s=start_s + STEP_S, descent_s=start_s + STEP_S)


def _review(team: Team, now_s: float) -> Team:
    """End the present step: bring every estimate up to date, and choose the next step."""
    team = replace(team, curves={uuid: curve for uuid in team.terms if (curve := _curve(team, uuid))})
    if not team.curves:
        return _reference(team, now_s, joint=False)
    # Steps follow on exactly, so that the job's nodes stay together from one probe to the next.
    start_s = max(min(team.until_s, now_s), now_s - LATE_S)
    if team.step is Step.REFERENCE and _needs_more_reference(team):
        return _reference(team, start_s, joint=True)
    # The job answers to the account that is deepest in debt, since that delay may be any GPU's doing.
    allowance = min(allowance_of(team.evidence[u], c, team.budget) for u, c in team.curves.items())
    kept_mhz = {uuid: _cap_to_keep(team, uuid, allowance) for uuid in team.curves}
    team = replace(team, allowance=allowance, kept_mhz=kept_mhz)
    descending = team.step is not Step.KEEP or team.spans_nodes
    may_probe = descending and team.joint and allowance > team.budget / 2
    caps_mhz = probes(team, round((start_s - team.descent_s) / STEP_S)) if may_probe else {}
    until_s = start_s + (STEP_S if caps_mhz or team.spans_nodes else 2 * STEP_S)
    step = Step.PROBE if caps_mhz else Step.KEEP
    return replace(team, step=step, probes=caps_mhz, since_s=start_s, until_s=until_s)


def cap_of(team: Team, uuid: str) -> int | None:
    """The cap for the present step."""
    if team.step is Step.REFERENCE or uuid not in team.curves:
        return None
    if team.step is Step.PROBE:
        return team.probes.get(uuid) or free_mhz(team, uuid)
    return team.kept_mhz.get(uuid)


def _curve(team: Team, uuid: str) -> Curve | None:
    """None until a reference has seen some work."""
    evidence, terms, before = team.evidence[uuid], team.terms[uuid], team.curves.get(uuid)
    unchanged = before and before.model.references is evidence.references
    model = before.model if before and unchanged else fit_work_model(evidence.references, terms.card)
    return Curve(terms, model, measure_caps(model, evidence.current), team.shared) if model else None


def _needs_more_reference(team: Team) -> bool:
    """Regular waits average out only over many seconds. A job on several nodes must keep to its slots."""
    models = [curve.model for curve in team.curves.values()]
    waits = any(model.own_share < 1 or not model.skips_dips for model in models)
    few = all(len(model.references) < MANY_WINDOWS for model in models)
    return waits and few and team.joint and not team.spans_nodes


def _cap_to_keep(team: Team, uuid: str, allowance: float) -> int | None:
    curve, kept_mhz = team.curves[uuid], team.kept_mhz.get(uuid)
    most_bound = team.budget if team.bound_reason(uuid) else math.inf
    best_mhz = curve.best_cap(allowance, most_bound)
    if team.step is not Step.KEEP or kept_mhz is None:
        return best_mhz
    kept, best = curve.at(kept_mhz), curve.at(best_mhz)
    permitted = kept_mhz >= curve.lowest_mhz and curve.model.safe_bound(kept_mhz) <= most_bound
    good_enough = kept.at_most <= allowance + min(CLEARLY, allowance) and kept.cost <= best.cost + CLEARLY / 2
    return kept_mhz if permitted and good_enough else best_mhz
