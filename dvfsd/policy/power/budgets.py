"""Sharing power budgets among GPUs, on top of the clock policy's decisions.

Every few seconds each card's demand is filled, evenly, as far as its budgets reach. A limit comes down at
once. It goes up only when the budget has room even if every write that is not yet confirmed goes the worse
way, since each card's limit is written by a thread of its own, in no promised order.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.curves import point_at
from dvfsd.config.matching import matches
from dvfsd.config.schema import NODE_BUDGET, Config, Schedule
from dvfsd.errors import InputError
from dvfsd.records import (
    Card,
    Decision,
    Instant,
    Lever,
    Mode,
    Observation,
    PolicyName,
    PowerBudget,
    Profile,
    Terms,
    WorkClass,
)
from dvfsd.text import printable

PLAN_S = 5.0  # Long enough for a card to settle under its limit and to show its peaks.
UNRESPONSIVE_S = 3.0  # With no sample, or no sign of a lowering, a card is no longer counted on.
HEADROOM = 1.1  # Over a card's peak draw, so that noise does not throttle it.
WORTHWHILE_SHARE = 0.03  # A new plan must move some card by this much of its limit as found.
GRAIN_W = 5.0  # Watts are handed out in pieces of this size.
WAITING_CLASSES = (WorkClass.MEMORY, WorkClass.COMMUNICATION)  # Past some clock, more watts buy no work.


class _Gpu(Struct, frozen=True):
    found_w: float  # The limit as found: the most that it may be given.
    exposed_w: float  # The most that its limit may be, now or when a write in flight lands.
    seen_s: float
    sampled: bool = False  # Until then, `found_w` is a guess and `seen_s` is when the wait began.
    asked_w: float = math.inf
    asked_s: float = -math.inf
    demand_w: float = math.inf  # Its greatest need over the last whole period that showed one.
    peak_need_w: float = math.inf  # And over this one so far. A first period is too short to judge by.
    throttled_s: float = -math.inf  # When its power limit last held it back.

    @property
    def held_back(self) -> bool:
        return self.seen_s - self.throttled_s < PLAN_S


class _Basis(Struct, frozen=True):
    """What a plan must fit. A change to it cannot wait for the next plan."""

    budgets: tuple[PowerBudget, ...] = ()
    ranges_w: Mapping[str, tuple[float, float]] = {}  # The least and the most that each card can be given.


class PowerState(Struct, frozen=True):
    gpus: Mapping[str, _Gpu] = {}
    basis: _Basis = _Basis()
    plan_w: Mapping[str, float] = {}
    planned_s: float = -math.inf


def power_budgets(
    config: Config, cards: Collection[Card], window: Schedule | None = None
) -> tuple[PowerBudget, ...]:
    budgets = []
    if node_w := (window and window.gpu_power_budget_watts) or config.gpu_power_budget_watts:
        budgets.append(PowerBudget(NODE_BUDGET, frozenset(card.uuid for card in cards), node_w))
    for group in config.power_groups:
        members: dict[str, set[str]] = {}
        for card in cards:
            if any(matches(match, card) for match in group.match):
                name = f"{group.name}/{card.board or card.uuid}" if group.per_board else group.name
                members.setdefault(name, set()).add(card.uuid)
        budgets += [PowerBudget(name, frozenset(uuids), group.watts) for name, uuids in members.items()]
    return tuple(budget for budget in budgets if budget.uuids)


def check_power_budgets(config: Config, cards: Collection[Card]) -> None:
    for window in (None, *config.schedules):
        for budget in power_budgets(config, cards, window):
            least_w = sum(_least_w(card) for card in cards if card.uuid in budget.uuids)
            if budget.limit_w < least_w:
                key = "gpu_power_budget_watts" + (f" of schedule '{window.name}'" if window else "")
                if budget.name != NODE_BUDGET:
                    key = f"power group '{budget.name}'"
                raise InputError(
                    f"{printable(key)} is {budget.limit_w:g} W, but the lowest "
                    f"power limits of its GPUs add up to {least_w:g} W. Raise it to at least that."
                )


def share_power(
    state: PowerState,
    budgets: Sequence[PowerBudget],
    terms: Mapping[str, Terms],
    observations: Sequence[Observation],
    decisions: Mapping[str, Decision],
    now: Instant,
) -> tuple[PowerState, dict[str, Decision]]:
    if not budgets:
        return PowerState(), dict(decisions)
    now_s = now.monotonic_s
    gpus = {
        uuid: state.gpus.get(uuid) or _unseen(terms[uuid].card, now_s)
        for uuid in terms
        if any(uuid in budget.uuids for budget in budgets)
    }
    for seen in observations:
        if seen.uuid in gpus:
            gpus[seen.uuid] = _observe(gpus[seen.uuid], seen, terms[seen.uuid])
    gpus = {uuid: _expect(gpu, terms[uuid], now_s) for uuid, gpu in gpus.items()}

    basis = _Basis(tuple(budgets), {uuid: _range_w(gpu, terms[uuid], now_s) for uuid, gpu in gpus.items()})
    if due := now_s - state.planned_s >= PLAN_S:
        gpus = {
            uuid: replace(g, demand_w=g.peak_need_w or g.demand_w, peak_need_w=0.0)
            for uuid, g in gpus.items()
        }
        state = replace(state, planned_s=now_s)
    if due or basis != state.basis:
        plan_w = _plan(
            basis, {uuid: min(gpus[uuid].demand_w, _own_limit_w(decisions[uuid])) for uuid in gpus}
        )
        if basis != state.basis or _worthwhile(plan_w, state.plan_w, gpus):
            state = replace(state, basis=basis, plan_w=plan_w)

    shared = dict(decisions)
    for uuid in (uuid for uuid in gpus if _can_limit(terms[uuid])):
        if gpus[uuid].sampled and _responds(gpus[uuid], now_s):
            wanted_w = min(state.plan_w[uuid], _own_limit_w(decisions[uuid]))
            gpus[uuid] = _ask(gpus, uuid, wanted_w, budgets, now_s)
        if gpus[uuid].asked_w < math.inf:
            shared[uuid] = _lay_over(decisions[uuid], gpus[uuid], *_tightest(uuid, state))
    return replace(state, gpus=gpus), shared


# What is known of each card.


def _has_lever(card: Card) -> bool:
    return Lever.POWER_LIMIT in card.levers and card.min_power_limit_w is not None


def _can_limit(terms: Terms) -> bool:
    return terms.mode is Mode.CONTROL and _has_lever(terms.card)


def _least_w(card: Card) -> float:
    return (card.min_power_limit_w if _has_lever(card) else card.default_power_limit_w) or 0.0


def _unseen(card: Card, now_s: float) -> _Gpu:
    most_w = card.max_power_limit_w or card.default_power_limit_w or 0.0
    return _Gpu(found_w=card.default_power_limit_w or most_w, exposed_w=most_w, seen_s=now_s)


def _observe(gpu: _Gpu, seen: Observation, terms: Terms) -> _Gpu:
    ours_w = seen.setting.power_limit_w
    untouched = ours_w is None and (seen.settled or not gpu.sampled)
    found_w = (seen.power_limit_w if untouched else None) or gpu.found_w
    limit_w = max(ours_w or found_w, seen.power_limit_w or 0.0)
    # Once a window has begun after the latest request, no earlier request can still be on its way.
    in_flight_w = min(gpu.asked_w, found_w) if seen.start_s > gpu.asked_s else gpu.exposed_w
    return replace(
        gpu,
        found_w=found_w,
        exposed_w=max(limit_w, in_flight_w),
        seen_s=seen.end_s,
        sampled=True,
        peak_need_w=max(gpu.peak_need_w, _need_w(seen, terms.profile) if _shows_need(seen, terms) else 0.0),
        throttled_s=seen.end_s if "power" in (seen.throttles or ()) else gpu.throttled_s,
    )


def _expect(gpu: _Gpu, terms: Terms, now_s: float) -> _Gpu:
    """Allow for a card that may be restored at any moment: it is only observed, or is out of touch."""
    if not _can_limit(terms):
        return replace(gpu, exposed_w=max(gpu.exposed_w, gpu.found_w), asked_w=math.inf)
    if now_s - gpu.seen_s > UNRESPONSIVE_S:
        return replace(gpu, exposed_w=max(gpu.exposed_w, gpu.found_w))
    return gpu


def _responds(gpu: _Gpu, now_s: float) -> bool:
    ignores_us = gpu.exposed_w > gpu.asked_w and now_s - gpu.asked_s > UNRESPONSIVE_S
    return now_s - gpu.seen_s <= UNRESPONSIVE_S and not ignores_us


def _range_w(gpu: _Gpu, terms: Terms, now_s: float) -> tuple[float, float]:
    if _can_limit(terms) and _responds(gpu, now_s):
        return min(_least_w(terms.card), gpu.found_w), gpu.found_w
    return gpu.exposed_w, gpu.exposed_w


# The plan.


def _shows_need(seen: Observation, terms: Terms) -> bool:
    """A limit that followed the draw under an adaptive cap would throttle the next reference.

    The policy would then cap from that lower clock, and start afresh each time that the limit moved.
    """
    takes_references = terms.policy is PolicyName.ADAPTIVE and not terms.latency_sensitive
    tuned = takes_references and seen.setting.cap_mhz is not None and seen.work_class is not WorkClass.IDLE
    return seen.settled and (not tuned or "power" in (seen.throttles or ()))


def _need_w(seen: Observation, profile: Profile) -> float:
    """The watts that a card would turn into work, going by one observation."""
    if seen.power_w is None:
        return math.inf
    throttled = "power" in (seen.throttles or ())
    enough_mhz = profile.fixed_clocks_mhz.get(seen.work_class)
    if seen.work_class in WAITING_CLASSES and enough_mhz and seen.sm_mhz:
        curve = profile.curves[seen.work_class]
        ratio = point_at(curve, enough_mhz).relative_power / point_at(curve, seen.sm_mhz).relative_power
        return seen.power_w * (ratio if throttled else min(ratio, 1.0)) * HEADROOM
    return math.inf if throttled else seen.power_w * HEADROOM


def _own_limit_w(decision: Decision) -> float:
    """The clock policy's limit, on a card that has no other lever."""
    return decision.setting.power_limit_w or math.inf


def _plan(basis: _Basis, demands_w: Mapping[str, float]) -> dict[str, float]:
    """From every card's minimum, meet the demands. Then hand out the rest, for work that has yet to start."""
    plan_w = {uuid: least_w for uuid, (least_w, _) in basis.ranges_w.items()}
    _fill(plan_w, basis, demands_w)
    _fill(plan_w, basis, dict.fromkeys(plan_w, math.inf))
    return plan_w


def _fill(plan_w: dict[str, float], basis: _Basis, goals_w: Mapping[str, float]) -> None:
    """Give each grain to the card that has the smallest share of its limit as found."""
    room_w = {budget: _room_w(budget, plan_w) for budget in basis.budgets}
    queue = sorted((plan_w[uuid] / most_w, uuid) for uuid, (_, most_w) in basis.ranges_w.items() if most_w)
    while queue:
        _, uuid = heapq.heappop(queue)
        most_w = basis.ranges_w[uuid][1]
        budgets = [budget for budget in room_w if uuid in budget.uuids]
        grain_w = min(GRAIN_W, most_w - plan_w[uuid], *(math.floor(room_w[budget]) for budget in budgets))
        if grain_w > 0 and plan_w[uuid] < goals_w[uuid]:
            plan_w[uuid] += grain_w
            for budget in budgets:
                room_w[budget] -= grain_w
            heapq.heappush(queue, (plan_w[uuid] / most_w, uuid))


def _worthwhile(new_w: Mapping[str, float], old_w: Mapping[str, float], gpus: Mapping[str, _Gpu]) -> bool:
    return any(abs(new_w[uuid] - old_w[uuid]) > gpus[uuid].found_w * WORTHWHILE_SHARE for uuid in gpus)


def _room_w(budget: PowerBudget, limits_w: Mapping[str, float]) -> float:
    return budget.limit_w - sum(limit_w for uuid, limit_w in limits_w.items() if uuid in budget.uuids)


# Carrying it out.


def _ask(
    gpus: Mapping[str, _Gpu], uuid: str, wanted_w: float, budgets: Iterable[PowerBudget], now_s: float
) -> _Gpu:
    gpu = gpus[uuid]
    if wanted_w == gpu.asked_w:
        return gpu
    asking = replace(gpu, asked_w=wanted_w, asked_s=now_s, exposed_w=max(gpu.exposed_w, wanted_w))
    if wanted_w < gpu.asked_w:
        return asking
    exposed_w = {other: gpus[other].exposed_w for other in gpus} | {uuid: asking.exposed_w}
    fits = all(_room_w(budget, exposed_w) >= 0 for budget in budgets if uuid in budget.uuids)
    return asking if fits else gpu


def _tightest(uuid: str, state: PowerState) -> tuple[PowerBudget, float]:
    """The card's budget with the least room, and that room. Of those that are full, the smallest."""
    rooms_w = {b: _room_w(b, state.plan_w) for b in state.basis.budgets if uuid in b.uuids}
    budget = min(rooms_w, key=lambda budget: (rooms_w[budget] // GRAIN_W, len(budget.uuids)))
    return budget, rooms_w[budget]


def _lay_over(decision: Decision, gpu: _Gpu, budget: PowerBudget, room_w: float) -> Decision:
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
