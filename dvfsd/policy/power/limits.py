"""What is known of each card's power limit, allowing for writes that may not have landed yet.

Limits are lowered to keep a power budget, and are planned once in each period of `PLAN_S`. A card's demand is
the watts that it wants. A controller is the node's management controller, which can enforce a lower limit of
its own. To restore a card is to put back the limit that it was found with.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Mode
from dvfsd.gpu.records import Card
from dvfsd.policy.power.budgets import (
    has_power_lever,
    lowest_limit_w,
)
from dvfsd.policy.power.demand import NO_DEMAND, UNBOUNDED, Demand, demand_in
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation

PLAN_S = 5.0  # Limits are planned this often, which lets a card settle under its limit and show its peaks.
# A card is no longer counted on if it gives no sample, or does not lower its limit, for this long.
UNRESPONSIVE_S = 3.0
# A laptop's limit wanders as it trades watts with the CPU. A change of this share hardly moves a clock.
LIMIT_TOLERANCE = 0.05


class CardPower(Struct, frozen=True):
    found_w: float  # The limit as found: the most that it may be given.
    upper_bound_w: float  # The most that its limit may be, now or when a write in flight lands.
    seen_s: float  # When it was last sampled.
    # Until the card has been sampled, `found_w` is a guess and `seen_s` is when the wait began.
    sampled: bool = False
    asked_w: float = math.inf  # The limit that dvfsd last requested, at `asked_s`.
    asked_s: float = -math.inf
    demand: Demand = UNBOUNDED  # Its greatest demand in the last whole period that showed one.
    # Its greatest demand in this period. It starts unbounded, since the card is seen for only a part of its
    # first period.
    peak: Demand = UNBOUNDED
    throttled_s: float = -math.inf  # When its power limit last held it back.

    @property
    def held_back(self) -> bool:
        return self.seen_s - self.throttled_s < PLAN_S

    def next_period(self) -> "CardPower":
        return replace(self, demand=self.demand if self.peak == NO_DEMAND else self.peak, peak=NO_DEMAND)


def controller_limit_w(seen: Observation) -> float | None:
    """The limit that something outside the driver's clients enforces, if it is below the requested one."""
    enforced_w, requested_w = seen.power_limit_w, seen.requested_limit_w
    return enforced_w if enforced_w and requested_w and enforced_w < requested_w else None


def limit_moved(before: Observation, now: Observation) -> bool:
    """Whether someone else has changed the limit. Under dvfsd's own, only a controller's change shows."""
    if before.setting.power_limit_w or now.setting.power_limit_w:
        return controller_limit_w(before) != controller_limit_w(now)
    before_w, now_w = before.power_limit_w, now.power_limit_w
    return bool(before_w and now_w and not math.isclose(before_w, now_w, rel_tol=LIMIT_TOLERANCE))


def can_limit(terms: Terms) -> bool:
    return terms.mode is Mode.CONTROL and has_power_lever(terms.card)


def unseen(card: Card, now_s: float) -> CardPower:
    """What is assumed of a card before its first sample: its limit may be the highest that it allows."""
    most_w = card.max_power_limit_w or card.default_power_limit_w or 0.0
    return CardPower(found_w=card.default_power_limit_w or most_w, upper_bound_w=most_w, seen_s=now_s)


def observed(gpu: CardPower, seen: Observation, terms: Terms) -> CardPower:
    """Bring what is known of a card's limit and demand up to date with one observation."""
    ours_w = seen.setting.power_limit_w
    untouched = ours_w is None and (seen.settled or not gpu.sampled)
    # A management controller may lift its lower limit at any moment, so only the requested one is counted on.
    requested_w = seen.requested_limit_w or seen.power_limit_w
    found_w = (requested_w if untouched else None) or gpu.found_w
    limit_w = max(ours_w or found_w, requested_w or 0.0)
    # Once a poll's interval has begun after the latest request, no earlier request can still be on its way.
    in_flight_w = min(gpu.asked_w, found_w) if seen.start_s > gpu.asked_s else gpu.upper_bound_w
    return replace(
        gpu,
        found_w=found_w,
        upper_bound_w=max(limit_w, in_flight_w),
        seen_s=seen.end_s,
        sampled=True,
        peak=gpu.peak.at_least(demand_in(seen, terms)),
        throttled_s=seen.end_s if "power" in (seen.throttles or ()) else gpu.throttled_s,
    )


def allowing_for_restore(gpu: CardPower, terms: Terms, now_s: float) -> CardPower:
    """Allow for a card that may be restored at any moment: dvfsd may not limit it, or it has gone silent."""
    if not can_limit(terms):
        return replace(gpu, upper_bound_w=max(gpu.upper_bound_w, gpu.found_w), asked_w=math.inf)
    if now_s - gpu.seen_s > UNRESPONSIVE_S:
        return replace(gpu, upper_bound_w=max(gpu.upper_bound_w, gpu.found_w))
    return gpu


def responds(gpu: CardPower, now_s: float) -> bool:
    """Whether the card still gives samples, and lowers its limit in time when it is asked to."""
    ignores_lowering = gpu.upper_bound_w > gpu.asked_w and now_s - gpu.asked_s > UNRESPONSIVE_S
    return now_s - gpu.seen_s <= UNRESPONSIVE_S and not ignores_lowering


def limit_range_w(gpu: CardPower, terms: Terms, now_s: float) -> tuple[float, float]:
    """The lowest and highest limit that a plan may give the card. One that cannot be moved has one limit."""
    if can_limit(terms) and responds(gpu, now_s):
        return min(lowest_limit_w(terms.card), gpu.found_w), gpu.found_w
    return gpu.upper_bound_w, gpu.upper_bound_w
