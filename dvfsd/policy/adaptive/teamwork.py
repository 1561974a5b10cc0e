"""Between the node and the control law: feeds a team its observations, and reads its decisions."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dvfsd.policy.adaptive import law
from dvfsd.policy.adaptive.curve import effect_at, surprise_s
from dvfsd.policy.adaptive.evidence import Window, with_poll, with_window
from dvfsd.policy.adaptive.team import Member, Step, Team
from dvfsd.policy.expected import modelled_effect
from dvfsd.policy.idle import IDLE_S, decide_idle, wake_debt_s
from dvfsd.policy.obstacles import SILENT
from dvfsd.policy.reasons import Cause, sentence
from dvfsd.policy.watch import Watch, effect_by_profile
from dvfsd.records import Card, Decision, Effect, Instant, Observation, Setting, Terms, WorkDone

UNMEASURED_S = 6.0  # With no window for this long, a counter that the law needs is gone.


def new_team(watches: Sequence[Watch], now: Instant) -> Team:
    """A new job inherits nothing. It starts with a reference, as it does on its other nodes.

    One that ran before the daemon did may be capped on those nodes.
    """
    joint = all(watch.sees_starts for watch in watches)
    return Team(Step.REFERENCE, -math.inf, now.monotonic_s + law.STEP_S, joint=joint)


def advanced(
    before: Team,
    tuned: Mapping[str, Terms],
    untuned: tuple[Card, ...],
    watches: Mapping[str, Watch],
    fresh: Mapping[str, Sequence[Observation]],
    now: Instant,
) -> Team:
    """`watches` has all of the job's GPUs, since one that is not tuned may still set the pace."""
    now_s = now.monotonic_s
    members = {uuid: _gathered(before, uuid, watches, fresh.get(uuid, ())) for uuid in watches}
    adrift = not now.wall_synchronised and any(terms.spans_nodes for terms in tuned.values())
    team = replace(
        before,
        terms=tuned,
        untuned=untuned,
        members=members,
        clock_adrift=adrift,
        joint=before.joint and not adrift,
    )
    idle_s = min(math.inf if watch.latest.jobs == () else watch.idle_s for watch in watches.values())
    # A long pause is seen with no cap before the idle cap is due. The job's nodes all end it at once.
    if idle_s >= IDLE_S - law.STEP_S:
        return law.begin_reference(team, now_s, joint=True)
    if idle_s and team.step is Step.REFERENCE and not any(member.curve for member in members.values()):
        return law.begin_reference(team, now_s, joint=team.joint)  # The first work is still to come.
    if not tuned:
        return team
    if before.terms and team.budget != before.budget:
        team = replace(team, members={uuid: _with_new_account(each) for uuid, each in members.items()})
    if team.step is Step.REFERENCE:
        return law.advance(team, now)
    if any(not members[uuid].evidence.references for uuid in team.curves):
        return law.begin_reference(team, now_s, joint=False)
    changed = (tuned, adrift) != (before.terms, before.clock_adrift)
    if changed or any(_work_changed(before, team, uuid) for uuid in team.curves):
        return law.review(team, now_s)
    return law.advance(team, now)


def _work_changed(before: Team, team: Team, uuid: str) -> bool:
    was, now = before.members[uuid], team.members[uuid]
    blinder = now.evidence.blind_windows > was.evidence.blind_windows
    lost_signal = blinder and team.bound_reason(uuid) != before.bound_reason(uuid)
    return lost_signal or now.curve_since_s != was.curve_since_s


def _with_new_account(member: Member) -> Member:
    return replace(member, evidence=replace(member.evidence, spells=()), kept_mhz=None)


def _gathered(team: Team, uuid: str, watches: Mapping[str, Watch], fresh: Sequence[Observation]) -> Member:
    member = team.members.get(uuid) or Member()
    if (terms := team.terms.get(uuid)) is None:
        return member
    evidence, debt_s, since_s = member.evidence, member.wake_debt_s, member.curve_since_s
    for seen in fresh:
        waking = seen.setting.cap_mhz is not None and member.plan.cap_mhz is None
        evidence = with_poll(evidence, seen, waking=waking)
        debt_s = wake_debt_s(debt_s, terms, seen, waking=waking)
        if seen.work:
            peer_share = max(
                (watch.busy_share for other, watch in watches.items() if other != uuid), default=0.0
            )
            evidence = with_window(evidence, _window(team, member, seen, seen.work, peer_share), seen.temp_c)
            if team.step is Step.KEEP and member.curve:
                since_s = (
                    surprise_s(member.curve, evidence, since_s, team.budget if team.shared else 0.0)
                    or since_s
                )
    return replace(member, evidence=evidence, wake_debt_s=debt_s, curve_since_s=since_s)


def _window(team: Team, member: Member, seen: Observation, work: WorkDone, peer_share: float) -> Window:
    in_step = team.since_s <= seen.end_s - work.seconds and seen.end_s <= team.until_s + law.LATE_S
    reference, cap_mhz = team.step is Step.REFERENCE and in_step, seen.setting.cap_mhz
    return Window(
        end_s=seen.end_s,
        cap_mhz=cap_mhz,
        work=work,
        work_class=seen.work_class,
        limit_w=seen.power_limit_w or math.inf,
        peer_busy_s=peer_share * work.seconds,
        reference=reference,
        joint=reference and team.joint,
        bystander=_is_bystander(team, member, cap_mhz),
    )


def _is_bystander(team: Team, member: Member, cap_mhz: int | None) -> bool:
    """Whether the delay that this GPU sees is another's doing: of the one probed, or of the pace setter."""
    if member.curve is None:
        return False
    if team.step is Step.PROBE:
        return any(each.cap_mhz == cap_mhz for each in member.curve.measured)
    return _spins_for_a_tuned_peer(team, member)


def _spins_for_a_tuned_peer(team: Team, member: Member) -> bool:
    spins = member.plan.cause is Cause.SLACK and member.curve and member.curve.model.own_share == 1
    return bool(spins) and len(team.terms) > 1


def decision(team: Team, uuid: str, watch: Watch) -> Decision:
    member, terms = team.members[uuid], team.terms[uuid]
    if idle := decide_idle(terms, watch, member.wake_debt_s):
        return idle
    plan = member.plan
    if plan.cap_mhz and watch.latest.end_s - member.evidence.last_window_s > UNMEASURED_S:
        return SILENT
    reason = "At full speed because the GPU is idle." if watch.idle_s and not plan.cap_mhz else sentence(plan)
    return Decision(Setting(plan.cap_mhz), reason, _effect(member, terms, watch), cause=plan.cause.value)


def _effect(member: Member, terms: Terms, watch: Watch) -> Effect:
    """Of the cap that was in force, which lags the plan."""
    cap_mhz = watch.latest.setting.cap_mhz
    if cap_mhz is None and member.evidence.heat and member.curve:
        return _effect_of_sprint(terms, watch.latest, member.curve.model.reference_mhz)
    if cap_mhz is None or watch.ignores_cap:
        return Effect()
    if cap_mhz == member.plan.cap_mhz:
        return member.plan.effect
    if member.curve is None:
        return effect_by_profile(terms, watch.latest, watch.uncapped.sm_mhz if watch.uncapped else None)
    return effect_at(member.curve, terms, cap_mhz)


def _effect_of_sprint(terms: Terms, seen: Observation, sustained_mhz: float) -> Effect:
    """A hot card cools under its cap. When that is lifted, it runs faster and dearer than its baseline."""
    sustained = modelled_effect(terms.profile, seen.work_class, seen.sm_mhz or 0, sustained_mhz)
    if sustained.energy_ratio >= 1:
        return Effect()
    return Effect(0.0, 1 / sustained.energy_ratio, sustained.source)
