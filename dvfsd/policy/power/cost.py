"""What a power budget costs a job. Every reference is taken under the budget's limit, so none can show it."""

from msgspec.structs import replace

from dvfsd.policy.expected import expected_ratios, modelled_effect
from dvfsd.policy.power.limits import controller_limit_w
from dvfsd.policy.watch import Watch
from dvfsd.records import BaselineSource, Decision, Effect, Lever, PolicyName, Terms

CLOCK_STEP = 1.02  # Finer than the profile's curves are true.


def _limit_effect(terms: Terms, watch: Watch) -> Effect | None:
    """From the profile: against the highest clock at which the work would fit the card's own limit."""
    limited = watch.latest if watch.latest.setting.cap_mhz is None else watch.uncapped
    if limited is None or controller_limit_w(limited) or "power" not in (limited.throttles or ()):
        return None
    card, work_class = terms.card, watch.latest.work_class
    held_mhz, limit_w = limited.sm_mhz, limited.setting.power_limit_w
    if not (held_mhz and limit_w and card.default_power_limit_w):
        return None
    free_mhz = float(card.boost_sm_mhz or card.default_sm_mhz or card.max_sm_mhz or held_mhz)
    while free_mhz > held_mhz:
        power_ratio, _ = expected_ratios(terms.profile, work_class, free_mhz, held_mhz)
        if limit_w / power_ratio <= card.default_power_limit_w:
            return modelled_effect(terms.profile, work_class, free_mhz, held_mhz)
        free_mhz /= CLOCK_STEP
    return None


def with_limit_effect(decision: Decision, terms: Terms, watch: Watch) -> Decision:
    counted = terms.policy is PolicyName.FIXED and terms.lever is Lever.POWER_LIMIT and not terms.hold
    if counted or not watch.latest.is_busy or not (limit := _limit_effect(terms, watch)):
        return decision
    own = decision.effect
    slowdown = (1 + own.slowdown) * (1 + limit.slowdown) - 1
    return replace(
        decision, effect=Effect(slowdown, own.energy_ratio * limit.energy_ratio, BaselineSource.PROFILE)
    )
