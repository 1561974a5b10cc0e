"""Which caps to probe next. A new phase steps down a ladder that is the same on every node of the job."""

from dvfsd.policy.clocks import cap_at, floor_mhz, stretch
from dvfsd.policy.curve import Curve
from dvfsd.policy.slowdown import is_saturated, shown_slowdown, usable_signals
from dvfsd.policy.team import Team, caution
from dvfsd.records import Terms

RUNG = 1.11  # Between probes. One rung too far costs at most this for one window.
LEAST_STEP = 0.025  # A probe this close to a measured cap teaches nothing.
CLEARLY_OVER = 0.02  # Past the budget. Other nodes' caps alone can hold the job at its budget.
OVERDRAFT_S = 1.0  # Probing stops at this debt, and goes on after a later reference.
ALIKE = 0.06  # Data-parallel peers agree within this. Unequal shares of work do not.


def _next_rung_mhz(curve: Curve, terms: Terms, budget: float) -> int | None:
    phase, deepest = curve.phase, curve.points[-1]
    ratio = RUNG
    while ratio < (1 + deepest.stretch) * (1 + LEAST_STEP):
        ratio *= RUNG
    wanted_mhz = max(phase.reference_mhz / ratio, floor_mhz(terms, phase.work_class))
    cap_mhz = cap_at(terms.card, wanted_mhz, phase.reference_mhz)
    next_stretch = stretch(phase.reference_mhz, cap_mhz)
    if next_stretch < deepest.stretch + LEAST_STEP:
        return None
    if is_saturated(phase) and deepest.stretch:
        promising = shown_slowdown(phase, min(phase.capped)) <= budget + CLEARLY_OVER
    else:
        promising = bool(usable_signals(phase)) or curve.paced
        promising = promising and deepest.slowdown <= budget + CLEARLY_OVER
    # A rung that is within the budget in any case is worth its power reading.
    return (
        cap_mhz
        if promising or next_stretch <= budget or deepest.at_most * RUNG + RUNG - 1 <= budget
        else None
    )


def _alike(team: Team, one: str, other: str) -> bool:
    first, second = team.members[one].curve, team.members[other].curve
    if first is None or second is None or team.terms[one].card.name != team.terms[other].card.name:
        return False
    these, those = first.phase.reference, second.phase.reference
    pairs = [(these.rates_pct[signal], those.rates_pct.get(signal)) for signal in usable_signals(first.phase)]
    return all(
        that is not None and abs(this.mean - that.mean) <= ALIKE * this.mean + 3 * (this.error + that.error)
        for this, that in [(these.busy_share, those.busy_share), *pairs]
    )


def next_probes(team: Team) -> dict[str, int]:
    """The caps to probe in the next window, by GPU. Empty when the survey is over.

    GPUs that do the same work probe together, so that their costs overlap. Others take turns: probed beside
    the card that sets the pace, a card with slack would look just as costly.
    """
    if caution(team) or team.balance_s < -OVERDRAFT_S or team.budget == 0:
        return {}
    rungs = {
        uuid: cap_mhz
        for uuid, member in team.members.items()
        if uuid in team.tuned
        and member.curve
        and (cap_mhz := _next_rung_mhz(member.curve, team.terms[uuid], team.budget))
    }
    first = next(iter(rungs), "")
    return {uuid: cap_mhz for uuid, cap_mhz in rungs.items() if _alike(team, first, uuid)}
