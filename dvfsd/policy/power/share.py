"""Sharing power budgets among GPUs, on top of the clock policy's decisions.

Every few seconds each card's demand is filled, evenly, as far as its budgets reach. A limit comes down at
once. It goes up only when the budget has room even if every write that is not yet confirmed goes the worse
way, since each card's limit is written by a thread of its own, in no promised order.

A card's limit as found (`found_w`) is the one that it had before dvfsd lowered it, and is the most that it is
ever given. `asked_w` is the limit that dvfsd last requested, and `upper_bound_w` is the most that the limit
may be, now or when a write in flight lands.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.instant import Instant
from dvfsd.policy.power.allocate import GRAIN_W, Constraints, allocate
from dvfsd.policy.power.budgets import room_in_w
from dvfsd.policy.power.limits import (
    PLAN_S,
    CardPower,
    allowing_for_restore,
    can_limit,
    limit_range_w,
    observed,
    responds,
    unseen,
)
from dvfsd.policy.records import Decision, PowerBudget, Terms
from dvfsd.sampler.records import Observation

WORTHWHILE_SHARE = 0.03  # A new plan must move some card by this much of its limit as found.


class PowerState(Struct, frozen=True):
    gpus: Mapping[str, CardPower] = {}
    constraints: Constraints = Constraints()
    plan_w: Mapping[str, float] = {}
    planned_s: float = -math.inf


def share_power(
    state: PowerState,
    budgets: Sequence[PowerBudget],
    terms: Mapping[str, Terms],
    observations: Sequence[Observation],
    decisions: Mapping[str, Decision],
    now: Instant,
) -> tuple[PowerState, dict[str, Decision]]:
    """Take in one cycle, and return the new state and the decisions with their power limits added."""
    if not budgets:
        return PowerState(), dict(decisions)
    now_s = now.monotonic_s
    gpus = {
        uuid: state.gpus.get(uuid) or unseen(terms[uuid].card, now_s)
        for uuid in terms
        if any(uuid in budget.uuids for budget in budgets)
    }
    for seen in observations:
        if seen.uuid in gpus:
            gpus[seen.uuid] = observed(gpus[seen.uuid], seen, terms[seen.uuid])
    gpus = {uuid: allowing_for_restore(gpu, terms[uuid], now_s) for uuid, gpu in gpus.items()}

    constraints = Constraints(
        tuple(budgets), {uuid: limit_range_w(gpu, terms[uuid], now_s) for uuid, gpu in gpus.items()}
    )
    if due := now_s - state.planned_s >= PLAN_S:
        gpus = {uuid: gpu.next_period() for uuid, gpu in gpus.items()}
        state = replace(state, planned_s=now_s)
    if due or constraints != state.constraints:
        demands = {uuid: gpu.demand.at_most(_own_limit_w(decisions[uuid])) for uuid, gpu in gpus.items()}
        plan_w = allocate(constraints, demands)
        if constraints != state.constraints or _worthwhile(plan_w, state.plan_w, gpus):
            state = replace(state, constraints=constraints, plan_w=plan_w)

    shared = dict(decisions)
    rooms_w = {budget: room_in_w(budget, state.plan_w) for budget in state.constraints.budgets}
    for uuid in (uuid for uuid in gpus if can_limit(terms[uuid])):
        if gpus[uuid].sampled and responds(gpus[uuid], now_s):
            wanted_w = min(state.plan_w[uuid], _own_limit_w(decisions[uuid]))
            gpus[uuid] = _ask(gpus, uuid, wanted_w, budgets, now_s)
        if gpus[uuid].asked_w < math.inf:
            shared[uuid] = _with_limit(decisions[uuid], gpus[uuid], *_tightest(uuid, rooms_w))
    return replace(state, gpus=gpus), shared


def _own_limit_w(decision: Decision) -> float:
    """The power limit that the clock policy chose in place of a clock cap, or infinity if it chose none."""
    return decision.setting.power_limit_w or math.inf


def _worthwhile(
    new_w: Mapping[str, float], old_w: Mapping[str, float], gpus: Mapping[str, CardPower]
) -> bool:
    return any(abs(new_w[uuid] - old_w[uuid]) > gpus[uuid].found_w * WORTHWHILE_SHARE for uuid in gpus)


def _ask(
    gpus: Mapping[str, CardPower], uuid: str, wanted_w: float, budgets: Iterable[PowerBudget], now_s: float
) -> CardPower:
    """Request a limit for a card. A rise is left for later unless its budgets have room in the worst case."""
    gpu = gpus[uuid]
    if wanted_w == gpu.asked_w:
        return gpu
    asking = replace(gpu, asked_w=wanted_w, asked_s=now_s, upper_bound_w=max(gpu.upper_bound_w, wanted_w))
    if wanted_w < gpu.asked_w:
        return asking
    upper_bound_w = {other: gpus[other].upper_bound_w for other in gpus} | {uuid: asking.upper_bound_w}
    fits = all(room_in_w(budget, upper_bound_w) >= 0 for budget in budgets if uuid in budget.uuids)
    return asking if fits else gpu


def _tightest(uuid: str, rooms_w: Mapping[PowerBudget, float]) -> tuple[PowerBudget, float]:
    """The card's budget with the fewest watts to spare, and those watts.

    Budgets tie if they could spare as many of the `GRAIN_W` steps in which watts are handed out, as full ones
    do. The one with the fewest GPUs is then chosen.
    """
    own = (budget for budget in rooms_w if uuid in budget.uuids)
    budget = min(own, key=lambda budget: (rooms_w[budget] // GRAIN_W, len(budget.uuids)))
    return budget, rooms_w[budget]


def _with_limit(decision: Decision, gpu: CardPower, budget: PowerBudget, room_w: float) -> Decision:
    """The decision with the card's power limit, and with the budget as its reason if that is what binds."""
    if gpu.asked_w == decision.setting.power_limit_w and room_w >= 0:
        return decision
    decision = replace(decision, setting=replace(decision.setting, power_limit_w=gpu.asked_w))
    what = f"the {budget.limit_w:g} W power budget '{budget.name}'"
    if room_w < 0:
        reason = f"Limited to {gpu.asked_w:g} W, yet {what} is {-room_w:g} W too low for its GPUs' limits."
    elif gpu.held_back and gpu.asked_w < gpu.found_w:
        reason = f"Limited to {gpu.asked_w:g} W, its share of {what}."
    elif decision.setting.cap_mhz is None and gpu.asked_w < gpu.found_w:
        return replace(
            decision, reason=f"{decision.reason.rstrip('.')}; {what} limits it to {gpu.asked_w:g} W."
        )
    else:
        return decision
    return replace(decision, reason=reason, cause="power_budget")
