"""Probes: a moment at a cap one step below the lowest so far, to learn what lies there."""

from dvfsd.policy.adaptive.account import MOST_ALLOWED
from dvfsd.policy.adaptive.curve import lowest_mhz
from dvfsd.policy.adaptive.team import ALIKE, Step, Team
from dvfsd.policy.reasons import Cause

PROBE_STEP = 0.07  # The most that a probe adds to the slowdown. A small budget takes smaller steps.
FREE = 0.0075  # While another GPU is probed, a GPU keeps a cap that slows the job less than this.


def probes(team: Team) -> dict[str, int | None]:
    """Every GPU's cap for the next probe, or nothing if none is wanted.

    GPUs that do the same work probe together, so that their costs overlap. So do those with a share of the
    work so small that the step should cost nothing. Others take turns.
    """
    by_load = sorted(team.curves, key=lambda uuid: team.curves[uuid].model.load)
    wanted = {uuid: cap_mhz for uuid in by_load if (cap_mhz := _next_mhz(team, uuid))}
    if not wanted:
        return {}
    first, most_load = next(iter(wanted)), team.curves[by_load[-1]].model.load
    models = {uuid: team.curves[uuid].model for uuid in wanted}
    chosen = [
        uuid
        for uuid, model in models.items()
        if model.load * (1 + model.safe_bound(wanted[uuid])) <= most_load * (1 + ALIKE / 2)
    ] or [uuid for uuid in wanted if team.alike(first, uuid)]
    return {uuid: wanted[uuid] if uuid in chosen else _free_mhz(team, uuid) for uuid in team.terms}


def _next_mhz(team: Team, uuid: str) -> int | None:
    member, terms, curve, budget = team.members[uuid], team.terms[uuid], team.curves[uuid], team.budget
    if team.bound_reason(uuid):
        return None
    above_mhz, bound = terms.card.clocks_mhz[-1], 0.0
    if curve.measured:
        deepest = curve.measured[-1]
        above_mhz, bound = deepest.cap_mhz, deepest.safe_bound
        saw_no_work = member.plan.cause is Cause.PROBE and (member.plan.cap_mhz or above_mhz) < above_mhz
        # A descent goes on past the slowdown that the job's other nodes may cause. It does not start
        # again so lightly, since a node that probes at the same time would take the delay for its own.
        if deepest.slowdown > (MOST_ALLOWED if team.step is Step.PROBE else 1.0) * budget or saw_no_work:
            return None
    # A GPU that waits for another can lose that time for free.
    bound = max((1 + bound) * (1 + min(PROBE_STEP, 4 * budget)), 1 / curve.model.own_share) - 1
    caps_mhz = (mhz for mhz in terms.card.clocks_mhz if lowest_mhz(curve, terms) <= mhz < above_mhz)
    return next((mhz for mhz in caps_mhz if 0 < curve.model.safe_bound(mhz) <= bound), None)


def _free_mhz(team: Team, uuid: str) -> int | None:
    measured = team.curves[uuid].measured if uuid in team.curves else ()
    return min((each.cap_mhz for each in measured if each.slowdown <= FREE), default=None)
