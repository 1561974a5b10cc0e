"""Latency targets on a simulated node, in simulated time."""

import json
import math
from collections import Counter

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from dvfsd.base.instant import Instant
from dvfsd.cli.main import build_app
from dvfsd.config.records import Latency, Mode, Server, SlowdownOf, WorkClass
from dvfsd.config.schema import Jobs, Match, ServerTarget
from dvfsd.engine.holds import Hold
from dvfsd.jobs.choice import Choice
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Request
from dvfsd.policy.latency.energy import UNTRIED_SHARE
from dvfsd.sampler.sampler import POLL_S, SLOW_POLL_S
from dvfsd.servers.records import ServerReading
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.server import H100_7B, URL, ServedModel, SimSource, chat
from dvfsd.sim.specs import A100, H100
from testbed.harness import control, shipped_profiles
from testbed.serving import ServedNode
from tests.support.ledger import write_history

LOOSE = ServerTarget(URL, time_per_token=0.05, time_to_first_token=1.0)


@pytest.fixture
def start(tmp_path):
    def start(*servers, per_second=lambda _: 4.0, cards=1, served=(0,), **settings):
        node = ServedNode(control(servers=servers, **settings), tmp_path, (H100,) * cards)
        node.server = node.serve(chat(per_second, seed=1), served)
        return node

    return start


def server_of(node):
    (server,) = node.engine.snapshot().servers
    return server


def urgent(node):
    return node.engine.server_demands[URL].urgent


def budgets(node):
    return [terms.slowdown_budget for terms in node.engine.terms.values()]


def test_a_server_on_two_gpus_is_tuned_as_one_and_the_third_keeps_its_budget(start):
    node = start(LOOSE, cards=3, served=(0, 2))
    node.node.start([Step(KERNELS["stream"])], [1])
    node.run(60)
    assert budgets(node) == [math.inf, 0.05, math.inf]
    assert node.caps_mhz[0] == node.caps_mhz[2] < 1500
    assert "keep the server's target" in node.decisions[0].reason
    assert server_of(node).tokens == pytest.approx(60 * 4.0 * 210, rel=0.25)  # A reply has 210 on average.


def test_an_engine_with_few_requests_is_not_taken_to_wait_for_a_busy_one(start):
    node = start(LOOSE, cards=2, per_second=lambda _: 8.0)
    node.serve(chat(lambda _: 0.3, seed=2), [1], job=node.server.job)
    node.run(120)
    booked, truth = node.engine.ledger.totals(node.engine.cards[1].uuid), node.node.truth(1)
    assert booked.delay_s == pytest.approx(truth.busy_s - truth.work_s, rel=0.2)


@pytest.mark.parametrize(("cards", "poll_s"), [(1, SLOW_POLL_S), (2, POLL_S)])
def test_a_node_is_polled_slowly_only_while_targets_set_all_of_its_caps(start, cards, poll_s):
    node = start(LOOSE, cards=cards)
    assert node.engine.poll_s == POLL_S
    node.run(20)
    assert node.engine.poll_s == poll_s


def test_a_target_that_binds_is_kept(start):
    node = start(ServerTarget(URL, time_per_token=0.009))
    for _ in range(5):
        node.run(60)
        assert server_of(node).means_s[Latency.TIME_PER_TOKEN] <= 0.009
    assert server_of(node).means_s[Latency.TIME_PER_TOKEN] > 0.008


def test_the_saving_of_an_engine_with_less_than_the_mean_load_is_reported_truly(tmp_path):
    tuned, twin = (ServedNode(control(servers=(LOOSE,)), tmp_path, [H100] * 2) for _ in range(2))
    for node in (tuned, twin):
        busy = node.serve(chat(lambda _: 6.0, seed=1), [0])
        node.serve(chat(lambda _: 1.0, seed=2), [1], job=busy.job)
    tuned.run(600)
    twin.now_s = tuned.now_s  # Its time passes with no daemon.
    saving = 1 - tuned.node.truth(1).energy_j / twin.node.truth(1).energy_j
    totals = tuned.engine.ledger.totals(tuned.engine.cards[1].uuid)
    assert totals.saved_j / totals.baseline_j == pytest.approx(saving, abs=0.02)


def report_error(tmp_path, spec, per_second):
    """The reported saving less the true one, which is that against an untuned twin."""
    tuned, twin = (ServedNode(control(servers=(LOOSE,)), tmp_path, [spec]) for _ in range(2))
    for node in (tuned, twin):
        node.serve(chat(per_second, seed=1))
    tuned.run(900)
    twin.now_s = tuned.now_s  # Its time passes with no daemon.
    saving = 1 - tuned.node.truth(0).energy_j / twin.node.truth(0).energy_j
    totals = tuned.engine.ledger.totals(tuned.engine.cards[0].uuid)
    assert saving > 0.1
    return totals.saved_j / totals.baseline_j - saving


@pytest.mark.parametrize("spec", [H100, A100], ids=["with GPM", "without"])
@pytest.mark.parametrize("per_second", [0.2, 6.0], ids=["often idle", "never idle"])
def test_the_reported_saving_is_that_against_an_untuned_twin(tmp_path, spec, per_second):
    assert abs(report_error(tmp_path, spec, lambda _: per_second)) <= 0.02


@pytest.mark.parametrize(("spec", "most"), [(H100, 0.02), (A100, 0.04)], ids=["with GPM", "without"])
def test_the_reported_saving_follows_a_load_that_comes_and_goes(tmp_path, spec, most):
    """Without GPM, the few references cannot tell how much of the whole run went to prompts."""
    assert abs(report_error(tmp_path, spec, lambda t: 0.2 if t % 200 < 120 else 5.0)) <= most


def test_a_card_without_gpm_is_polled_quickly_only_in_references(tmp_path):
    node = ServedNode(control(servers=(LOOSE,)), tmp_path, [A100])
    node.serve(chat(lambda _: 4.0, seed=1))
    node.run(20)
    seen = set()
    while node.now_s < 150:
        node.run(POLL_S)
        seen.add((node.decisions[0].cause == "reference", node.engine.poll_s))
    assert seen == {(True, POLL_S), (False, SLOW_POLL_S)}


def test_a_servers_gpus_take_rare_references_together(start):
    node = start(LOOSE, cards=2, served=(0, 1))
    node.run(240)
    polls = Counter()
    for _ in range(round(400 / POLL_S)):
        node.run(POLL_S)
        assert node.caps_mhz[0] == node.caps_mhz[1]
        polls[node.decisions[0].cause] += 1
    assert 0 < polls["reference"] < 0.025 * polls.total()


def test_a_gpu_that_also_has_work_with_no_target_runs_at_full_speed(start):
    node = start(ServerTarget(URL, time_per_token=0.05, match=(Match(index=0),)))
    node.run(30)
    jobs = (node.server.job, Job("7", JobKind.SLURM))
    seen = replace(node.engine.snapshot().gpus[0].observation, jobs=jobs)
    (decision,) = node.engine.cycle([seen], Instant(node.now_s, 0.0)).values()
    assert (decision.setting.cap_mhz, budgets(node)) == (None, [0.05])
    assert "shares the GPU" in decision.reason


def test_one_server_that_cannot_be_read_gives_full_speed_to_the_gpu_that_it_shares(start):
    node = start(LOOSE, ServerTarget(f"{URL}/down", time_per_token=0.05, match=(Match(index=0),)))
    node.run(30)
    assert node.caps_mhz == [None]
    assert "latency cannot be measured" in node.decisions[0].reason


def test_a_report_does_not_count_the_server_as_over_its_budget(start, tmp_path):
    node = start(LOOSE)
    node.run(150)
    write_history(tmp_path / "history.sqlite", node.engine.ledger.drain())
    (tmp_path / "config.yaml").write_text(f"state_dir: {tmp_path}")
    command = ["report", "--json", "--config", str(tmp_path / "config.yaml")]
    jobs = json.loads(CliRunner().invoke(build_app("report"), command).stdout)["jobs"]
    assert jobs["most_slowed"][0]["estimated_slowdown_ratio"] > 0.07
    assert (jobs["count"], jobs["over_budget"]) == (1, 0)


def test_a_target_that_full_speed_misses_means_full_speed(start):
    node = start(ServerTarget(URL, time_per_token=0.004))
    node.run(20)
    assert node.caps_mhz == [None]
    assert "even so the server misses its target of 4ms per token" in node.decisions[0].reason


def test_the_cap_is_lifted_within_2_s_of_a_queue_starting_to_grow(start):
    """The targets are too loose to do it."""
    node = start(ServerTarget(URL, time_per_token=10.0), per_second=lambda t: 6.0 if t < 120 else 18.0)
    node.run(120)
    assert node.caps_mhz[0] < 1200
    empty_s = node.now_s
    while node.caps_mhz[0]:
        node.run(0.2)
        empty_s = empty_s if node.server.waiting else node.now_s
        assert node.now_s - empty_s <= 2
    assert node.decisions[0].cause == "queue"


def test_a_server_that_stops_or_restarts_gets_full_speed(start):
    node = start(ServerTarget(URL, time_per_token=0.05, match=(Match(index=0),)))
    node.run(30)
    assert urgent(node)
    node.node.stop(node.server)
    node.run(1)
    assert (node.caps_mhz, server_of(node).up, urgent(node)) == ([None], False, False)
    node.serve(chat(lambda _: 4.0, seed=2))
    for _ in range(8):
        node.run(1)
        assert node.caps_mhz == [None]
    assert "restarted" in server_of(node).problem
    node.run(20)
    assert (node.caps_mhz[0] < 1800, server_of(node).problem) == (True, "")


@pytest.mark.parametrize("wait_s", [0, 20])
def test_a_scrape_that_never_ends_means_full_speed(start, wait_s):
    node = start(LOOSE)
    node.run(20)
    node.engine.cycle([], Instant(20.0, 0.0), [ServerReading(URL, 20.0, wait_s=wait_s)])
    node.engine.cycle([], Instant(24.0 + wait_s, 0.0))
    assert server_of(node).floor.ratio < 1
    node.engine.cycle([], Instant(26.0 + wait_s, 0.0))
    assert server_of(node).floor.ratio == 1
    assert "no scrape of it has ended" in server_of(node).problem


def test_the_floor_starts_afresh_after_the_daemon_was_stopped_for_minutes(start):
    node = start(LOOSE)
    node.run(10)
    assert server_of(node).floor.ratio < 1
    node.engine.cycle([], Instant(130.0, 0.0), [ServerReading(URL, 130.0)])
    assert server_of(node).floor.ratio == 1


def test_a_server_that_has_not_opted_in_gets_only_a_prediction(start):
    node = start(LOOSE, jobs=Jobs(opt_in=True))
    node.run(10)
    assert node.caps_mhz == [None]
    assert node.engine.snapshot().gpus[0].estimate.prediction.likely_share > 0


def test_a_hold_wins_and_the_floor_does_not_sink_meanwhile(start):
    node = start(LOOSE)
    node.engine.set_holds([Hold()])
    node.run(60)
    assert node.caps_mhz == [None]
    assert server_of(node).floor.ratio > 0.9


def test_a_power_budget_wins(start):
    node = start(ServerTarget(URL, time_per_token=0.004), gpu_power_budget_watts=300)
    node.run(10)
    assert node.decisions[0].setting.power_limit_w <= 300


def test_the_configured_lowest_clock_still_applies(start):
    node = start(LOOSE, min_clocks_mhz={WorkClass.MEMORY: 1800})
    node.run(60)
    assert node.caps_mhz == [1800]


def test_observing_shows_the_figures_and_sets_nothing(start):
    node = start(LOOSE, mode=Mode.OBSERVE)
    node.run(30)
    server, energy_j = server_of(node), node.node.truth(0).energy_j
    assert (node.caps_mhz, budgets(node), urgent(node)) == ([None], [0.05], False)
    assert server.means_s[Latency.TIME_PER_TOKEN] == pytest.approx(0.007, rel=0.1)
    assert server.token_j == pytest.approx(energy_j / server.tokens, rel=0.05)


def test_a_match_names_the_gpus_and_one_for_another_host_is_left_out(start):
    here = ServerTarget(URL, time_per_token=0.05, match=(Match(index=1),))
    elsewhere = ServerTarget(f"{URL}/other", time_per_token=0.05, match=(Match(hostname="elsewhere"),))
    node = start(here, elsewhere, cards=2, served=(0, 1))
    node.run(2)
    assert (budgets(node), server_of(node).up) == ([0.05, math.inf], True)


def test_a_job_on_a_gpu_adds_and_removes_its_own_target(start):
    def ask_for_target(job):
        choice = Choice(server=Server(URL, {Latency.TIME_PER_TOKEN: 0.05}, job_id=job.id))
        node.engine.set_pods({job.id: Request(job, choice)})
        node.run(2)

    node = start()
    ask_for_target(Job("pod-on-no-gpu", JobKind.POD))
    assert (budgets(node), node.engine.servers) == ([0.05], ())
    ask_for_target(node.server.job)
    assert budgets(node) == [math.inf]
    node.engine.set_pods(None)
    node.run(0.2)
    assert (budgets(node), node.engine.servers) == ([0.05], ())


def test_an_untrusted_user_steers_only_the_gpus_of_their_own_job(start, monkeypatch):
    monkeypatch.setattr(SimSource, "user_trusted", False)
    node = start(ServerTarget(URL, time_per_token=0.05, match=(Match(index=0), Match(index=1))), cards=2)
    node.node.start([Step(KERNELS["stream"])], [1])
    node.run(40)
    assert [each.cause == "latency_target" for each in node.decisions] == [True, False]
    assert "name its `user`" in server_of(node).problem


def test_a_leader_and_its_worker_on_one_node_share_one_page_and_one_cap(start):
    node = start(cards=2)
    jobs = (node.server.job, node.node.start([Step(KERNELS["decode"])], [1]).job)
    server = ServerTarget(URL, time_per_token=0.05).server
    node.engine.set_pods(
        {job.id: Request(job, Choice(server=replace(server, job_id=job.id))) for job in jobs}
    )
    node.run(40)
    assert (budgets(node), len(server_of(node).uuids)) == ([math.inf] * 2, 2)
    assert node.caps_mhz[0] == node.caps_mhz[1]


@pytest.mark.parametrize("mode", Mode)
def test_run_time_never_applies_to_a_servers_gpu(start, mode):
    node = start(LOOSE, cards=2, slowdown_of=SlowdownOf.RUN_TIME)
    node.engine.configure(replace(node.engine.config, mode=mode), shipped_profiles())
    node.run(10)
    assert [terms.slowdown_of.value for terms in node.engine.terms.values()] == ["busy_time", "run_time"]


def test_work_that_the_servers_job_does_on_another_gpu_keeps_its_budget(start):
    node = start(LOOSE, cards=2)
    node.node.start([Step(KERNELS["tensor"])], [1], node.server.job)
    node.run(60)
    assert (budgets(node), len(server_of(node).uuids)) == ([math.inf, 0.05], 1)
    assert [each.cause == "latency_target" for each in node.decisions] == [True, False]


def test_a_process_of_the_servers_job_that_it_did_not_start_is_other_work(start):
    node = start(LOOSE)
    node.run(30)
    seen = node.engine.snapshot().gpus[0].observation
    (decision,) = node.engine.cycle([replace(seen, pids=seen.pids | {7})], Instant(32.0, 0.0)).values()
    assert (decision.setting.cap_mhz, budgets(node)) == (None, [0.05])


def test_a_slurm_jobs_own_budget_holds_on_a_gpu_that_a_match_names(start):
    node = start(
        ServerTarget(URL, time_per_token=0.05, match=(Match(index=0), Match(index=1))),
        cards=2,
        slowdown_budget=math.inf,
    )
    job = node.node.start([Step(KERNELS["tensor"])], [1], Job("7", JobKind.SLURM)).job
    node.engine.registry.start(Request(job, Choice(slowdown_budget=0.02)))
    node.run(40)
    assert (budgets(node), node.caps_mhz[1]) == ([math.inf, 0.02], None)


def test_latency_sensitive_holds_beside_a_target(start):
    node = start(LOOSE, latency_sensitive=True)
    node.run(60)
    decisions = {node.run(1) or node.decisions[0] for _ in range(30)}
    capped = [each for each in decisions if each.setting.cap_mhz]
    assert min(each.setting.cap_mhz for each in capped) >= H100.boost_mhz / 1.05 - 15
    assert "latency-sensitive" in capped[0].reason


def test_replies_are_tried_below_the_profiles_lowest_clock_a_step_at_a_time(start):
    node = start(ServerTarget(URL, time_per_token=1.0, time_to_first_token=20.0), per_second=lambda _: 1.0)
    node.run(1)
    (terms,) = node.engine.terms.values()
    lowest_mhz = profiled_mhz = max(curve[0].sm_mhz for curve in terms.profile.curves.values())
    for _ in range(180):
        node.run(1)
        cap_mhz = node.caps_mhz[0] or math.inf
        assert cap_mhz >= (1 - UNTRIED_SHARE) * lowest_mhz
        lowest_mhz = min(lowest_mhz, cap_mhz)
    assert lowest_mhz < (1 - UNTRIED_SHARE) * profiled_mhz


def prompts(per_second):
    return (each._replace(output_tokens=1) for each in chat(lambda _: per_second, seed=1))


def test_a_prefill_worker_is_not_slowed_past_the_clock_of_least_energy(tmp_path):
    node = ServedNode(control(servers=(ServerTarget(URL, time_to_first_token=20.0),)), tmp_path)
    node.serve(prompts(5.0))
    node.run(120)
    lowest_mhz = min(node.run(1) or node.caps_mhz[0] or math.inf for _ in range(60))
    assert server_of(node).floor.ratio * H100.boost_mhz < 1005 <= lowest_mhz < 1400


@pytest.mark.parametrize("clients", [1, 16])
def test_a_client_that_waits_for_its_replies_is_told_the_saving_on_each_token(tmp_path, clients):
    tuned, twin = (ServedNode(control(servers=(LOOSE,)), tmp_path) for _ in range(2))
    tokens, model = Counter(), ServedModel(replace(H100_7B, clients=clients))
    for node in (tuned, twin):
        requests = chat(lambda _: 1.0, seed=1)
        node.serve(requests, model=model, witness=lambda *seen, node=node: tokens.update({node: seen[-1]}))
    tuned.run(400)
    twin.now_s = tuned.now_s
    tuned_j, twin_j = (node.node.truth(0).energy_j / tokens[node] for node in (tuned, twin))
    totals = tuned.engine.ledger.totals(tuned.engine.cards[0].uuid)
    assert totals.saved_j / totals.baseline_j == pytest.approx(1 - tuned_j / twin_j, abs=0.02)


def test_the_host_is_charged_for_the_delay_of_a_client_that_waits(tmp_path):
    node = ServedNode(control(servers=(LOOSE,), host_watts_per_gpu=50), tmp_path)
    node.serve(chat(lambda _: 1.0, seed=1), model=ServedModel(replace(H100_7B, clients=4)))
    node.run(120)
    totals = node.engine.ledger.totals(node.engine.cards[0].uuid)
    assert totals.host_delay_j == pytest.approx(50 * totals.delay_s, rel=0.05)
    assert totals.delay_s > 1


def test_the_host_is_charged_nothing_for_a_server_that_keeps_pace(start):
    node = start(LOOSE, host_watts_per_gpu=125)
    node.run(90)
    (gpu,) = node.engine.snapshot().gpus
    assert gpu.totals.delay_s > 5
    assert (gpu.terms.host_w, gpu.totals.host_delay_j) == (125, 0)


@pytest.mark.parametrize("target", [0.009, 0.05, {"p99": 0.075}])
def test_observe_forecasts_what_the_target_then_saves(start, target):
    def totals(mode, seconds):
        node = start(ServerTarget(URL, time_per_token=target), mode=mode)
        node.run(seconds)
        return node.engine.ledger.totals(node.engine.cards[0].uuid)

    observed, tuned = totals(Mode.OBSERVE, 120), totals(Mode.CONTROL, 480)
    assert 1 / 1.5 < observed.predicted_likely_j / observed.energy_j / tuned.tuned_saving < 1.5


def test_observe_forecasts_nothing_for_a_target_that_is_already_missed(start):
    node = start(ServerTarget(URL, time_per_token=0.004), mode=Mode.OBSERVE)
    node.run(30)
    assert node.engine.ledger.totals(node.engine.cards[0].uuid).predicted_likely_j == 0
