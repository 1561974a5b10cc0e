"""Policy `fixed`: each class gets its clock, whatever that costs."""

from dvfsd.policy.clocks import cap_at
from dvfsd.policy.expected import expected_ratios
from dvfsd.policy.power.limits import controller_limit_w, limit_moved
from dvfsd.policy.watch import Watch, effect_by_profile
from dvfsd.records import FULL_SPEED, Decision, Lever, Observation, Setting, Terms, WorkClass

# A new class runs at full speed for this long. That keeps a flickering class from moving the clock, and
# shows the clock and power that the new work has without a cap.
DWELL_S = 2.0


def fixed_clock_mhz(terms: Terms, work_class: WorkClass, uncapped_mhz: int) -> float | None:
    wanted_mhz = terms.profile.fixed_clocks_mhz.get(work_class)
    if wanted_mhz is not None and terms.latency_sensitive:
        return max(wanted_mhz, uncapped_mhz / (1 + terms.slowdown_budget))
    return wanted_mhz


def _setting(terms: Terms, work_class: WorkClass, uncapped: Observation) -> Setting:
    wanted_mhz = fixed_clock_mhz(terms, work_class, uncapped.sm_mhz) if uncapped.sm_mhz else None
    if wanted_mhz is None or uncapped.sm_mhz is None:
        return FULL_SPEED
    if terms.lever is not Lever.POWER_LIMIT:
        return Setting(cap_at(terms.card, wanted_mhz, terms.card.clocks_mhz[-1]))
    if uncapped.power_w is None or wanted_mhz >= uncapped.sm_mhz:
        return FULL_SPEED
    # The card finds the clock by itself when it is allowed the power that this work draws there.
    power_ratio, _ = expected_ratios(terms.profile, work_class, uncapped.sm_mhz, wanted_mhz)
    return Setting(
        power_limit_w=round(max(uncapped.power_w * power_ratio, terms.card.min_power_limit_w or 0))
    )


def decide_fixed(terms: Terms, watch: Watch) -> Decision:
    latest, uncapped = watch.latest, watch.uncapped
    work_class = latest.work_class
    effect = effect_by_profile(terms, latest, uncapped.sm_mhz if uncapped else None)
    if work_class is WorkClass.IDLE:
        doing = "has just been given work" if latest.is_busy else "is idle"
        return Decision(FULL_SPEED, f"At full speed because the GPU {doing}.", effect, cause="fixed")
    if uncapped is None or latest.end_s - watch.class_since_s < DWELL_S:
        return Decision(
            FULL_SPEED, "At full speed until the class of the work settles.", effect, cause="fixed"
        )
    # What the work did under another limit says nothing of it now. And a lower limit of dvfsd's own would
    # hide the controller's being lifted.
    if limit_moved(uncapped, latest) or (controller_limit_w(latest) and terms.lever is Lever.POWER_LIMIT):
        reason = "Not capped, because something else has set or lifted a power limit."
        return Decision(FULL_SPEED, reason, effect, cause="fixed")
    setting = _setting(terms, work_class, uncapped)
    if setting.cap_mhz is not None:
        reason = f"Capped at {setting.cap_mhz} MHz, the fixed clock for {work_class.value} work."
    elif setting.power_limit_w is not None:
        reason = (
            f"Limited to {setting.power_limit_w:.0f} W to reach the fixed clock for {work_class.value} work."
        )
    else:
        reason = f"At full speed because {work_class.value} work has no lower fixed clock."
    return Decision(setting, reason, effect, cause="fixed")
