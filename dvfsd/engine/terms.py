"""Whose word counts for a GPU.

In order: a hold, the job's own choice within the operator's bounds, the operator's rule for such jobs,
the schedule, and the card's configuration. Jobs that share a GPU get the strictest result among them.
"""

from msgspec.structs import replace

from dvfsd.config.schema import Config, JobRule, Jobs
from dvfsd.jobs.registry import Occupancy, Tenant
from dvfsd.jobs.request import Announcement
from dvfsd.jobs.slurm.comment import Choice, read_choice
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
        hold=next(filter(None, holds), ""),
        team=lead.job.id if lead else "",
        sync_key=_cluster_wide_id(lead) or config.sync_group,
        spans_nodes=any(map(_spans_nodes, occupancy.tenants)),
    )


def _choice(tenant: Tenant, jobs: Jobs) -> Choice:
    return read_choice(tenant.announcement.comment, jobs) if tenant.announcement else Choice()


def _budget(tenant: Tenant, jobs: Jobs, default: float) -> float:
    if (chosen := _choice(tenant, jobs).slowdown_budget) is not None:
        return chosen
    job = tenant.announcement
    return next((rule.slowdown_budget for rule in jobs.rules if job and _applies(rule, job)), default)


def _applies(rule: JobRule, job: Announcement) -> bool:
    pairs = ((rule.partition, job.partition), (rule.qos, job.qos), (rule.account, job.account))
    return all(wanted is None or wanted.casefold() == found.casefold() for wanted, found in pairs)


def _hold(tenant: Tenant, jobs: Jobs, now: Instant) -> str:
    tune = _choice(tenant, jobs).tune
    if tune is False:
        return f"job {tenant.job.id} opted out"
    if jobs.opt_in and not tune:
        return f"job {tenant.job.id} has not opted in"
    if tenant.announcement and _near_limit(tenant.announcement, now):
        return f"job {tenant.job.id} is near its time limit"
    return ""


def _near_limit(job: Announcement, now: Instant) -> bool:
    if job.end_wall_s is None:
        return False
    margin_s = max(NEAR_LIMIT_SHARE * (job.end_wall_s - job.announced_wall_s), NEAR_LIMIT_MIN_S)
    return now.wall_s >= job.end_wall_s - margin_s


def _cluster_wide_id(tenant: Tenant | None) -> str:
    """Only Slurm has one: the pods of one training run each have a UID of their own."""
    if tenant is None or tenant.job.kind is not JobKind.SLURM:
        return ""
    return (tenant.announcement.het_job_id if tenant.announcement else "") or tenant.job.id


def _spans_nodes(tenant: Tenant) -> bool:
    job = tenant.announcement
    return job is not None and ((job.node_count or 1) > 1 or bool(job.het_job_id))
