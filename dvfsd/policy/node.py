"""The policy's one entry point: every GPU's observations in, every GPU's decision out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.curves import top_clock_mhz
from dvfsd.policy import adaptive, plans
from dvfsd.policy.fixed import decide_fixed
from dvfsd.policy.idle import IDLE_S, decide_idle
from dvfsd.policy.member import Member, gathered
from dvfsd.policy.predict import predict
from dvfsd.policy.slowdown import shows_progress
from dvfsd.policy.team import Step, Team
from dvfsd.policy.watch import SILENT_S, Watch, effect_by_profile, watched
from dvfsd.records import FULL_SPEED, Decision, Instant, Lever, Mode, Observation, PolicyName, Setting, Terms


class PolicyState(Struct, frozen=True):
    watches: Mapping[str, Watch] = {}
    teams: Mapping[str, Team] = {}
    team_keys: frozenset[str] = frozenset()  # Of the last cycle, whether they were tuned or not.


def decide(
    state: PolicyState, terms: Mapping[str, Terms], observations: Sequence[Observation], now: Instant
) -> tuple[PolicyState, dict[str, Decision]]:
    """`observations` are those that are new since the last call. Every GPU in `terms` gets a decision."""
    watches = {uuid: watch for uuid, watch in state.watches.items() if uuid in terms}
    fresh: dict[str, list[Observation]] = defaultdict(list)
    for observation in observations:
        uuid = observation.uuid
        watches[uuid] = watched(watches.get(uuid), observation, has_signal=shows_progress(observation))
        fresh[uuid].append(observation)

    decisions: dict[str, Decision] = {}
    tuned: set[str] = set()
    rosters: dict[str, dict[str, Terms]] = defaultdict(dict)
    for uuid, own in terms.items():
        watch = watches.get(uuid)
        if watch is None or now.monotonic_s - watch.latest.end_s > SILENT_S:
            decisions[uuid] = Decision(
                FULL_SPEED, "At full speed because it gives no readings.", cause="no_data"
            )
            continue
        if decision := _without_adaptive(own, watch):
            decisions[uuid] = decision
        else:
            tuned.add(uuid)
        if watch.latest.jobs != () and not watch.latest.doubt:
            rosters[own.team or uuid][uuid] = own

    teams = {}
    for key, roster in rosters.items():
        if own_tuned := frozenset(tuned.intersection(roster)):
            team = state.teams.get(key) or _new_team(
                roster, watches, now, first_seen=key not in state.team_keys
            )
            team = teams[key] = _advanced(team, roster, own_tuned, watches, fresh, now)
            decisions.update({uuid: _by_team(team, uuid, watches[uuid]) for uuid in own_tuned})
    return PolicyState(watches, teams, frozenset(rosters)), decisions


def _obstacle(terms: Terms, latest: Observation) -> tuple[str, str] | None:
    """Why a GPU must run at full speed, as a cause and a clause."""
    if terms.hold:
        return "hold", terms.hold
    if terms.lever is Lever.NONE:
        return "no_lever", terms.card.no_lever_reason or "the card has no lever"
    if terms.lever is Lever.POWER_LIMIT and terms.policy is PolicyName.ADAPTIVE:
        return "no_lever", "the adaptive policy needs a clock lever, and this card has only a power limit"
    if terms.lever is not Lever.POWER_LIMIT and not terms.card.clocks_mhz:
        return "no_lever", "the card lists no supported clocks"
    if latest.doubt or latest.busy_share is None:
        return "no_data", latest.doubt or "its utilization cannot be read"
    if latest.jobs == ():
        return "empty", "no process uses the GPU"
    return None


def _without_adaptive(terms: Terms, watch: Watch) -> Decision | None:
    """The decision for a GPU that the adaptive policy is not to tune."""
    if terms.mode is Mode.OBSERVE:
        reason = "Left as it is, because the mode is observe."
        return Decision(FULL_SPEED, reason, prediction=predict(terms, watch), cause="observe")
    if obstacle := _obstacle(terms, watch.latest):
        return Decision(FULL_SPEED, f"At full speed: {obstacle[1].rstrip('.')}.", cause=obstacle[0])
    if terms.policy is PolicyName.FIXED:
        return decide_idle(terms, watch, debt_s=0.0) or decide_fixed(terms, watch)
    return None


def _new_team(
    roster: Mapping[str, Terms], watches: Mapping[str, Watch], now: Instant, *, first_seen: bool
) -> Team:
    """A new job inherits nothing. If it was not seen to start, its other nodes may be capped already."""
    now_s = now.monotonic_s
    saw_start = first_seen and all(watches[uuid].sees_starts for uuid in roster)
    return Team({}, frozenset(), {}, saw_start, Step.REFERENCE, now_s, now_s, now_s)


def _advanced(
    team: Team,
    roster: Mapping[str, Terms],
    tuned: frozenset[str],
    watches: Mapping[str, Watch],
    fresh: Mapping[str, Sequence[Observation]],
    now: Instant,
) -> Team:
    adrift = not now.wall_synchronised and any(own.spans_nodes for own in roster.values())
    changed = (roster, tuned, adrift) != (team.terms, team.tuned, team.clock_adrift)
    team = replace(team, terms=roster, tuned=tuned, clock_adrift=adrift)
    members, budget = {}, team.budget
    for uuid, own in roster.items():
        member = team.members.get(uuid) or Member(plans.REFERENCE)
        for observation in fresh[uuid]:
            member = gathered(member, observation, top_clock_mhz(own.card) or 0, budget)
        members[uuid] = member
    team = replace(team, members=members)
    if changed:
        team = adaptive.on_new_terms(team, now.monotonic_s)
    # Well before the idle cap is due, so that the card is first seen idle with no cap. After such a pause
    # the job starts again on all of its nodes at once.
    if not team.latency_sensitive and all(watches[uuid].idle_s >= IDLE_S / 2 for uuid in roster):
        return adaptive.wait_for_work(replace(team, short_phases=0, in_step=True), now.monotonic_s)
    return adaptive.advance(team, now)


def _by_team(team: Team, uuid: str, watch: Watch) -> Decision:
    member, terms, latest = team.members[uuid], team.terms[uuid], watch.latest
    if team.budget > 0 and (idle := decide_idle(terms, watch, debt_s=member.wake_debt_s)):
        return idle
    if member.curve is None or watch.idle_s:
        effect = effect_by_profile(terms.profile, latest, member.highest_mhz)
    elif latest.setting.cap_mhz == member.plan.cap_mhz:
        effect = member.plan.effect
    else:
        effect = plans.effect_on(member.curve, terms, latest.setting.cap_mhz)
    reason = (
        "At full speed because the GPU is idle."
        if watch.idle_s and not member.plan.cap_mhz
        else member.plan.reason
    )
    return Decision(Setting(member.plan.cap_mhz), reason, effect, cause=member.cause)
