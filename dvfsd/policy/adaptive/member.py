"""One GPU of a job under the adaptive policy: the window being gathered, and the phases learned so far."""

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive.curve import Curve, Pace, fit, lowest_chord, measured_point
from dvfsd.policy.adaptive.measurement import Measurement, is_busy
from dvfsd.policy.adaptive.phase import (
    LIKE,
    SAME,
    SURPRISE_POLLS,
    Phase,
    agree,
    cooled_by_cap,
    has_ended,
    hot_c,
    same_limit,
)
from dvfsd.policy.adaptive.slowdown import is_measured
from dvfsd.policy.clocks import stretch
from dvfsd.records import Effect, Observation

POWER_SMOOTHING = 0.2  # Of each poll: about a second's mean.
MAX_PHASES_KEPT = 8  # A training loop has a handful: steps, evaluation, loading, checkpoints.


class Plan(Struct, frozen=True):
    cap_mhz: int | None
    reason: str
    effect: Effect = Effect()


class Member(Struct, frozen=True):
    plan: Plan
    cause: str = "measured"
    curve: Curve | None = None  # Of the present phase. None while the GPU is idle or its work unsteady.
    earlier: tuple[Phase, ...] = ()  # The job's other phases, the most recent first.
    highest_mhz: int = 0  # That this job has run at, or could have but for throttling.
    power_w: float = 0.0  # While busy, smoothed.
    wake_debt_s: float = 0.0  # Delay from leaving the idle cap that the work since has not earned back.
    # The present window:
    readings: tuple[Observation, ...] = ()
    busy_s: float = 0.0
    delay_s: float = 0.0  # The most that caps can have added, until a measurement says less.
    margin_s: float | None = None  # The part of a measured delay that is only its uncertainty.


def _delay_s(busy_s: float, slowdown: float) -> float:
    return busy_s * slowdown / (1 + slowdown)


def gathered(member: Member, observation: Observation, top_mhz: int, budget: float) -> Member:
    highest_mhz, power_w, cap_mhz = member.highest_mhz, member.power_w, observation.setting.cap_mhz
    if is_busy(observation):
        highest_mhz = max(highest_mhz, top_mhz if observation.throttles else observation.sm_mhz or 0)
        power_w += POWER_SMOOTHING * ((observation.power_w or power_w) - power_w)
    waking = cap_mhz != member.plan.cap_mhz  # Under the idle cap, the work's own clock is not known yet.
    reference_mhz = top_mhz if waking else member.curve.phase.reference_mhz if member.curve else highest_mhz
    busy_s = (observation.busy_share or 0.0) * observation.window_s
    delay_s = _delay_s(busy_s, stretch(reference_mhz, cap_mhz))
    return replace(
        member,
        highest_mhz=highest_mhz,
        power_w=power_w,
        wake_debt_s=max(0.0, member.wake_debt_s + waking * delay_s - budget * (busy_s - delay_s)),
        readings=(*member.readings, observation) if observation.settled else member.readings,
        busy_s=member.busy_s + busy_s,
        delay_s=member.delay_s + delay_s,
    )


def under_plan(member: Member) -> list[Observation]:
    """The window's readings in which the planned cap was in force. A write can fail, or be late."""
    return [reading for reading in member.readings if reading.setting.cap_mhz == member.plan.cap_mhz]


def with_new_window(member: Member) -> Member:
    return replace(member, readings=(), busy_s=0.0, delay_s=0.0, margin_s=None)


def work_changed(member: Member) -> bool:
    if member.curve is None:
        return sum(map(is_busy, member.readings)) >= SURPRISE_POLLS
    return has_ended(member.curve.phase, member.readings)


def learned(member: Member, window: Measurement, pace: Pace | None) -> Member:
    """Add a capped window to the phase, and price the window's delay by it."""
    cap_mhz, curve = member.plan.cap_mhz, member.curve
    if cap_mhz is None or curve is None:
        return member
    phase = curve.phase.with_window(cap_mhz, window)
    curve, point = fit(phase, pace), measured_point(phase, cap_mhz, pace)
    # Delay beyond what the curve allows for this cap may be another node's doing, and is charged by half.
    # Charged in full, every node but the most hopeful one would back off, and the job be no faster for it.
    slowdown = (point.at_most + lowest_chord(curve, point.stretch)) / 2
    delay_s = min(member.delay_s, _delay_s(member.busy_s, slowdown))
    margin_s = (
        _delay_s(member.busy_s, max(point.at_most - point.slowdown, 0.0)) if is_measured(phase) else None
    )
    return replace(member, curve=curve, delay_s=delay_s, margin_s=margin_s)


def surveyed(member: Member, budget: float) -> Member:
    if member.curve is None or member.curve.phase.surveyed_for >= budget:
        return member
    return replace(
        member, curve=replace(member.curve, phase=replace(member.curve.phase, surveyed_for=budget))
    )


def without_phase(member: Member) -> Member:
    if member.curve is None:
        return member
    return replace(member, curve=None, earlier=(member.curve.phase, *member.earlier)[:MAX_PHASES_KEPT])


def recognised(member: Member, window: Measurement, pace: Pace | None, *, in_slot: bool) -> Member:
    """Find the phase that a reference window shows, or start a new one.

    Only in the job's slot is every node sure to be uncapped. So only such a window may refine a known
    reference, or overrule one that is merely like it.
    """
    if in_slot and member.curve and cooled_by_cap(member.curve.phase, member.readings):
        return member
    if pace and member.curve and member.curve.pace and member.curve.pace.uuid == pace.uuid:
        pace = replace(pace, slowdown=member.curve.pace.slowdown)
    member, latest = without_phase(member), member.readings[-1]
    seen = Phase(latest.work_class, window, latest.power_limit_w, hot_c(member.readings))
    alike = [
        phase
        for phase in member.earlier
        if agree(phase.reference, window, LIKE)
        and same_limit(phase, latest)
        and (phase.hot_c is None) == (seen.hot_c is None)
    ]
    same = [phase for phase in alike if agree(phase.reference, window, SAME)][:1]
    if not in_slot:
        replaced = same or alike[:1]
        phase = replaced[0] if replaced else seen
    elif same:
        replaced, phase = same, same[0].with_reference(seen)
    else:
        replaced, phase = alike, seen
    others = tuple(other for other in member.earlier if other not in replaced)
    return replace(member, curve=fit(phase, pace), earlier=others)
