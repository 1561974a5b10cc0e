"""Dividing the budgets' watts among the cards.

A budget bounds the sum of some cards' power limits, and a card may be in several. A plan gives each card a
limit. A card's demand is the watts that it wants, in part estimated from its profile of power against clock.
"""

import heapq
import math
from collections.abc import Mapping

from msgspec import Struct

from dvfsd.policy.power.budgets import (
    room_in_w,
)
from dvfsd.policy.power.demand import Demand
from dvfsd.policy.records import PowerBudget

GRAIN_W = 5.0  # Watts are handed out in pieces of this size.


class Constraints(Struct, frozen=True):
    """What a plan must fit. Plans are made every few seconds, and at once when this changes."""

    budgets: tuple[PowerBudget, ...] = ()
    ranges_w: Mapping[str, tuple[float, float]] = {}  # The least and the most that each card can be given.


def allocate(constraints: Constraints, demands: Mapping[str, Demand]) -> dict[str, float]:
    """From every card's lowest limit, hand out watts in three rounds, each while the budgets have room.

    First come the watts that buy work, then those that keep a card clear of its limit, since the profile
    only estimates which watts buy none. The rest is spread evenly, for work that has yet to start.
    """
    plan_w = {uuid: least_w for uuid, (least_w, _) in constraints.ranges_w.items()}
    _fill(plan_w, constraints, {uuid: demand.useful_w for uuid, demand in demands.items()})
    _fill(plan_w, constraints, {uuid: demand.unthrottled_w for uuid, demand in demands.items()})
    _fill(plan_w, constraints, dict.fromkeys(plan_w, math.inf))
    return plan_w


def _fill(plan_w: dict[str, float], constraints: Constraints, goals_w: Mapping[str, float]) -> None:
    """Raise the plan towards these goals, a few watts at a time, while the budgets have room.

    Each piece goes to the card whose planned limit is the smallest share of the most that it can be given.
    """
    room_w = {budget: room_in_w(budget, plan_w) for budget in constraints.budgets}
    queue = sorted(
        (plan_w[uuid] / most_w, uuid) for uuid, (_, most_w) in constraints.ranges_w.items() if most_w
    )
    while queue:
        _, uuid = heapq.heappop(queue)
        most_w = constraints.ranges_w[uuid][1]
        budgets = [budget for budget in room_w if uuid in budget.uuids]
        grain_w = min(GRAIN_W, most_w - plan_w[uuid], *(math.floor(room_w[budget]) for budget in budgets))
        if grain_w > 0 and plan_w[uuid] < goals_w[uuid]:
            plan_w[uuid] += grain_w
            for budget in budgets:
                room_w[budget] -= grain_w
            heapq.heappush(queue, (plan_w[uuid] / most_w, uuid))
