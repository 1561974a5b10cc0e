"""The cap that each GPU of a team gets in each step, and the sentence that explains it."""

import math
from statistics import median_low

from msgspec.structs import replace

from dvfsd.policy.adaptive.curve import WORTHWHILE, Curve, best_cap, cost, point_at
from dvfsd.policy.adaptive.member import Member, Plan
from dvfsd.policy.adaptive.peers import groups, pace_setter
from dvfsd.policy.adaptive.slowdown import is_measured, is_saturated, usable_signals
from dvfsd.policy.adaptive.survey import CLEARLY_OVER
from dvfsd.policy.adaptive.team import Team, caution
from dvfsd.policy.clocks import cap_at, floor_mhz, stretch
from dvfsd.policy.expected import expected_ratios, pays_for_host
from dvfsd.records import BaselineSource, Effect, Terms, WorkClass

KEEP_MARGIN = 0.003  # A cap this close to the allowance is kept, so that noise does not move the clock.

SAFE_BOUND = "the safe bound for any work"
REFERENCE = Plan(None, "At full speed for a few seconds, to measure the work without a cap.")


def effect_on(curve: Curve, terms: Terms, cap_mhz: int | None) -> Effect:
    point = point_at(curve, terms, cap_mhz)
    measured = point.stretch <= curve.points[-1].stretch
    return Effect(
        point.slowdown, point.energy_ratio, BaselineSource.REFERENCE if measured else BaselineSource.PROFILE
    )


def probing(team: Team, uuid: str, cap_mhz: int | None) -> Member:
    member = team.members[uuid]
    if cap_mhz is None or member.curve is None:
        return replace(
            member, plan=Plan(None, "At full speed while another GPU of the job tries a lower clock.")
        )
    reason = f"Capped at {cap_mhz} MHz for a few seconds, to measure what that costs."
    return replace(member, plan=Plan(cap_mhz, reason, effect_on(member.curve, team.terms[uuid], cap_mhz)))


def blended(team: Team, uuid: str) -> Member:
    """The safe bound, taken from the highest clock of the blend, if the profile expects it to save."""
    member, terms = team.members[uuid], team.terms[uuid]
    wanted_mhz = max(member.highest_mhz / (1 + min(team.allowance, team.budget)), floor_mhz(terms, None))
    cap_mhz = cap_at(terms.card, wanted_mhz, member.highest_mhz) if uuid in team.tuned else None
    why = caution(team) or "the work is too uneven or too slight to measure"
    if cap_mhz is not None:
        power_ratio, time_ratio = expected_ratios(
            terms.profile, WorkClass.UNKNOWN, member.highest_mhz, cap_mhz
        )
        if not pays_for_host(terms, member.power_w, power_ratio, time_ratio):
            cap_mhz = None
    if cap_mhz is None:
        plan = Plan(
            None, f"At full speed because {why}, and no cap is both sure to fit the budget and worth it."
        )
    else:
        plan = Plan(cap_mhz, f"Capped at {cap_mhz} MHz, {SAFE_BOUND}, because {why}.")
    return replace(member, plan=plan, cause="safe_bound")


def _only_safe_bound(team: Team, curve: Curve) -> str:
    measurable = curve.pace or usable_signals(curve.phase)
    return caution(team) or ("" if measurable else "no counter shows this work's progress")


def _own_choice_mhz(team: Team, uuid: str, curve: Curve, present_mhz: int | None) -> int | None:
    terms = team.terms[uuid]
    # A surplus is spent only where the cost can be seen.
    unseen = caution(team) or not (curve.pace or is_measured(curve.phase))
    allowance = min(team.allowance, team.budget) if unseen else team.allowance
    best_mhz = best_cap(curve, terms, allowance, allowance if caution(team) else math.inf)
    keep = (
        present_mhz is not None
        and point_at(curve, terms, present_mhz).at_most <= allowance + KEEP_MARGIN
        and cost(curve, terms, present_mhz) <= cost(curve, terms, best_mhz) + WORTHWHILE / 2
    )
    return present_mhz if keep else best_mhz


def chosen_caps_mhz(team: Team, *, keep: bool) -> dict[str, int | None]:
    """GPUs that do the same work take their median choice, since the lowest would set the pace for all."""
    caps: dict[str, int | None] = {}
    for group in groups(team):
        curves = {uuid: curve for uuid in group if (curve := team.members[uuid].curve)}
        own = {
            uuid: _own_choice_mhz(team, uuid, curve, team.members[uuid].plan.cap_mhz if keep else None)
            for uuid, curve in curves.items()
        }
        shared = median_low(stretch(curve.phase.reference_mhz, own[uuid]) for uuid, curve in curves.items())
        for uuid, curve in curves.items():
            terms, reference_mhz = team.terms[uuid], curve.phase.reference_mhz
            wanted_mhz = max(round(reference_mhz / (1 + shared)), floor_mhz(terms, curve.phase.work_class))
            cap_mhz = cap_at(terms.card, wanted_mhz, reference_mhz) if shared else None
            # One that only looked like the others at full speed keeps its own choice.
            bearable = point_at(curve, terms, cap_mhz).at_most <= team.allowance + CLEARLY_OVER
            caps[uuid] = cap_mhz if bearable else own[uuid]
    return caps


def holding(team: Team, uuid: str) -> Member:
    """Explain the cap in the member's plan, with the latest figures."""
    member, terms = team.members[uuid], team.terms[uuid]
    curve, cap_mhz = member.curve, member.plan.cap_mhz
    if curve is None:
        return replace(member, plan=REFERENCE)
    if cap_mhz is None:
        reason = "At full speed because no lower clock is known to save energy within the budget."
        return replace(member, plan=Plan(None, reason), cause="no_saving")
    effect = effect_on(curve, terms, cap_mhz)
    saving = 1 - effect.energy_ratio
    figures = (
        f"{abs(saving):.0%} {'less' if saving > 0 else 'more'} energy for {effect.slowdown:.1%} more time"
    )
    if why := _only_safe_bound(team, curve):
        cause, reason = "safe_bound", f"{SAFE_BOUND}, because {why}"
    elif slowest := pace_setter(team, uuid):
        card = team.terms[slowest].card
        cause, reason = "slack", f"to just keep up with GPU {card.index} ({card.name}), which sets the pace"
    elif is_saturated(curve.phase):
        cause, reason = (
            "saturated",
            "with a margin, because this work saturates the memory counter that would show a slowdown",
        )
    else:
        verb = "measures" if cap_mhz in curve.phase.capped else "should take"
        cause, reason = "measured", f"where this {curve.phase.work_class.value} work {verb} {figures}"
        if effect.slowdown > team.budget + KEEP_MARGIN and team.balance_s > 0:
            reason += ", from budget that it left unspent"
    return replace(member, plan=Plan(cap_mhz, f"Capped at {cap_mhz} MHz, {reason}.", effect), cause=cause)
