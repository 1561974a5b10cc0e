"""Capping a GPU whose context is open but idle. Such a context keeps an H100 at 120 W, against 75 W."""

from msgspec.structs import replace

from dvfsd.policy.clocks import cap_at
from dvfsd.policy.watch import Watch, effect_by_profile
from dvfsd.records import Decision, Effect, Lever, Observation, PolicyName, Setting, Terms, WorkClass

IDLE_S = 10.0  # Longer than the pauses inside a running job.
# Work that arrives under the cap is slowed until the next poll. Until the job has earned that back, the
# wait grows by this much for each second of debt, so that rare short requests are not slowed every time.
WAIT_PER_DEBT = 1000.0


def idle_cap_mhz(terms: Terms, uncapped_mhz: int | None) -> int | None:
    fixed = terms.policy is PolicyName.FIXED
    wanted_mhz = (terms.profile.fixed_clocks_mhz if fixed else terms.profile.min_clocks_mhz).get(
        WorkClass.IDLE
    )
    if (
        wanted_mhz is None
        or uncapped_mhz is None
        or terms.latency_sensitive
        or terms.lever is Lever.POWER_LIMIT
    ):
        return None
    return cap_at(terms.card, wanted_mhz, uncapped_mhz)


def wake_debt_s(debt_s: float, terms: Terms, seen: Observation, *, waking: bool) -> float:
    """The debt after one more poll. Under the idle cap the work's own clock is unknown, so take the top."""
    busy_s, cap_mhz = (seen.busy_share or 0.0) * seen.window_s, seen.setting.cap_mhz
    work_s = busy_s * cap_mhz / terms.card.clocks_mhz[-1] if waking and cap_mhz else busy_s
    return max(0.0, debt_s + busy_s - work_s - min(terms.slowdown_budget, 1.0) * work_s)


def decide_idle(terms: Terms, watch: Watch, debt_s: float) -> Decision | None:
    """None unless the GPU has been idle for long enough, and a cap would lower its clock."""
    before = watch.uncapped
    if before is None or not watch.latest.jobs or watch.idle_s < IDLE_S + WAIT_PER_DEBT * debt_s:
        return None
    cap_mhz = idle_cap_mhz(terms, before.sm_mhz)
    if cap_mhz is None:
        return None
    reason = f"Capped at {cap_mhz} MHz because a process holds the GPU but gives it no work."
    return Decision(Setting(cap_mhz), reason, _effect(terms, watch.latest, before), cause="idle")


def _effect(terms: Terms, latest: Observation, before: Observation) -> Effect:
    """The smaller of the measured drop and the profile's, since a card that cools draws less with no help."""
    effect = effect_by_profile(terms, latest, before.sm_mhz)
    if not latest.power_w or not before.power_w or effect == Effect():
        return effect
    return replace(effect, energy_ratio=max(effect.energy_ratio, latest.power_w / before.power_w))
