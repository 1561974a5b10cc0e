"""The policy's one entry point: every GPU's observations in, every GPU's decision out."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive import teamwork
from dvfsd.policy.adaptive.team import Team
from dvfsd.policy.fixed import decide_fixed
from dvfsd.policy.idle import decide_idle
from dvfsd.policy.latency.reasons import floor_decision
from dvfsd.policy.obstacles import SILENT, obstacle
from dvfsd.policy.power.cost import with_limit_effect
from dvfsd.policy.predict import predict
from dvfsd.policy.watch import SILENT_S, Watch, effect_by_profile, watched
from dvfsd.records import FULL_SPEED, Decision, Instant, Mode, Observation, PolicyName, Terms


class PolicyState(Struct, frozen=True):
    watches: Mapping[str, Watch] = {}
    teams: Mapping[str, Team] = {}


def decide(
    state: PolicyState, terms: Mapping[str, Terms], observations: Sequence[Observation], now: Instant
) -> tuple[PolicyState, dict[str, Decision]]:
    """`observations` are those that are new since the last call. Every GPU in `terms` gets a decision."""
    watches = {uuid: watch for uuid, watch in state.watches.items() if uuid in terms}
    fresh: dict[str, list[Observation]] = defaultdict(list)
    for observation in observations:
        uuid = observation.uuid
        if uuid in terms:
            watches[uuid] = watched(watches.get(uuid), observation, terms[uuid].lever)
            fresh[uuid].append(observation)

    decisions: dict[str, Decision] = {}
    jobs: dict[str, dict[str, Terms]] = defaultdict(dict)
    for uuid, own in terms.items():
        watch = watches.get(uuid)
        if watch is None or now.monotonic_s - watch.latest.end_s > SILENT_S:
            decisions[uuid] = SILENT
        elif decision := _decide_alone(own, watch):
            decisions[uuid] = decision
        if watch and (own.team or watch.latest.jobs != ()):
            jobs[own.team or uuid][uuid] = own  # Work that has no known job is a team of its own.

    teams = {}
    for key, gpus in jobs.items():
        team = state.teams.get(key) or teamwork.new_team([watches[uuid] for uuid in gpus], now)
        tuned = frozenset(gpus.keys() - decisions.keys())
        team = teams[key] = teamwork.advanced(team, gpus, tuned, watches, fresh, now)
        decisions.update({uuid: teamwork.decision(team, uuid, watches[uuid]) for uuid in tuned})

    for uuid, watch in watches.items():
        if watch.latest.setting.power_limit_w is not None:
            decisions[uuid] = with_limit_effect(decisions[uuid], terms[uuid], watch)
    return PolicyState(watches, teams), decisions


def _decide_alone(terms: Terms, watch: Watch) -> Decision | None:
    """The decision for a GPU, unless the adaptive policy is to tune it with the rest of its job."""
    if_chosen = replace(terms, hold="") if terms.untuned_by_choice else terms
    if terms.mode is Mode.OBSERVE:
        reason = "Left as it is, because the mode is observe."
        return Decision(FULL_SPEED, reason, prediction=predict(if_chosen, watch), cause="observe")
    if stopped := obstacle(terms, watch):
        return replace(stopped, prediction=predict(if_chosen, watch) if terms.untuned_by_choice else None)
    if terms.clock_floor:
        effect = effect_by_profile(terms, watch.latest, watch.uncapped.sm_mhz if watch.uncapped else None)
        floor = terms.clock_floor
        return floor_decision(
            terms, floor if math.isinf(terms.slowdown_budget) else replace(floor, ratio=1.0), effect
        )
    if terms.policy is PolicyName.FIXED:
        return decide_idle(terms, watch, debt_s=0.0) or decide_fixed(terms, watch)
    return None
