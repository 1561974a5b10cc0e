"""The policy's one entry point: every GPU's observations in, every GPU's decision out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive import teamwork
from dvfsd.policy.adaptive.team import Team
from dvfsd.policy.fixed import decide_fixed
from dvfsd.policy.idle import decide_idle
from dvfsd.policy.latency.baseline import Baseline, baseline_after
from dvfsd.policy.latency.decide import decide_served
from dvfsd.policy.obstacles import SILENT, obstacle
from dvfsd.policy.power.cost import with_limit_effect
from dvfsd.policy.predict import Forecast, forecast_after, predict
from dvfsd.policy.watch import SILENT_S, Watch, watched
from dvfsd.records import FULL_SPEED, Decision, Instant, Mode, Observation, PolicyName, Terms


class PolicyState(Struct, frozen=True):
    watches: Mapping[str, Watch] = {}
    teams: Mapping[str, Team] = {}
    forecasts: Mapping[str, Forecast] = {}  # Of the GPUs that are only observed.
    baselines: Mapping[str, Baseline] = {}  # Of the GPUs under a latency target.


def decide(
    state: PolicyState, terms: Mapping[str, Terms], observations: Sequence[Observation], now: Instant
) -> tuple[PolicyState, dict[str, Decision]]:
    """`observations` are those that are new since the last call. Every GPU in `terms` gets a decision."""
    watches, fresh = _watched(state, terms, observations)
    baselines = {
        uuid: baseline_after(state.baselines.get(uuid, Baseline()), own, fresh[uuid])
        for uuid, own in terms.items()
        if own.clock_floor
    }
    decisions: dict[str, Decision] = {}
    jobs: dict[str, dict[str, Terms]] = defaultdict(dict)
    for uuid, own in terms.items():
        watch = watches.get(uuid)
        if watch is None or now.monotonic_s - watch.latest.end_s > SILENT_S:
            decisions[uuid] = SILENT
        elif decision := _decide_alone(own, watch, baselines.get(uuid), now):
            decisions[uuid] = decision
        if watch and (own.team or watch.latest.jobs != ()):
            jobs[own.team or uuid][uuid] = own  # Work that has no known job is a team of its own.

    teams = {}
    for key, gpus in jobs.items():
        team = state.teams.get(key) or teamwork.new_team([watches[uuid] for uuid in gpus], now)
        tuned = {uuid: own for uuid, own in gpus.items() if uuid not in decisions}
        untuned = tuple(own.card for uuid, own in gpus.items() if uuid in decisions)
        own_watches = {uuid: watches[uuid] for uuid in gpus}
        team = teams[key] = teamwork.advanced(team, tuned, untuned, own_watches, fresh, now)
        decisions.update({uuid: teamwork.decision(team, uuid, watches[uuid]) for uuid in tuned})

    forecasts = {}
    for uuid, watch in watches.items():
        if decisions[uuid] is not SILENT and (if_tuned := _terms_if_tuned(terms[uuid])):
            forecast = forecast_after(state.forecasts.get(uuid, Forecast()), if_tuned, watch, fresh[uuid])
            forecasts[uuid] = forecast
            decisions[uuid] = replace(decisions[uuid], prediction=predict(if_tuned, watch, forecast))
        if watch.latest.setting.power_limit_w is not None:
            decisions[uuid] = with_limit_effect(decisions[uuid], terms[uuid], watch)
    return PolicyState(watches, teams, forecasts, baselines), decisions


def _watched(
    state: PolicyState, terms: Mapping[str, Terms], observations: Sequence[Observation]
) -> tuple[dict[str, Watch], dict[str, list[Observation]]]:
    """Each GPU's watch after its new observations, and those observations."""
    watches = {uuid: watch for uuid, watch in state.watches.items() if uuid in terms}
    fresh: dict[str, list[Observation]] = defaultdict(list)
    for observation in observations:
        uuid = observation.uuid
        if uuid in terms:
            watches[uuid] = watched(watches.get(uuid), observation, terms[uuid].lever)
            fresh[uuid].append(observation)
    return watches, fresh


def _terms_if_tuned(terms: Terms) -> Terms | None:
    """For a GPU that gets a prediction, because it is left alone only by the operator's choice."""
    if terms.untuned_by_choice:
        return replace(terms, hold="")
    return terms if terms.mode is Mode.OBSERVE else None


def _decide_alone(terms: Terms, watch: Watch, baseline: Baseline | None, now: Instant) -> Decision | None:
    """The decision for a GPU, unless the adaptive policy is to tune it with the rest of its job."""
    if terms.mode is Mode.OBSERVE:
        return Decision(FULL_SPEED, "Left as it is, because the mode is observe.", cause="observe")
    if stopped := obstacle(terms, watch):
        return stopped
    if terms.clock_floor and baseline:
        return decide_served(terms, terms.clock_floor, watch, baseline, now)
    if terms.policy is PolicyName.FIXED:
        return decide_idle(terms, watch, debt_s=0.0) or decide_fixed(terms, watch)
    return None
