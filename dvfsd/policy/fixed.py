"""Policy `fixed`: each class of work, such as compute or memory, gets the clock in the card's profile.

It keeps that clock whatever slowdown it causes. On a card that is steered by its power limit, it sets the
limit under which the work is expected to run at that clock.

A GPU's terms are the settings in force for it, and its lever is the driver's control that lowers the clock.
The profile holds the clocks and curves for the card's model.
"""

import math

from dvfsd.config.records import WorkClass
from dvfsd.estimate.prior import expected_ratios
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting
from dvfsd.policy.choose import Feasible, choose
from dvfsd.policy.power.limits import controller_limit_w, limit_moved
from dvfsd.policy.records import Decision, Terms
from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.records import Observation

# A new class, or work that has changed, runs at full speed for this long. That keeps a flickering class from
# moving the clock, and shows the clock and power that the new work has without a cap.
DWELL_S = 2.6


def fixed_cap_mhz(gpu: Tracked, terms: Terms) -> int | None:
    """The profile's fixed clock for the present class of work, as a cap, or None for full speed.

    For latency-sensitive work it is raised until no work could be slowed by more than the budget.
    """
    wanted_mhz = terms.profile.fixed_clocks_mhz.get(gpu.watch.latest.work_class, math.inf)
    safe_bound = terms.slowdown_budget if terms.latency_sensitive else math.inf
    return choose(gpu.estimator.curve, terms, Feasible(wanted_mhz, safe_bound=safe_bound, only_lowest=True))


def _setting(gpu: Tracked, uncapped: Observation) -> Setting:
    terms, cap_mhz = gpu.terms, fixed_cap_mhz(gpu, gpu.terms) if uncapped.sm_mhz else None
    if terms.lever is not Lever.POWER_LIMIT:
        return Setting(cap_mhz)
    if not (cap_mhz and uncapped.power_w and uncapped.sm_mhz) or cap_mhz >= uncapped.sm_mhz:
        return FULL_SPEED
    # The card finds the clock by itself when it is allowed the power that this work draws there. This
    # limit is a prescribed setting, as the clock is, so it comes from the profile. One taken from the fitted
    # curve would move at every refit.
    power_ratio = expected_ratios(terms.profile, gpu.watch.latest.work_class, uncapped.sm_mhz, cap_mhz).power
    return Setting(
        power_limit_w=round(max(uncapped.power_w * power_ratio, terms.card.min_power_limit_w or 0))
    )


def decide_fixed(gpu: Tracked) -> Decision:
    terms, watch = gpu.terms, gpu.watch
    latest, uncapped = watch.latest, watch.uncapped
    work_class = latest.work_class
    if work_class is WorkClass.IDLE:
        doing = "has just been given work" if latest.is_busy else "is idle"
        return Decision(FULL_SPEED, f"At full speed because the GPU {doing}.", cause="fixed")
    # `uncapped` is the last observation with no cap, and `dropped_s` is when the work last changed.
    if uncapped is None or latest.end_s - max(watch.class_since_s, gpu.estimator.dropped_s) < DWELL_S:
        return Decision(FULL_SPEED, "At full speed until the class of the work settles.", cause="fixed")
    # What the work drew under another power limit says nothing of it now. And under a management controller's
    # limit dvfsd sets no lower one, since it could not then see the controller's being lifted.
    if limit_moved(uncapped, latest) or (controller_limit_w(latest) and terms.lever is Lever.POWER_LIMIT):
        reason = "Not capped, because something else has set or lifted a power limit."
        return Decision(FULL_SPEED, reason, cause="fixed")
    setting = _setting(gpu, uncapped)
    if setting.cap_mhz is not None:
        reason = f"Capped at {setting.cap_mhz} MHz, the fixed clock for {work_class.value} work."
    elif setting.power_limit_w is not None:
        reason = (
            f"Limited to {setting.power_limit_w:.0f} W to reach the fixed clock for {work_class.value} work."
        )
    else:
        reason = f"At full speed because {work_class.value} work has no lower fixed clock."
    return Decision(setting, reason, cause="fixed")
