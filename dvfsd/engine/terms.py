"""Working out a GPU's terms: its slowdown budget, and whether it is on hold, which means left uncapped.

The order of precedence is: a hold, a server's latency target, the job's own choice within the operator's
bounds, the operator's rule for such jobs, the schedule, and the card's configuration. Jobs that share a GPU
get the strictest result among them. A budget and its measure (busy time or run time) each follow that order
by themselves.

A tenant is a job on the GPU, and the GPU's occupancy lists its tenants. The lead tenant is the one whose
budget pays for the GPU's slowdown.

A clock floor is the lowest clock that keeps an inference server's latency targets. A profile describes a
model of card, with a minimum clock for each class of work.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from dvfsd.config.matching import for_card
from dvfsd.config.records import Mode, PolicyName, Profile, Server, SlowdownOf
from dvfsd.config.schema import Config, JobRule, Jobs, Schedule
from dvfsd.engine.servers import Served
from dvfsd.estimate.records import Traffic
from dvfsd.jobs.choice import Choice, grant
from dvfsd.jobs.records import JobKind
from dvfsd.jobs.registry import Occupancy, Tenant
from dvfsd.jobs.request import Request
from dvfsd.policy.choose import BUSY_CLASSES
from dvfsd.policy.records import Serving, Terms

_Value = TypeVar("_Value")


class _Budget(NamedTuple):
    share: float
    of: SlowdownOf

    def under(self, layers: Sequence[Choice | JobRule | Schedule]) -> "_Budget":
        """The first of these layers to set a key decides it."""
        return _Budget(
            _first_given((layer.slowdown_budget for layer in layers), self.share),
            _first_given((layer.slowdown_of for layer in layers), self.of),
        )


def resolve_terms(
    base: Terms, config: Config, occupancy: Occupancy, schedule: Schedule | None = None
) -> Terms:
    """Lay the jobs' terms over `base`, which has the card's configuration and the operator's hold."""
    default = _Budget(base.slowdown_budget, base.slowdown_of).under([schedule] if schedule else [])
    budgets = [_budget(tenant, config.jobs, default) for tenant in occupancy.tenants] or [default]
    choices = [_choice(tenant, config.jobs) for tenant in occupancy.tenants]
    # A temporary hold ends by itself, or is no choice of anyone's. A standing one follows from a setting.
    temporary = [
        base.hold,
        "its job has just ended" if occupancy.just_vacated else "",
        *(_temporary_hold(tenant) for tenant in occupancy.tenants),
    ]
    standing = [
        "tuning is opt-in, and no job is here" if config.jobs.opt_in and not occupancy.tenants else "",
        *(_standing_hold(tenant, config.jobs) for tenant in occupancy.tenants if not tenant.awaited),
    ]
    # Mode observe predicts what mode control would save. That is nothing for a job whose user opted out.
    no_forecast = base.mode is Mode.OBSERVE and any(choice.tune is False for choice in choices)
    latency_sensitive = base.latency_sensitive or any(choice.latency_sensitive for choice in choices)
    # A share of busy time is never more seconds than the same share of run time, so it is the stricter.
    of_run_time = not latency_sensitive and all(budget.of is SlowdownOf.RUN_TIME for budget in budgets)
    lead = occupancy.lead
    return replace(
        base,
        slowdown_budget=min(budget.share for budget in budgets),
        slowdown_of=SlowdownOf.RUN_TIME if of_run_time else SlowdownOf.BUSY_TIME,
        latency_sensitive=latency_sensitive,
        deep_idle_barred=base.deep_idle_barred or latency_sensitive,
        run_time_asked=any(budget.of is SlowdownOf.RUN_TIME for budget in budgets),
        hold=next(filter(None, [base.hold, *standing, *temporary]), ""),
        # A GPU that only a standing hold keeps untuned gets a prediction of what tuning would save.
        untuned_by_choice=any(standing) and not (any(temporary) or no_forecast),
        # GPUs with the same team share one slowdown budget. Nodes with the same sync key lift their caps at
        # the same moments, to measure a job that spans them.
        team=lead.job.id if lead else "",
        sync_key=_cluster_wide_id(lead) or config.sync_group,
        spans_nodes=any(tenant.request.spans_nodes for tenant in occupancy.tenants if tenant.request),
        job_labels={each.job.id: each.request.billed_to for each in occupancy.tenants if each.request},
        job_runs={
            each.job.id: each.request.run for each in occupancy.tenants if each.request and each.request.run
        },
    )


def with_targets(terms: Terms, config: Config, occupancy: Occupancy, served: Sequence[Served]) -> Terms:
    """Add servers' latency targets. They replace the budget only if they cover all the work on the GPU."""
    if not served:
        return terms
    tightest = max(served, key=lambda each: (each.floor.ratio, each.serving.used))
    # A server's run time does not show what its requests lose, so even a budget is of busy time.
    terms = replace(terms, slowdown_of=SlowdownOf.BUSY_TIME)
    # `load` counts all that has been asked of a server so far, and only its growth is used. So it is always
    # taken from the first server, or it would jump whenever another server became the tightest.
    terms = replace(terms, serving=replace(tightest.serving, load=served[0].serving.load))
    if not all(each.has_room_to_wake for each in served):
        terms = replace(terms, deep_idle_barred=True)
    if terms.mode is not Mode.OBSERVE:
        terms = replace(terms, clock_floor=tightest.floor, policy=PolicyName.ADAPTIVE)
    if _has_other_work(config, occupancy, served):
        # The budget stays, and the GPU is modelled as any job's. `CLOSED_LOOP` says that a lower clock makes
        # its work take longer, and `used=1.0` that no room is known to be left under the target.
        return replace(terms, serving=Serving(Traffic.CLOSED_LOOP, used=1.0))
    # With `REPLIES`, requests arrive whatever the server's speed, and each is answered token by token.
    profile = _without_floors(terms, config) if tightest.serving.traffic is Traffic.REPLIES else terms.profile
    if terms.mode is Mode.OBSERVE:
        return replace(terms, profile=profile)
    # The target now limits the slowdown, so only latency-sensitive work keeps its budget as well.
    budget = terms.slowdown_budget if terms.latency_sensitive else math.inf
    return replace(terms, profile=profile, slowdown_budget=budget, team=served[0].url)


def _without_floors(terms: Terms, config: Config) -> Profile:
    """The profile with no minimum clocks but those that the operator configured.

    Below a profile's minimum each step of a server costs more energy. But slower replies overlap more and
    share their steps, so fewer steps are needed.
    """
    configured_mhz = for_card(config, terms.card).min_clocks_mhz
    lowest_mhz = dict.fromkeys(BUSY_CLASSES, min(terms.card.clocks_mhz, default=0)) | dict(configured_mhz)
    return replace(terms.profile, min_clocks_mhz={**terms.profile.min_clocks_mhz, **lowest_mhz})


def _has_other_work(config: Config, occupancy: Occupancy, served: Sequence[Served]) -> bool:
    """Whether the GPU also has work that is under no latency target."""
    job_ids = {each.job_id for each in served}
    others = [tenant for tenant in occupancy.tenants if tenant.job.id not in job_ids]
    # A server that the configuration's `match` ties to the GPU has no job id. It is taken to be one of the
    # other jobs there, unless any of those chose a slowdown budget.
    return (
        any(each.shared for each in served)
        or len(others) > sum(not each.job_id for each in served)
        or any(_choice(each, config.jobs).slowdown_budget is not None for each in others)
    )


def requested_servers(occupancies: Iterable[Occupancy], jobs: Jobs) -> list[Server]:
    """The servers that jobs ask to have scraped. Only a job on a GPU may make that work for the daemon."""
    servers = (_choice(tenant, jobs).server for each in occupancies for tenant in each.tenants)
    return list({(server.url, server.job_id): server for server in servers if server}.values())


def _name(tenant: Tenant) -> str:
    """What a reason calls the job. Any user may read a reason, so it never has a pod's name."""
    return "its pod" if tenant.job.kind is JobKind.POD else f"job {tenant.job.id}"


def _choice(tenant: Tenant, jobs: Jobs) -> Choice:
    return grant(tenant.request.choice, jobs) if tenant.request else Choice()


def _budget(tenant: Tenant, jobs: Jobs, default: _Budget) -> _Budget:
    given = default.under(_rules(tenant, jobs))
    chosen = given.under([_choice(tenant, jobs)])
    # A job that asks only for run time must not turn a large budget of busy time into more than it could
    # have asked for outright. An unlimited budget is the same in both measures.
    if chosen.of is SlowdownOf.RUN_TIME and given.of is SlowdownOf.BUSY_TIME and chosen.share < math.inf:
        return _Budget(min(chosen.share, jobs.max_slowdown_budget), chosen.of)
    return chosen


def _first_given(values: Iterable[_Value | None], default: _Value) -> _Value:
    return next((value for value in values if value is not None), default)


def _rules(tenant: Tenant, jobs: Jobs) -> list[JobRule]:
    return [rule for rule in jobs.rules if tenant.request and _applies(rule, tenant.request)]


def _applies(rule: JobRule, job: Request) -> bool:
    pairs = (
        (rule.partition, job.partition),
        (rule.qos, job.qos),
        (rule.account, job.account),
        (rule.namespace, job.namespace),
    )
    named = all(wanted is None or wanted.casefold() == found.casefold() for wanted, found in pairs)
    return named and rule.labels.items() <= job.labels.items()


def _standing_hold(tenant: Tenant, jobs: Jobs) -> str:
    """Why the job is not to be tuned, if it is not: by its own choice, else a rule, else the default."""
    if (chosen := _choice(tenant, jobs).tune) is not None:
        return "" if chosen else f"{_name(tenant)} opted out"
    if (
        ruled := next((rule.tune for rule in _rules(tenant, jobs) if rule.tune is not None), None)
    ) is not None:
        return "" if ruled else f"a rule opts {_name(tenant)} out"
    return f"{_name(tenant)} has not opted in" if jobs.opt_in else ""


def _temporary_hold(tenant: Tenant) -> str:
    if tenant.awaited:  # It may turn out to have opted out.
        return f"job {tenant.job.id} is not known from the Kubernetes API yet"
    if tenant.near_limit:
        return f"job {tenant.job.id} is near its time limit"
    return ""


def _cluster_wide_id(tenant: Tenant | None) -> str:
    if tenant and tenant.request:
        return tenant.request.group
    # With no prolog, a Slurm job's id is still the same on every node. A pod's and a process's are not.
    return tenant.job.id if tenant and tenant.job.kind is JobKind.SLURM else ""
