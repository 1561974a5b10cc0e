"""One GPU of a job under the adaptive policy: the window being gathered, and the phases learned so far."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.clocks import stretch
from dvfsd.policy.curve import Curve, fit, measured_point
from dvfsd.policy.measurement import Measurement, is_busy
from dvfsd.policy.phase import LIKE, SAME, SURPRISE_POLLS, Phase, agree, has_ended, same_limit
from dvfsd.records import Effect, Observation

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
    highest_mhz: int = 0  # That this job has run at.
    # The present window:
    readings: tuple[Observation, ...] = ()
    busy_s: float = 0.0
    delay_s: float = 0.0  # The most that caps can have added, until a measurement says less.


def gathered(member: Member, observations: Sequence[Observation], top_mhz: int) -> Member:
    for observation in observations:
        highest_mhz = (
            max(member.highest_mhz, observation.sm_mhz or 0) if is_busy(observation) else member.highest_mhz
        )
        busy_s = (observation.busy_share or 0.0) * observation.window_s
        cap_mhz = observation.setting.cap_mhz
        if cap_mhz != member.plan.cap_mhz:
            reference_mhz = float(top_mhz)  # A wake-up from the idle cap: the work's own clock is not known.
        else:
            reference_mhz = member.curve.phase.reference_mhz if member.curve else highest_mhz
        member = replace(
            member,
            highest_mhz=highest_mhz,
            readings=(*member.readings, observation) if observation.settled else member.readings,
            busy_s=member.busy_s + busy_s,
            delay_s=member.delay_s + busy_s * (1 - 1 / (1 + stretch(reference_mhz, cap_mhz))),
        )
    return member


def with_new_window(member: Member) -> Member:
    return replace(member, readings=(), busy_s=0.0, delay_s=0.0)


def work_changed(member: Member) -> bool:
    if member.curve:
        return has_ended(member.curve.phase, member.readings)
    return sum(map(is_busy, member.readings)) >= SURPRISE_POLLS


def learned(member: Member, window: Measurement) -> Member:
    """Add a capped window to the phase, and price the window's delay by it."""
    cap_mhz, curve = member.plan.cap_mhz, member.curve
    if cap_mhz is None or curve is None:
        return member
    phase = curve.phase.with_window(cap_mhz, window)
    slowdown = measured_point(phase, cap_mhz, paced=curve.paced).at_most
    delay_s = min(member.delay_s, member.busy_s * slowdown / (1 + slowdown))
    return replace(member, curve=fit(phase, paced=curve.paced), delay_s=delay_s)


def without_phase(member: Member) -> Member:
    if member.curve is None:
        return member
    return replace(member, curve=None, earlier=(member.curve.phase, *member.earlier)[:MAX_PHASES_KEPT])


def recognised(member: Member, window: Measurement, *, in_slot: bool, paced: bool) -> Member:
    """Find the phase that a reference window shows, or start a new one.

    Only in the job's slot is every node sure to be uncapped. So only such a window may refine a known
    reference, or overrule one that is merely like it.
    """
    member, latest = without_phase(member), member.readings[-1]
    alike = [
        phase
        for phase in member.earlier
        if agree(phase.reference, window, LIKE) and same_limit(phase, latest.power_limit_w)
    ]
    same = [phase for phase in alike if agree(phase.reference, window, SAME)]
    if same and in_slot:
        phase = replace(same[0], reference=same[0].reference.merged(window), work_class=latest.work_class)
    elif alike and not in_slot:
        alike = (same or alike)[:1]
        phase = alike[0]
    else:
        phase = Phase(latest.work_class, window, latest.power_limit_w)
    others = tuple(
        other for other in member.earlier if not any(other is match for match in same[:1] or alike)
    )
    return replace(member, curve=fit(phase, paced=paced), earlier=others)
