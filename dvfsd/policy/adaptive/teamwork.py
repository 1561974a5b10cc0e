"""Between the node and the control law: feeds a team its observations, and reads its decisions."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dvfsd.config.curves import top_clock_mhz
from dvfsd.policy.adaptive import law, plans
from dvfsd.policy.adaptive.member import Member, gathered
from dvfsd.policy.adaptive.team import Step, Team, charged
from dvfsd.policy.idle import IDLE_S, decide_idle
from dvfsd.policy.watch import SILENT_S, Watch, effect_by_profile, ignores_cap
from dvfsd.records import Decision, Effect, Instant, Observation, Setting, Terms


def new_team(watches: Sequence[Watch], now: Instant) -> Team:
    """A new job inherits nothing. If it was not seen to start, its other nodes may be capped already."""
    return _starting(now.monotonic_s, in_step=all(watch.sees_starts for watch in watches), balance_s=0.0)


def _starting(now_s: float, *, in_step: bool, balance_s: float) -> Team:
    return Team(
        terms={},
        tuned=frozenset(),
        members={},
        in_step=in_step,
        step=Step.REFERENCE,
        step_since_s=now_s,
        window_since_s=now_s,
        phase_since_s=now_s,
        balance_s=balance_s,
    )


def advanced(
    team: Team,
    gpus: Mapping[str, Terms],
    tuned: frozenset[str],
    watches: Mapping[str, Watch],
    fresh: Mapping[str, Sequence[Observation]],
    now: Instant,
) -> Team:
    now_s = now.monotonic_s
    if not tuned:
        # The account outlasts a hold or a gap in the readings. Work that goes on meanwhile falls out of step.
        in_step = team.in_step and all(watches[uuid].latest.jobs == () for uuid in gpus)
        return _starting(now_s, in_step=in_step, balance_s=(charged(team) if team.tuned else team).balance_s)
    roster = {uuid: terms for uuid, terms in gpus.items() if uuid in tuned or _readable(watches[uuid], now_s)}
    adrift = not now.wall_synchronised and any(terms.spans_nodes for terms in roster.values())
    changed = (roster, tuned, adrift) != (team.terms, team.tuned, team.clock_adrift)
    team = _gathered(replace(team, terms=roster, tuned=tuned, clock_adrift=adrift), fresh)
    if changed:
        team = law.on_new_terms(team, now_s)
    # Well before the idle cap is due, so that the card is first seen idle with no cap. After such a pause
    # the job starts again on all of its nodes at once.
    if not team.latency_sensitive and all(watches[uuid].idle_s >= IDLE_S / 2 for uuid in roster):
        return law.wait_for_work(replace(team, short_phases=0, in_step=True), now_s)
    return law.advance(team, now)


def _readable(watch: Watch, now_s: float) -> bool:
    return now_s - watch.latest.end_s <= SILENT_S and watch.latest.jobs != () and not watch.latest.doubt


def _gathered(team: Team, fresh: Mapping[str, Sequence[Observation]]) -> Team:
    members, budget = {}, team.budget
    for uuid, terms in team.terms.items():
        member = team.members.get(uuid) or Member(plans.REFERENCE)
        for observation in fresh.get(uuid, ()):
            member = gathered(member, observation, top_clock_mhz(terms.card) or 0, budget)
        members[uuid] = member
    return replace(team, members=members)


def _effect(member: Member, terms: Terms, watch: Watch) -> Effect:
    latest = watch.latest
    if member.curve is None or watch.idle_s:
        return effect_by_profile(terms, latest, member.highest_mhz)
    if ignores_cap(latest):
        return Effect()
    if latest.setting.cap_mhz == member.plan.cap_mhz:
        return member.plan.effect
    return plans.effect_on(member.curve, terms, latest.setting.cap_mhz)


def decision(team: Team, uuid: str, watch: Watch) -> Decision:
    member, terms = team.members[uuid], team.terms[uuid]
    if idle := decide_idle(terms, watch, member.wake_debt_s):
        return idle
    plan = member.plan
    reason = "At full speed because the GPU is idle." if watch.idle_s and not plan.cap_mhz else plan.reason
    return Decision(Setting(plan.cap_mhz), reason, _effect(member, terms, watch), cause=member.cause)
