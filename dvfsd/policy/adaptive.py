"""Policy `adaptive`: the control law, for the GPUs of one job.

1. Reference: run a window with no cap, when the work changes and in the job's slot of every round.
2. Probe: for a phase that is new, step down a ladder of caps until the slowdown is clearly over the budget.
3. Hold the cap of least energy whose slowdown fits the allowance, and go on measuring there.

Work that changes too often for that is blended, and holds the safe bound until the next slot.
Every window is charged to the job's account, which moves the allowance above or below the budget.
"""

from msgspec.structs import replace

from dvfsd.policy import plans
from dvfsd.policy.measurement import WINDOW_S, Measurement, measure
from dvfsd.policy.member import (
    Member,
    Plan,
    learned,
    recognised,
    with_new_window,
    without_phase,
    work_changed,
)
from dvfsd.policy.phase import continues, is_steady
from dvfsd.policy.slots import seconds_into_slot
from dvfsd.policy.survey import CLEARLY_OVER, next_probes
from dvfsd.policy.team import Step, Team, charged, each_member
from dvfsd.records import Instant

LATE_S = 0.6  # A slot that is joined later than this is too short to measure in.
REVIEW_S = 30.0  # A held cap is chosen again this often: with the references, at most 6 changes a minute.
SHORT_PHASE_S = 8.0  # A shorter phase is over before its reference has paid for itself.
SHORT_PHASES_TO_BLEND = 3
PACE_BUSY_SHARE = 0.8  # A card that sets the pace of others is at least this busy,
WAITING_SHARE = 0.07  # and one that waits for it is less busy by at least this.

Windows = dict[str, Measurement | None]


def advance(team: Team, now: Instant) -> Team:
    """Move the team on, once its members have gathered the latest observations."""
    now_s = now.monotonic_s
    into_slot_s = seconds_into_slot(min(terms.sync_key for terms in team.terms.values()), now.wall_s)
    if 0 <= into_slot_s < LATE_S and now_s - team.slot_s > WINDOW_S:
        return _begin_slot(team, now_s - into_slot_s)
    if team.step in (Step.PROBE, Step.HOLD) and any(map(work_changed, team.members.values())):
        return _on_change(team, now_s)
    if team.step is Step.REFERENCE and not any(member.busy_s for member in team.members.values()):
        return wait_for_work(team, now_s)
    if now_s - team.window_since_s < WINDOW_S:
        return team
    if team.step is Step.BLENDED:
        return _blend(team, now_s) if now_s - team.step_since_s >= REVIEW_S else _next_window(team, now_s)
    windows = {uuid: measure(member.readings, team.window_since_s) for uuid, member in team.members.items()}
    return (
        _after_reference(team, windows, now_s)
        if team.step is Step.REFERENCE
        else _after_cap(team, windows, now_s)
    )


def wait_for_work(team: Team, now_s: float) -> Team:
    return replace(_begin(team, Step.REFERENCE, now_s, plans.WAITING), phase_since_s=now_s)


def _begin_slot(team: Team, start_s: float) -> Team:
    if not team.in_step:
        team = each_member(team, lambda member: replace(member, curve=None, earlier=()))
    team = replace(team, slot_s=start_s, in_step=True, short_phases=min(team.short_phases, 1))
    return _begin(team, Step.REFERENCE, start_s, plans.REFERENCE)


def _on_change(team: Team, now_s: float) -> Team:
    short_phases = team.short_phases + 1 if now_s - team.phase_since_s < SHORT_PHASE_S else 0
    team = replace(team, short_phases=short_phases, phase_since_s=now_s)
    if short_phases >= SHORT_PHASES_TO_BLEND:
        return _blend(each_member(team, without_phase), now_s)
    return _begin(team, Step.REFERENCE, now_s, plans.REFERENCE)


def _after_reference(team: Team, windows: Windows, now_s: float) -> Team:
    working = {uuid: window for uuid, window in windows.items() if window}
    if not working or not all(map(is_steady, working.values())):
        return _on_change(team, now_s)
    busiest = max(window.busy_share.mean for window in working.values())

    def referenced(uuid: str, member: Member) -> Member:
        if uuid not in working:
            return without_phase(member)
        paced = busiest >= PACE_BUSY_SHARE and working[uuid].busy_share.mean <= busiest - WAITING_SHARE
        return recognised(member, working[uuid], in_slot=team.window_since_s == team.slot_s, paced=paced)

    members = {uuid: referenced(uuid, member) for uuid, member in team.members.items()}
    return _probe_or_hold(replace(team, members=members), now_s)


def _after_cap(team: Team, windows: Windows, now_s: float) -> Team:
    members = dict(team.members)
    for uuid, member in team.members.items():
        if member.curve is None:
            continue
        window = windows[uuid]
        if window is None or not continues(member.curve.phase, member.plan.cap_mhz, window):
            return _on_change(team, now_s)
        members[uuid] = learned(member, window)
    team = replace(team, members=members)
    if team.step is Step.PROBE:
        return _probe_or_hold(team, now_s)
    if now_s - team.step_since_s >= REVIEW_S or any(_overspends(team, uuid) for uuid in team.tuned):
        return hold(team, now_s, keep=True)
    return _explained(_next_window(team, now_s))


def _overspends(team: Team, uuid: str) -> bool:
    member = team.members[uuid]
    return member.delay_s > (team.allowance + CLEARLY_OVER) * (member.busy_s - member.delay_s)


def _probe_or_hold(team: Team, now_s: float) -> Team:
    # Windows follow on exactly, so that the job's nodes stay in step from one probe to the next.
    start_s = max(team.window_since_s + WINDOW_S, now_s - LATE_S)
    team = _next_window(team, start_s)
    probes = next_probes(team)
    if not probes:
        return hold(team, start_s, keep=False)
    members = {uuid: plans.probing(team, uuid, probes.get(uuid)) for uuid in team.members}
    return replace(team, members=members, step=Step.PROBE, step_since_s=start_s)


def hold(team: Team, now_s: float, *, keep: bool) -> Team:
    team = _next_window(team, now_s)
    members = {}
    for uuid, member in team.members.items():
        cap_mhz = plans.chosen_cap_mhz(team, uuid, present_mhz=member.plan.cap_mhz if keep else None)
        members[uuid] = replace(member, plan=replace(member.plan, cap_mhz=cap_mhz))
    return _explained(replace(team, members=members, step=Step.HOLD, step_since_s=now_s))


def _blend(team: Team, now_s: float) -> Team:
    team = _next_window(team, now_s)
    members = {uuid: plans.blended(team, uuid) for uuid in team.members}
    return replace(team, members=members, step=Step.BLENDED, step_since_s=now_s)


def on_new_terms(team: Team, now_s: float) -> Team:
    """A new budget, floor or member applies at once."""
    if team.step is Step.REFERENCE:
        return team
    return _blend(team, now_s) if team.step is Step.BLENDED else hold(team, now_s, keep=False)


def _explained(team: Team) -> Team:
    return replace(team, members={uuid: plans.holding(team, uuid) for uuid in team.members})


def _begin(team: Team, step: Step, start_s: float, plan: Plan) -> Team:
    team = each_member(_next_window(team, start_s), lambda member: replace(member, plan=plan))
    return replace(team, step=step, step_since_s=start_s)


def _next_window(team: Team, start_s: float) -> Team:
    return replace(each_member(charged(team), with_new_window), window_since_s=start_s)
