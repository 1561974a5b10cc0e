"""Policy `adaptive`: the control law, for the GPUs of one job.

1. Reference: lift the cap for a moment, when the job starts and in its slots, and fit the work model.
2. Keep the cap of least energy whose slowdown, with its error, fits what the account allows.
3. Probe: after a reference, try the rungs of a ladder below that cap, while they fit the budget.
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
from dvfsd.records import Instant

STEP_S = 2.5  # Of a reference or a probe: two whole windows, though other nodes change a moment later.
MANY_WINDOWS = 12  # Of reference, for a GPU that waits.
LATE_S = 0.5  # A slot that is joined later than this is too short to measure in.
CLEARLY = 0.015  # Between references, the cap moves only when it is this far over, or to gain half as much.


def advance(team: Team, now: Instant) -> Team:
    """Move the team on, once its members have gathered the latest observations."""
    sync_key = min(terms.sync_key for terms in team.terms.values())
    number, into_slot_s = slot_at(sync_key, now.wall_s, rarely=team.budget == UNLIMITED and team.joint)
    if number != team.slot and 0 <= into_slot_s < LATE_S:
        return begin_reference(replace(team, slot=number), now.monotonic_s - into_slot_s, joint=True)
    return review(team, now.monotonic_s) if now.monotonic_s >= team.until_s else team


def begin_reference(team: Team, start_s: float, *, joint: bool) -> Team:
    since_s = team.since_s if team.step is Step.REFERENCE and team.joint else start_s
    team = replace(team, step=Step.REFERENCE, probes={}, joint=joint and not team.clock_adrift)
    return replace(team, since_s=since_s, until_s=start_s + STEP_S, descent_s=start_s + STEP_S)


def review(team: Team, now_s: float) -> Team:
    """End the present step: bring every estimate up to date, and choose the next step."""
    team = replace(team, curves={uuid: curve for uuid in team.terms if (curve := _curve(team, uuid))})
    if not team.curves:
        return begin_reference(team, now_s, joint=False)
    # Steps follow on exactly, so that the job's nodes stay together from one probe to the next.
    start_s = max(min(team.until_s, now_s), now_s - LATE_S)
    if team.step is Step.REFERENCE and _needs_more_reference(team):
        return begin_reference(team, start_s, joint=True)
    team = replace(team, kept_mhz=_caps_to_keep(team))
    may_probe = team.joint and (team.step is not Step.KEEP or team.spans_nodes)
    caps_mhz = probes(team, round((start_s - team.descent_s) / STEP_S)) if may_probe else {}
    until_s = start_s + (STEP_S if caps_mhz or team.spans_nodes else 2 * STEP_S)
    step = Step.PROBE if caps_mhz else Step.KEEP
    return replace(team, step=step, probes=caps_mhz, since_s=start_s, until_s=until_s)


def cap_of(team: Team, uuid: str) -> int | None:
    """The cap for the present step."""
    if team.step is Step.REFERENCE or uuid not in team.curves:
        return None
    if team.step is Step.PROBE:
        return team.probes.get(uuid) or free_mhz(team.curves[uuid])
    return team.kept_mhz.get(uuid)


def _curve(team: Team, uuid: str) -> Curve | None:
    """None until a reference has seen some work."""
    member, terms, before = team.members[uuid], team.terms[uuid], team.curves.get(uuid)
    references = member.evidence.references
    unchanged = before and before.model.references is references
    model = before.model if before and unchanged else fit_work_model(references, terms.card)
    return Curve(terms, model, measure_caps(model, member.own_windows), team.shared) if model else None


def _needs_more_reference(team: Team) -> bool:
    """Regular waits average out only over many seconds. A job on several nodes must keep to its slots."""
    rough = (curve.model for curve in team.curves.values() if len(curve.model.references) < MANY_WINDOWS)
    waits = any(model.own_share < 1 or not model.skips_dips for model in rough)
    return waits and team.joint and not team.spans_nodes


def _caps_to_keep(team: Team) -> dict[str, int | None]:
    """A job answers to the account that is deepest in debt, since that delay may be any GPU's doing."""
    allowance = min(allowance_of(team.members[u].evidence, c, team.budget) for u, c in team.curves.items())
    caps_mhz = {uuid: _cap_to_keep(team, uuid, allowance) for uuid in team.curves}
    return {uuid: _highest_of_alike(team, uuid, caps_mhz) for uuid in caps_mhz}


def _highest_of_alike(team: Team, uuid: str, caps_mhz: dict[str, int | None]) -> int | None:
    """GPUs with equal work wait for each other, so one with a lower cap would only delay the rest."""
    return max((caps_mhz[peer] for peer in team.alike(uuid)), key=lambda mhz: mhz or math.inf)


def _cap_to_keep(team: Team, uuid: str, allowance: float) -> int | None:
    curve, kept_mhz = team.curves[uuid], team.kept_mhz.get(uuid)
    most_bound = team.budget if team.bound_reason(uuid) else math.inf
    best_mhz = curve.best_cap(allowance, most_bound)
    if team.step is not Step.KEEP or kept_mhz is None:
        return best_mhz
    kept, best = curve.at(kept_mhz), curve.at(best_mhz)
    permitted = kept_mhz >= curve.lowest_mhz and curve.model.safe_bound(kept_mhz) <= most_bound
    good_enough = kept.at_most <= allowance + CLEARLY and kept.cost <= best.cost + CLEARLY / 2
    return kept_mhz if permitted and good_enough else best_mhz
