"""How many watts a card wants, going by what it draws and what holds it back.

A power budget is shared out among cards by these demands. A card's profile holds the curves of power and time
against the clock that its model is expected to follow, for each class of work.
"""

import math

from msgspec import Struct

from dvfsd.config.records import PolicyName, WorkClass
from dvfsd.estimate.prior import expected_ratios
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation

HEADROOM = 1.1  # A card wants this multiple of its peak draw, so that noise does not throttle it.
# Past some clock, more watts make work of these classes no faster.
WAITING_CLASSES = (WorkClass.MEMORY, WorkClass.COMMUNICATION)


class Demand(Struct, frozen=True):
    useful_w: float  # What the card would turn into work, going by its profile.
    unthrottled_w: float  # What keeps it clear of its limit. Infinite while the limit hides how much that is.

    def at_least(self, other: "Demand") -> "Demand":
        return Demand(max(self.useful_w, other.useful_w), max(self.unthrottled_w, other.unthrottled_w))

    def at_most(self, limit_w: float) -> "Demand":
        return Demand(min(self.useful_w, limit_w), min(self.unthrottled_w, limit_w))


NO_DEMAND = Demand(0.0, 0.0)
UNBOUNDED = Demand(math.inf, math.inf)


def demand_in(seen: Observation, terms: Terms) -> Demand:
    """The demand that one observation shows, which may be none."""
    throttled = "power" in (seen.throttles or ())
    # The draw under an adaptive cap is ignored. A limit that followed it would throttle the card when the
    # policy next lifts the cap to measure the work. The policy would then cap from that lower clock, and
    # start afresh each time that the limit moved.
    if not seen.settled or (_under_adaptive_cap(seen, terms) and not throttled):
        return NO_DEMAND
    if seen.power_w is None:
        return UNBOUNDED
    unthrottled_w = math.inf if throttled else seen.power_w * HEADROOM
    # The profile's clock for the fixed policy stands for the clock past which such work gets no faster.
    enough_mhz = terms.profile.fixed_clocks_mhz.get(seen.work_class)
    if not (seen.work_class in WAITING_CLASSES and enough_mhz and seen.sm_mhz):
        return Demand(unthrottled_w, unthrottled_w)
    # Nothing has been measured above the card's present limit, so only the profile can say what the work
    # would draw there.
    ratio = expected_ratios(terms.profile, seen.work_class, seen.sm_mhz, enough_mhz).power
    return Demand(min(seen.power_w * ratio * HEADROOM, unthrottled_w), unthrottled_w)


def _under_adaptive_cap(seen: Observation, terms: Terms) -> bool:
    """Whether the card works under a cap that the policy will lift now and then, to measure the work."""
    lifts_caps = terms.policy is PolicyName.ADAPTIVE and not terms.latency_sensitive
    return lifts_caps and seen.setting.cap_mhz is not None and seen.work_class is not WorkClass.IDLE
