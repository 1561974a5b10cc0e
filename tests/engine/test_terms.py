import pytest
from msgspec.structs import replace

from dvfsd.config.records import Mode, Profile, SlowdownOf
from dvfsd.config.schema import Config, JobRule, Jobs, Schedule
from dvfsd.engine.terms import resolve_terms
from dvfsd.gpu.records import Lever
from dvfsd.jobs.kubernetes.pods import pod_request
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.registry import Occupancy, Tenant, is_near_limit
from dvfsd.policy.records import Terms
from tests.support.jobs import CARDS, START_WALL_S, at, pod_document, process, requested, slurm

BASE = Terms(CARDS[0], Profile("any", {}, {}, {}), Lever.LOCKED_CLOCKS, slowdown_budget=0.03)
RULES = (
    JobRule(0.01, partition="gpu", qos="High"),
    JobRule(0.15, partition="gpu"),
    JobRule(0.2, account="physics"),
)


def job(job_id="7", **details):
    return Tenant(slurm(job_id), requested(job_id, 0, **details))


def terms(*tenants, base=BASE, seconds=0, schedule=None, **jobs):
    window = Schedule("now", slowdown_budget=schedule)
    config = Config(sync_group="rack", jobs=Jobs(rules=RULES, **jobs))
    tenants = tuple(
        replace(each, near_limit=is_near_limit(each.request, at(seconds))) if each.request else each
        for each in tenants
    )
    occupancy = Occupancy(tenants, tenants[0] if tenants else None)
    return resolve_terms(base, config, occupancy, window)


@pytest.mark.parametrize(
    ("details", "schedule", "budget"),
    [
        ({}, None, 0.03),
        ({}, 0.08, 0.08),
        ({}, 0.0, 0.0),
        ({"partition": "gpu"}, 0.08, 0.15),
        ({"partition": "gpu", "qos": "high"}, 0.08, 0.01),
        ({"qos": "high"}, 0.08, 0.08),
        ({"account": "physics"}, None, 0.2),
        ({"partition": "gpu", "comment": "dvfsd:10%"}, 0.08, 0.1),
        ({"partition": "gpu", "comment": "dvfsd:0%"}, 0.08, 0.0),
        ({"partition": "gpu", "comment": "dvfsd:80%"}, 0.08, 0.25),
        ({"partition": "gpu", "comment": "dvfsd:lots"}, 0.08, 0.15),
    ],
)
def test_the_jobs_choice_beats_a_rule_which_beats_the_schedule_and_the_card(details, schedule, budget):
    found = terms(job(**details), schedule=schedule)
    assert (found.slowdown_budget, found.hold) == (budget, "")


def test_the_operators_hold_beats_everything():
    held = replace(BASE, hold="held by the operator")
    assert terms(job(comment="dvfsd:off"), base=held).hold == "held by the operator"
    assert terms(job(comment="dvfsd:10%"), base=held).hold == "held by the operator"


def test_jobs_that_share_a_gpu_get_the_strictest_terms():
    generous = job(comment="dvfsd:20%")
    assert terms(generous, job("8", comment="dvfsd:10%")).slowdown_budget == 0.1
    assert terms(generous, Tenant(process(9))).slowdown_budget == 0.03
    assert terms(generous, job("8", comment="dvfsd:off")).hold == "job 8 opted out"


@pytest.mark.parametrize(
    ("tenants", "tuned"),
    [
        ([], False),
        ([job()], False),
        ([job(partition="gpu")], False),
        ([job(comment="dvfsd:lots")], False),
        ([Tenant(process(9))], False),
        ([job(comment="dvfsd:on"), job("8")], False),
        ([job(comment="dvfsd:on")], True),
        ([job(comment="dvfsd:10%")], True),
    ],
)
def test_opt_in(tenants, tuned):
    assert (terms(*tenants, opt_in=True).hold == "") is tuned


@pytest.mark.parametrize(("limit_s", "from_s"), [(36000, 32400), (600, 480)])
def test_a_job_near_its_time_limit_is_held(limit_s, from_s):
    limited = job(comment="dvfsd:20%", end_wall_s=START_WALL_S + limit_s)
    assert terms(limited, seconds=from_s - 1).hold == ""
    for seconds in (from_s, limit_s + 60):
        assert terms(limited, seconds=seconds).hold == "job 7 is near its time limit"


def test_a_gpu_is_held_just_after_its_job_ends():
    assert "ended" in resolve_terms(BASE, Config(), Occupancy(just_vacated=True)).hold


@pytest.mark.parametrize(
    ("tenants", "team", "sync_key", "spans_nodes"),
    [
        ([], "", "rack", False),
        ([Tenant(process(9))], "pid-9-1", "rack", False),
        ([Tenant(Job("pod-1", JobKind.POD))], "pod-1", "rack", False),
        ([Tenant(slurm("7"))], "7", "7", False),
        ([job(node_count=1)], "7", "7", False),
        ([job(node_count=2)], "7", "7", True),
        ([job(node_count=1, het_job_id="6")], "7", "6", True),
    ],
)
def test_teams(tenants, team, sync_key, spans_nodes):
    found = terms(*tenants)
    assert (found.team, found.sync_key, found.spans_nodes) == (team, sync_key, spans_nodes)


STEPS = (JobRule(partition="pilot", tune=True), JobRule(partition="bench", tune=False), *RULES)


@pytest.mark.parametrize(
    ("details", "jobs", "hold"),
    [
        ({"partition": "Pilot"}, {"opt_in": True}, ""),
        ({"partition": "gpu"}, {"opt_in": True}, "job 7 has not opted in"),
        ({"partition": "pilot", "comment": "dvfsd:off"}, {"opt_in": True}, "job 7 opted out"),
        ({"partition": "pilot", "comment": "dvfsd:off"}, {"opt_in": True, "allow_opt_out": False}, ""),
        ({"partition": "bench"}, {"allow_opt_out": False}, "a rule opts job 7 out"),
        ({"partition": "bench", "comment": "dvfsd:on"}, {}, ""),
    ],
)
def test_a_rule_opts_a_partition_in_or_out_and_leaves_the_budget_to_later_rules(details, jobs, hold):
    tenant = job(account="physics", qos="low", **details)
    config = Config(jobs=Jobs(rules=STEPS, **jobs))
    found = resolve_terms(replace(BASE, mode=Mode.CONTROL), config, Occupancy((tenant,), tenant))
    assert (found.hold, found.untuned_by_choice) == (hold, bool(hold))
    assert found.slowdown_budget == (0.15 if details["partition"] == "gpu" else 0.2)


def test_there_is_no_forecast_for_what_turning_tuning_on_would_not_reach():
    assert terms(job(), opt_in=True).untuned_by_choice
    assert not terms(job(), opt_in=True, base=replace(BASE, hold="held by the operator")).untuned_by_choice
    assert not terms(job(end_wall_s=START_WALL_S + 60), opt_in=True).untuned_by_choice
    assert not terms(job(comment="dvfsd:off")).untuned_by_choice


def pod(*details, **parts):
    request = pod_request(pod_document(*details, **parts))
    return Tenant(request.job, request)


@pytest.mark.parametrize(
    ("tenant", "budget"),
    [
        (pod(labels={"tier": "batch", "app": "any"}), 0.2),
        (pod(labels={"tier": "batch"}, namespace="other"), 0.03),
        (pod(labels={"tier": "online"}), 0.1),
        (pod("a", {"slowdown-budget": "90%"}), 0.25),
        (job(), 0.03),
    ],
)
def test_rules_select_pods_by_namespace_and_labels(tenant, budget):
    rules = (JobRule(0.2, namespace="team", labels={"tier": "batch"}), JobRule(0.1, namespace="team"))
    found = resolve_terms(BASE, Config(jobs=Jobs(rules=rules)), Occupancy((tenant,), tenant))
    assert found.slowdown_budget == budget


def test_the_pods_of_one_run_take_their_references_by_one_key():
    first, second = (terms(pod(name, labels={"training.kubeflow.org/job-name": "run"})) for name in "ab")
    assert first.sync_key == second.sync_key != terms(pod()).sync_key == "rack"
    assert first.spans_nodes


def test_a_pod_runs_at_full_speed_until_it_is_known_and_if_it_opts_out():
    assert "not known" in terms(Tenant(Job("pod-1", JobKind.POD), awaited=True)).hold
    assert terms(pod("a", {"tune": "off"})).hold == "its pod opted out"


BUSY, RUN = SlowdownOf.BUSY_TIME, SlowdownOf.RUN_TIME


@pytest.mark.parametrize(
    ("tenants", "card", "scheduled", "expected"),
    [
        ([], RUN, None, (0.03, RUN)),
        ([job()], BUSY, RUN, (0.03, RUN)),
        ([job(qos="notebook")], RUN, RUN, (0.03, BUSY)),
        ([job(qos="notebook", comment="dvfsd:run_time")], BUSY, None, (0.03, RUN)),
        ([job(comment="dvfsd:10%")], RUN, None, (0.1, RUN)),
        ([job(comment="dvfsd:90%:run_time")], BUSY, None, (0.25, RUN)),
        ([job(qos="scavenger", comment="dvfsd:run_time")], BUSY, None, (0.25, RUN)),
        ([job(qos="scavenger")], RUN, None, (0.5, RUN)),
        ([job(comment="dvfsd:2%:run_time"), job("8", comment="dvfsd:10%")], BUSY, None, (0.02, BUSY)),
        ([pod("a", {"slowdown-of": "run_time"})], BUSY, None, (0.03, RUN)),
        ([pod("a", {"slowdown-of": "run_time", "latency-sensitive": "true"})], RUN, None, (0.03, BUSY)),
        ([pod("a", {"slowdown-of": "run_time", "time-per-token": "25ms"})], RUN, None, (0.03, BUSY)),
    ],
)
def test_the_measure_follows_the_budgets_order_but_never_hides_latency(tenants, card, scheduled, expected):
    rules = (JobRule(qos="notebook", slowdown_of=BUSY), JobRule(0.5, qos="scavenger"))
    base, window = replace(BASE, slowdown_of=card), Schedule("now", slowdown_of=scheduled)
    found = resolve_terms(base, Config(jobs=Jobs(rules=rules)), Occupancy(tuple(tenants)), window)
    assert (found.slowdown_budget, found.slowdown_of) == expected
