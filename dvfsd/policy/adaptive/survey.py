"""Which caps to probe next. A new phase steps down a ladder that is the same on every node of the job."""

from itertools import pairwise

from dvfsd.policy.adaptive.curve import WIDE_GAP, Curve
from dvfsd.policy.adaptive.measurement import WINDOW_S
from dvfsd.policy.adaptive.peers import groups
from dvfsd.policy.adaptive.slowdown import is_saturated, shown_slowdown, usable_signals
from dvfsd.policy.adaptive.team import Team, caution
from dvfsd.policy.clocks import cap_at, floor_mhz, stretch
from dvfsd.records import Terms

RUNG = 1.11  # Between probes. One rung too far costs at most this for one window.
LEAST_STEP = 0.025  # A probe this close to a measured cap teaches nothing.
CLEARLY_OVER = 0.02  # Past the budget. Other nodes' caps alone can hold the job at its budget.
# Probes may spend what this much more of the job will earn. Beyond that they wait for a later reference.
CREDIT_S = 25.0
RUNG_COST_S = (RUNG - 1) * WINDOW_S


def _next_rung_mhz(curve: Curve, terms: Terms, budget: float) -> int | None:
    phase, deepest = curve.phase, curve.points[-1]
    ratio = RUNG
    while ratio < (1 + deepest.stretch) * (1 + LEAST_STEP):
        ratio *= RUNG
    wanted_mhz = max(phase.reference_mhz / ratio, floor_mhz(terms, phase.work_class))
    cap_mhz = cap_at(terms.card, wanted_mhz, phase.reference_mhz)
    if stretch(phase.reference_mhz, cap_mhz) < deepest.stretch + LEAST_STEP:
        return None
    if not usable_signals(phase):
        return cap_mhz if ratio - 1 <= budget else None  # Only its power is left to learn.
    saturated = is_saturated(phase) and deepest.stretch
    slowdown = shown_slowdown(phase, min(phase.capped)) if saturated else deepest.slowdown
    return cap_mhz if slowdown <= budget + CLEARLY_OVER else None


def _between_rungs_mhz(curve: Curve, terms: Terms, budget: float) -> int | None:
    """Where the budget never bound, look more closely on either side of the least energy."""
    if curve.points[-1].at_most > budget:
        return None
    least = min(curve.points, key=lambda point: point.energy_ratio)
    for upper, lower in pairwise(curve.points):
        wide = (1 + lower.stretch) / (1 + upper.stretch) >= WIDE_GAP
        if wide and least in (upper, lower):
            reference_mhz = curve.phase.reference_mhz
            middle_mhz = reference_mhz / (1 + (upper.stretch + lower.stretch) / 2)
            cap_mhz = cap_at(
                terms.card, max(middle_mhz, floor_mhz(terms, curve.phase.work_class)), reference_mhz
            )
            if cap_mhz not in curve.phase.capped:
                return cap_mhz
    return None


def _next_probe_mhz(team: Team, uuid: str) -> int | None:
    curve, terms = team.members[uuid].curve, team.terms[uuid]
    # A card that visibly waits has shown its slack already.
    if curve is None or curve.pace or curve.phase.surveyed_for >= team.budget:
        return None
    return _next_rung_mhz(curve, terms, team.budget) or _between_rungs_mhz(curve, terms, team.budget)


def may_probe(team: Team) -> bool:
    return not caution(team) and team.balance_s + team.budget * CREDIT_S >= RUNG_COST_S


def next_probes(team: Team) -> dict[str, int]:
    """The caps to probe in the next window, by GPU. Empty when the survey is over.

    GPUs that do the same work probe together, so that their costs overlap. Others take turns: probed beside
    the card that sets the pace, a card with slack would look just as costly.
    """
    for group in groups(team):
        probes = {uuid: cap_mhz for uuid in group if (cap_mhz := _next_probe_mhz(team, uuid))}
        if 2 * len(probes) >= len(group):  # A minority that wants to go on has been misled by noise.
            return probes
    return {}
