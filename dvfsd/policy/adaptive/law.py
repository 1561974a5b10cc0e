"""Policy `adaptive`: the control law, for the GPUs of one job.

1. Reference: run a window with no cap, when the work changes and in the job's slot of every round.
2. Probe: for a phase that is new, step down a ladder of caps until the slowdown is clearly over the budget.
3. Hold the cap of least energy whose slowdown fits the allowance, and go on measuring there.

Work that changes too often for that is blended, and holds the safe bound until the next slot.
Every window is charged to the job's account, which moves the allowance above or below the budget.
"""

from msgspec.structs import replace

from dvfsd.policy.adaptive import plans
from dvfsd.policy.adaptive.measurement import WINDOW_S, measure
from dvfsd.policy.adaptive.member import (
    learned,
    recognised,
    surveyed,
    under_plan,
    with_new_window,
    without_phase,
    work_changed,
)
from dvfsd.policy.adaptive.peers import paces, with_pooled_delays
from dvfsd.policy.adaptive.phase import continues, is_steady
from dvfsd.policy.adaptive.slots import seconds_into_slot
from dvfsd.policy.adaptive.survey import CLEARLY_OVER, LEAST_STEP, may_probe, next_probes
from dvfsd.policy.adaptive.team import UNLIMITED, Step, Team, charged, each_member
from dvfsd.records import Instant

LATE_S = 0.6  # A slot that is joined later than this is too short to measure in.
REVIEW_S = 30.0  # A held cap is chosen again this often: with the references, at most 6 changes a minute.
SHORT_PHASE_S = 8.0  # A shorter phase is over before its reference has paid for itself.
SHORT_PHASES_TO_BLEND = 3


def advance(team: Team, now: Instant) -> Team:
    """Move the team on, once its members have gathered the latest observations."""
    now_s = now.monotonic_s
    if (slot_s := _due_slot_s(team, now)) is not None:
        return _begin_slot(team, slot_s)
    window_ended = now_s - team.window_since_s >= WINDOW_S
    match team.step:
        case Step.REFERENCE if _seen_idle(team):
            return wait_for_work(team, now_s)
        case Step.REFERENCE if window_ended:
            return _blend(team, now_s) if team.latency_sensitive else _after_reference(team, now_s)
        case Step.PROBE | Step.HOLD if any(map(work_changed, team.members.values())):
            return _end_phase(team, now_s)
        case Step.PROBE | Step.HOLD if window_ended:
            return _after_cap(team, now_s)
        case Step.BLENDED if window_ended:
            return _blend(team, now_s) if now_s - team.step_since_s >= REVIEW_S else _next_window(team, now_s)
    return team


def wait_for_work(team: Team, now_s: float) -> Team:
    return replace(_begin_reference(team, now_s), phase_since_s=now_s)


def on_new_terms(team: Team, now_s: float) -> Team:
    """A new budget, floor or member applies at once."""
    if team.step is Step.REFERENCE:
        return team
    if team.step is Step.BLENDED or team.latency_sensitive:
        return _blend(team, now_s)
    return _hold(team, now_s, keep=False)


def _seen_idle(team: Team) -> bool:
    members = team.members.values()
    return any(member.readings for member in members) and not any(member.busy_s for member in members)


def _due_slot_s(team: Team, now: Instant) -> float | None:
    if team.latency_sensitive or now.monotonic_s - team.slot_s <= WINDOW_S:
        return None
    sync_key = min(terms.sync_key for terms in team.terms.values())
    rare = team.budget == UNLIMITED and team.step is Step.HOLD and team.in_step
    into_slot_s = seconds_into_slot(sync_key, now.wall_s, rare=rare)
    return now.monotonic_s - into_slot_s if 0 <= into_slot_s < LATE_S else None


def _begin_slot(team: Team, start_s: float) -> Team:
    if not team.in_step:
        team = each_member(team, lambda member: replace(member, curve=None, earlier=()))
    if team.step is Step.BLENDED:  # It gets two tries at being measured, where new work gets three.
        team = replace(team, short_phases=1, phase_since_s=start_s)
    team = replace(team, slot_s=start_s, in_step=True)
    return replace(_begin_reference(team, start_s), in_slot=True)


def _end_phase(team: Team, now_s: float, *, contradicted: bool = False) -> Team:
    """Start over with a reference, unless that keeps happening.

    A window that contradicts what was learned counts as a short phase more: the next reference may well
    look the same as the last, and lead back to the same cap.
    """
    short_phases = team.short_phases + 1 if now_s - team.phase_since_s < SHORT_PHASE_S else 0
    team = replace(team, short_phases=short_phases + contradicted, phase_since_s=now_s)
    if team.short_phases >= SHORT_PHASES_TO_BLEND:
        return _blend(team, now_s)
    return _begin_reference(team, now_s)


def _begin_reference(team: Team, start_s: float) -> Team:
    team = each_member(_next_window(team, start_s), lambda member: replace(member, plan=plans.REFERENCE))
    return replace(team, step=Step.REFERENCE, step_since_s=start_s, in_slot=False)


def _after_reference(team: Team, now_s: float) -> Team:
    windows = {
        uuid: window
        for uuid, member in team.members.items()
        if (window := measure(under_plan(member), team.window_since_s))
    }
    if not windows or not all(map(is_steady, windows.values())):
        return _end_phase(team, now_s)
    waiting = paces(windows)
    members = {
        uuid: recognised(member, windows[uuid], waiting.get(uuid), in_slot=team.in_slot)
        if uuid in windows
        else without_phase(member)
        for uuid, member in team.members.items()
    }
    return _probe_or_hold(replace(team, members=members), now_s)


def _after_cap(team: Team, now_s: float) -> Team:
    members = dict(team.members)
    for uuid, member in team.members.items():
        if member.curve is None or (team.step is Step.PROBE and member.plan.cap_mhz is None):
            continue
        if not (readings := under_plan(member)):
            return _hold(team, now_s, keep=team.step is Step.HOLD)  # The cap never took effect.
        window, pace = measure(readings, team.window_since_s), member.curve.pace
        if not (window and is_steady(window) and continues(member.curve.phase, member.plan.cap_mhz, window)):
            return _end_phase(team, now_s, contradicted=member.plan.cap_mhz in member.curve.phase.capped)
        if pace and pace.uuid in members:
            pace = replace(pace, slowdown=members[pace.uuid].plan.effect.slowdown)
        members[uuid] = learned(member, window, pace)
    team = with_pooled_delays(replace(team, members=members))
    if team.step is Step.PROBE:
        return _probe_or_hold(team, now_s)
    if now_s - team.step_since_s >= REVIEW_S or _overspends(team) or _slack_is_left(team):
        return _hold(team, now_s, keep=True)
    return _explained(_next_window(team, now_s))


def _overspends(team: Team) -> bool:
    most = team.allowance + CLEARLY_OVER
    return any(member.delay_s > most * (member.busy_s - member.delay_s) for member in team.members.values())


def _slack_is_left(team: Team) -> bool:
    """A waiting card closes in on the pace setter window by window."""
    return any(
        member.plan.cap_mhz and member.curve and member.curve.slack > LEAST_STEP
        for member in team.members.values()
    )


def _probe_or_hold(team: Team, now_s: float) -> Team:
    # Windows follow on exactly, so that the job's nodes stay in step from one probe to the next.
    start_s = max(team.window_since_s + WINDOW_S, now_s - LATE_S)
    team = _next_window(team, start_s)
    if not may_probe(team):
        return _hold(team, start_s, keep=False)
    if not (probes := next_probes(team)):
        return _hold(each_member(team, lambda member: surveyed(member, team.budget)), start_s, keep=False)
    members = {uuid: plans.probing(team, uuid, probes.get(uuid)) for uuid in team.members}
    return replace(team, members=members, step=Step.PROBE, step_since_s=start_s)


def _hold(team: Team, now_s: float, *, keep: bool) -> Team:
    team = _next_window(team, now_s)
    caps = plans.chosen_caps_mhz(team, keep=keep)
    members = {
        uuid: replace(member, plan=replace(member.plan, cap_mhz=caps.get(uuid)))
        for uuid, member in team.members.items()
    }
    return _explained(replace(team, members=members, step=Step.HOLD, step_since_s=now_s))


def _blend(team: Team, now_s: float) -> Team:
    team = each_member(_next_window(team, now_s), lambda member: replace(member, curve=None))
    members = {uuid: plans.blended(team, uuid) for uuid in team.members}
    return replace(team, members=members, step=Step.BLENDED, step_since_s=now_s)


def _explained(team: Team) -> Team:
    return replace(team, members={uuid: plans.holding(team, uuid) for uuid in team.members})


def _next_window(team: Team, start_s: float) -> Team:
    return replace(each_member(charged(team), with_new_window), window_since_s=start_s)
