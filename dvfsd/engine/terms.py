"""Whose word counts for a GPU.

In order: a hold, the job's own choice within the operator's bounds, the operator's rule for such jobs,
the schedule, and the card's configuration. Jobs that share a GPU get the strictest result among them.
"""

from msgspec.structs import replace

from dvfsd.config.schema import Config, JobRule, Jobs
from dvfsd.jobs.choice import Choice, grant
from dvfsd.jobs.registry import Occupancy, Tenant
from dvfsd.jobs.request import Request
from dvfsd.records import Instant, JobKind, Terms

# A job still running this close to its limit may be killed, and would lose more than dvfsd could save.
NEAR_LIMIT_SHARE = 0.1
NEAR_LIMIT_MIN_S = 120.0  # Time to write a checkpoint, however short the limit.


def resolve_terms(
    base: Terms, config: Config, occupancy: Occupancy, now: Instant, schedule_budget: float | None = None
) -> Terms:
    """Lay the jobs' terms over `base`, which has the card's configuration and the operator's hold."""
    default = base.slowdown_budget if schedule_budget is None else schedule_budget
    budgets = [_budget(tenant, config.jobs, default) for tenant in occupancy.tenants]
    latency_sensitive = any(_choice(tenant, config.jobs).latency_sensitive for tenant in occupancy.tenants)
    holds = [
        base.hold,
        "its job has just ended" if occupancy.just_vacated else "",
        "tuning is opt-in, and no job is here" if config.jobs.opt_in and not occupancy.tenants else "",
        *(_hold(tenant, config.jobs, now) for tenant in occupancy.tenants),
    ]
    lead = occupancy.lead
    return replace(
        base,
        slowdown_budget=min(budgets, default=default),
        latency_sensitive=base.latency_sensitive or latency_sensitive,
        hold=next(filter(None, holds), ""),
        team=lead.job.id if lead else "",
        sync_key=_cluster_wide_id(lead) or config.sync_group,
        spans_nodes=any(tenant.request.spans_nodes for tenant in occupancy.tenants if tenant.request),
    )


def _choice(tenant: Tenant, jobs: Jobs) -> Choice:
    return grant(tenant.request.choice, jobs) if tenant.request else Choice()


def _budget(tenant: Tenant, jobs: Jobs, default: float) -> float:
    if (chosen := _choice(tenant, jobs).slowdown_budget) is not None:
        return chosen
    job = tenant.request
    return next((rule.slowdown_budget for rule in jobs.rules if job and _applies(rule, job)), default)


def _applies(rule: JobRule, job: Request) -> bool:
    pairs = ((rule.partition, job.partition), (rule.qos, job.qos), (rule.account, job.account))
    return all(wanted is None or wanted.casefold() == found.casefold() for wanted, found in pairs)


def _hold(tenant: Tenant, jobs: Jobs, now: Instant) -> str:
    if tenant.awaited:  # It may turn out to have opted out.
        return f"job {tenant.job.id} is not known from the Kubernetes API yet"
    tune = _choice(tenant, jobs).tune
    if tune is False:
        return f"job {tenant.job.id} opted out"
    if jobs.opt_in and not tune:
        return f"job {tenant.job.id} has not opted in"
    if tenant.request and _near_limit(tenant.request, now):
        return f"job {tenant.job.id} is near its time limit"
    return ""


def _near_limit(job: Request, now: Instant) -> bool:
    if job.end_wall_s is None:
        return False
    margin_s = max(NEAR_LIMIT_SHARE * (job.end_wall_s - job.start_wall_s), NEAR_LIMIT_MIN_S)
    return now.wall_s >= job.end_wall_s - margin_s


def _cluster_wide_id(tenant: Tenant | None) -> str:
    if tenant and tenant.request:
        return tenant.request.group
    # With no prolog, a Slurm job's id is still the same on every node. A pod's and a process's are not.
    return tenant.job.id if tenant and tenant.job.kind is JobKind.SLURM else ""
