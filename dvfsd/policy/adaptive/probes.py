"""Probes: after a reference, a moment at each rung of a ladder of clocks, to learn what lies below the cap.

A node whose cap is above the pace setter's takes the job's slowdown for its own. So a job on several nodes
passes down the ladder after every reference, all on one rung at a time, and such a node finds that it can go
lower for free. Other jobs try each rung once.
"""

import math
from itertools import pairwise

from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.team import ALIKE, Team

RUNG = 0.07  # The most that a rung adds to the slowdown. A small budget has smaller ones.
TOO_SLOW = 1.5  # Of the budget. A descent ends here,
TOO_SLOW_ON_NODES = 2.0  # or further on, well past the slowdown that the job's other nodes may be causing.
FREE = 0.0075  # While another GPU is probed, a GPU keeps a cap that slows the job less than this.


def probes(team: Team, rung: int) -> dict[str, int]:
    """The GPUs to probe now, and their caps. `rung` counts the steps since the reference.

    GPUs that do the same work probe together, so that their costs overlap. So do those with a share of the
    work so small that the step should cost nothing. Others take turns.
    """
    models = {uuid: curve.model for uuid, curve in team.curves.items()}
    wishes = {uuid: mhz for uuid in models if (mhz := _next_mhz(team, uuid, rung))}
    wanted = [uuid for uuid in wishes if all(peer in wishes for peer in team.alike(uuid))]
    loads = {uuid: model.load * (1 + model.safe_bound(wishes.get(uuid))) for uuid, model in models.items()}
    most_load = max(model.load for model in models.values()) * (1 + ALIKE / 2)
    chosen = [uuid for uuid in wanted if loads[uuid] <= most_load]
    if wanted and not chosen:
        chosen = team.alike(min(wanted, key=lambda uuid: models[uuid].load))
    return {uuid: wishes[uuid] for uuid in chosen}


def free_mhz(team: Team, uuid: str) -> int | None:
    """The lowest cap that is known to cost nothing, but none below that which the GPU may keep."""
    free = [each.cap_mhz for each in team.curves[uuid].measured if each.slowdown.value <= FREE]
    kept_mhz = team.kept_mhz.get(uuid)
    return max(min(free), kept_mhz) if free and kept_mhz else None


def _next_mhz(team: Team, uuid: str, rung: int) -> int | None:
    """The next rung, unless the cap before it was too slow."""
    curve, ladder = team.curves[uuid], _ladder(team.curves[uuid], team.budget)
    measured = {each.cap_mhz: each.slowdown.value for each in curve.measured}
    most = team.budget * (TOO_SLOW_ON_NODES if team.spans_nodes else TOO_SLOW)
    if team.spans_nodes:
        passed = [mhz for mhz in ladder[:rung] if mhz < (team.kept_mhz[uuid] or math.inf)]
        ladder = [mhz for mhz in ladder[rung : rung + 1] if mhz < (team.kept_mhz[uuid] or math.inf)]
    else:
        passed = [*measured, *filter(None, [team.probes.get(uuid)])]
    above_mhz = min(passed, default=curve.terms.card.clocks_mhz[-1])
    if team.bound_reason(uuid) or measured.get(above_mhz, curve.at(above_mhz).at_most) > most:
        return None
    return next((mhz for mhz in ladder if mhz < above_mhz and curve.model.safe_bound(mhz)), None)


def _ladder(curve: Curve, budget: float) -> list[int]:
    """From the top clock to the floor, and so the same on every node."""
    rungs, lowest_mhz = [curve.terms.card.clocks_mhz[-1]], curve.lowest_mhz
    for mhz, next_mhz in pairwise((*reversed(curve.terms.card.clocks_mhz[:-1]), 0)):
        if mhz >= lowest_mhz and next_mhz < max(rungs[-1] / (1 + min(RUNG, 4 * budget)), lowest_mhz):
            rungs.append(mhz)
    return rungs[1:]
