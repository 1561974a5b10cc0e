"""Each engine's habits, in simulated time: a scripted page answers the cap that dvfsd sets on a busy GPU."""

import math
import re
from collections import Counter, deque
from contextlib import nullcontext
from random import Random

import pytest

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.config.load import load_config
from dvfsd.config.records import Latency
from dvfsd.config.schema import Match, ServerEngine, ServerTarget
from dvfsd.servers.reader import SCRAPE_S, NotLoadedError
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import IDLE, KERNELS
from dvfsd.sim.server import URL
from dvfsd.sim.specs import H100
from testbed.harness import control
from testbed.serving import ServedNode

TARGET_S, GPU = 0.025, (Match(index=0),)
PER_TOKEN, FIRST = "inter_token_latency_seconds", "time_to_first_token_seconds"
BOTH = {"time_per_token": TARGET_S, "time_to_first_token": 0.5}


class Page:
    """Before each scrape, `script` adds half a second's work to the values."""

    user_trusted = True
    edges_s = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, math.inf)

    def __init__(self, node, script):
        self.node, self.script, self.values, self.digits = node, script, Counter(), 17

    @property
    def stretch(self):
        """The time of any work, over its time at full speed."""
        return H100.clocks_mhz[-1] / (next(iter(self.node.caps_mhz), None) or H100.clocks_mhz[-1])

    def observe(self, name, seconds, count=20, labels=""):
        self.values[f"{name}_sum{labels}"] += seconds * count
        self.values[f"{name}_count{labels}"] += count
        for edge_s in self.edges_s:
            self.values[f'{name}_bucket{{le="{edge_s}",{labels[1:-1]}}}'] += count * (seconds <= edge_s)

    def page(self):
        self.script(self)
        yield "".join(f"{name} {value:.{self.digits}g}\n" for name, value in self.values.items()).encode()

    def knock(self):
        pass

    def listener(self):
        raise DvfsdError("it is on another node.")


@pytest.fixture
def start(tmp_path, monkeypatch):
    # The scripts hold their number of requests still, and would pass for clients that wait for replies.
    monkeypatch.setattr("dvfsd.policy.latency.traffic.CLOSED_DISPERSION", 0.0)

    def start(*scripts, work=KERNELS["decode"], servers=(), **targets):
        urls = [f"{URL}/{number}" for number in range(len(scripts))]
        targets = targets or {"time_per_token": TARGET_S}
        servers = servers or tuple(ServerTarget(url, match=GPU, **targets) for url in urls)
        node = ServedNode(control(servers=servers), tmp_path)
        pages = {server.url: Page(node, script) for server, script in zip(servers, scripts, strict=True)}
        node.open_source, node.page = lambda server: pages[server.url], pages[servers[0].url]
        node.node.start([Step(work)])
        return node

    return start


def stretches(node, seconds):
    """At each scrape."""
    return [node.run(SCRAPE_S) or node.page.stretch for _ in range(round(seconds / SCRAPE_S))]


def settled(node, after_s=120):
    """The mean stretch over two minutes."""
    node.run(after_s)
    return sum(each := stretches(node, 120)) / len(each)


def server_of(node):
    return node.engine.snapshot().servers[0]


def healthy(page):
    page.observe(f"vllm:{PER_TOKEN}", 0.005 * page.stretch)
    page.values["vllm:num_requests_running"] = 1


def only_gauges(page):
    page.values["sglang:num_running_reqs"] = 6


def only_first_tokens(page):
    page.values["vllm:generation_tokens_total"] += 5
    page.observe(f"vllm:{FIRST}", 0.05 * page.stretch, 5)
    page.observe(f"vllm:{PER_TOKEN}", 0, 0)


def short_unstreamed_replies(page):
    page.values["sglang:generation_tokens_total"] += 30
    page.observe(f"sglang:{FIRST}", 0.05, 1)


def nothing_runs(page):
    page.observe(f"vllm:{PER_TOKEN}", 0, 0)


@pytest.mark.parametrize(
    ("script", "targets", "advice"),
    [
        (only_gauges, {}, "prefill worker.*remove all of its targets"),
        (only_gauges, {"time_to_first_token": 0.5}, "prefill worker.*remove all of its targets"),
        (only_first_tokens, {}, "give it time_to_first_token instead"),
        (short_unstreamed_replies, {}, "not streamed.*give it time_to_first_token instead"),
        (short_unstreamed_replies, BOTH, "not streamed.*remove that target"),
        (nothing_runs, {}, "other work is on its GPUs"),
    ],
)
def test_a_page_that_measures_nothing_for_the_target_means_full_speed_and_says_why(
    start, script, targets, advice
):
    node = start(script, **targets)
    assert set(stretches(node, 60)) == {1}
    assert (server_of(node).up, node.decisions[0].cause) == (False, "latency_unmeasured")
    assert re.search(advice, server_of(node).problem)


def test_counters_that_freeze_lift_the_cap_until_they_move_again(start):
    node = start(healthy)
    node.run(60)
    assert node.page.stretch > 2
    node.page.script = lambda page: None
    node.run(7)
    assert set(stretches(node, 60)) == {1}
    assert "has shown no new" in server_of(node).problem
    node.page.script = healthy
    node.run(30)
    assert (node.page.stretch > 1.5, server_of(node).problem) == (True, "")


def test_only_a_page_like_a_prefill_workers_is_told_about_those(start):
    def ordinary(page):
        healthy(page)
        page.observe(f"vllm:{FIRST}", 0.05)

    node = start(ordinary)
    node.run(5)
    node.page.script = lambda page: None
    node.run(10)
    assert "has hung" in server_of(node).problem
    assert "prefill" not in server_of(node).problem
    node = start(only_first_tokens)
    node.run(10)
    assert "A prefill worker has only" in server_of(node).problem


@pytest.mark.parametrize(
    ("hung", "named"),
    [
        ({5}, "latency for engine='5' in"),
        (range(5), "for engine='0', engine='1', engine='2' and 2 more in"),
        (range(8), "latency in"),
    ],
)
def test_the_engines_that_hang_are_named_unless_all_do(start, hung, named):
    def script(page):
        for engine in range(8):
            labels = f'{{engine="{engine}",model_name="a",other="{engine}"}}'
            page.observe(f"vllm:{PER_TOKEN}", 0.005, 0 if engine in hung else 20, labels)
            page.values[f"vllm:num_requests_running{labels}"] = 1

    node = start(script)
    node.run(10)
    assert named in server_of(node).problem


def test_one_model_that_freezes_is_not_hidden_by_another(start):
    def script(page):
        page.observe(f"vllm:{PER_TOKEN}", 0.005, labels='{model_name="a"}')
        page.values['vllm:num_requests_running{model_name="b"}'] = 1

    node = start(script)
    node.run(7)
    assert (set(stretches(node, 30)), server_of(node).up) == ({1}, False)


def test_an_idle_server_is_well_and_its_cap_does_not_sink(start):
    node = start(nothing_runs, work=IDLE)
    assert (set(stretches(node, 120)), server_of(node).up) == ({1}, True)


def test_health_checks_of_one_token_on_an_idle_server_raise_no_alarm(start):
    node = start(only_first_tokens, work=IDLE)
    assert (set(stretches(node, 30)), server_of(node).up) == ({1}, True)


def test_the_cap_sinks_only_while_every_target_is_measured(start):
    def script(page):
        healthy(page)
        page.observe(f"vllm:{FIRST}", 0.01, 0 if page.values[f"vllm:{FIRST}_count"] else 1)

    node = start(script, **BOTH)
    assert set(stretches(node, 130)) == {1}
    assert "no new time_to_first_token" in server_of(node).problem


def decode_worker(page):
    healthy(page)
    page.observe(f"vllm:{FIRST}", 0, 0)


@pytest.mark.parametrize(("script", "stretch"), [(only_first_tokens, 1.8), (decode_worker, 2)])
def test_a_prefill_or_decode_worker_works_with_the_target_that_it_can_measure(start, script, stretch):
    """A prefill worker stops at its clock of least energy, which is about half of the top one."""
    node = start(script, **BOTH)
    assert (settled(node) > stretch, server_of(node).problem) == (True, "")


@pytest.mark.parametrize(
    ("quick", "slow"),
    [
        (("vllm", '{model_name="a"}'), ("vllm", '{model_name="b"}')),
        (("vllm", '{engine="0"}'), ("vllm", '{engine="1"}')),
        (("sglang", '{priority="0"}'), ("sglang", '{priority="9"}')),
        (("vllm", ""), ("sglang", "")),
    ],
)
def test_the_worst_stream_decides_though_another_is_busier(start, quick, slow):
    def script(page):
        page.observe(f"{quick[0]}:{PER_TOKEN}", 0.005 * page.stretch, 1000, quick[1])
        page.observe(f"{slow[0]}:{PER_TOKEN}", 0.018 * page.stretch, 10, slow[1])

    node = start(script)
    assert 0.8 * TARGET_S < 0.018 * settled(node) < TARGET_S
    assert server_of(node).means_s[Latency.TIME_PER_TOKEN] > 0.018


@pytest.mark.parametrize(("target", "least_s"), [(TARGET_S, 0.02), ({"p95": TARGET_S}, 0.013)])
def test_with_speculative_decoding_the_time_is_per_token_and_not_per_step(start, target, least_s):
    def script(page):
        page.observe(f"vllm:{PER_TOKEN}", 0.03 * page.stretch, 20)
        page.observe(f"vllm:{FIRST}", 0.1, 10)
        page.values["vllm:generation_tokens_total"] += 20 * 3 + 10

    assert least_s < 0.01 * settled(start(script, time_per_token=target), after_s=300) < TARGET_S


@pytest.mark.parametrize("seed", range(3))
def test_eight_engines_with_short_queues_are_capped_until_one_queue_is_long(start, seed):
    random, backlog = Random(seed), Counter()

    def script(page):
        healthy(page)
        for engine in range(8):
            waiting = sum(random.random() < 0.01 for _ in range(30)) + backlog[engine]
            page.values[f'vllm:num_requests_waiting{{engine="{engine}"}}'] = waiting

    node = start(script)
    assert settled(node) > 2
    backlog[5] = 4
    node.run(1)
    assert (node.page.stretch, node.decisions[0].cause) == (1, "queue")


@pytest.mark.parametrize(("reason", "cause"), [("deferred", "latency_target"), ("capacity", "queue")])
def test_only_requests_that_wait_for_capacity_are_a_queue(start, reason, cause):
    def script(page):
        healthy(page)
        page.values["vllm:num_requests_waiting"] = 9
        for each in ("deferred", "capacity"):
            page.values[f'vllm:num_requests_waiting_by_reason{{reason="{each}"}}'] = 9 * (each == reason)

    node = start(script)
    node.run(20)
    assert cause in {node.run(5) or node.decisions[0].cause for _ in range(2)}


class Replies:
    """Replies of one length, which start at even intervals and are counted only when they end."""

    def __init__(self, engine, token_s, tokens, at_once=1, served=0):
        self.engine, self.token_s, self.tokens, self.at_once, self.served = (
            engine,
            token_s,
            tokens,
            at_once,
            served,
        )
        self.steps, self.running, self.means_s = 0.0, deque(), []

    def __call__(self, page):
        now_s = page.node.now_s
        self.steps += SCRAPE_S / (self.token_s * page.stretch)
        if self.running and self.steps - self.running[0][1] >= self.tokens:
            began_s, steps = self.running.popleft()
            self.means_s.append((now_s - began_s) / (self.steps - steps))
        if not self.running or self.steps - self.running[-1][1] >= self.tokens / self.at_once:
            self.running.append((now_s, self.steps))
        ended, tokens = len(self.means_s), self.served + self.tokens * len(self.means_s)
        if self.engine == "llama.cpp":
            page.digits = 6
            values = {
                "llamacpp:tokens_predicted_total": tokens,
                "llamacpp:tokens_predicted_seconds_total": self.served * 0.02
                + self.tokens * sum(self.means_s),
                "llamacpp:n_decode_total": self.served + math.floor(self.steps),
                "llamacpp:requests_processing": len(self.running),
            }
        else:
            values = {
                "trtllm_generation_tokens_total": tokens,
                "trtllm_time_per_output_token_seconds_sum": sum(self.means_s),
                "trtllm_time_per_output_token_seconds_count": ended,
                "trtllm_num_requests_running": len(self.running),
            }
        page.values = Counter(values)


@pytest.mark.parametrize("engine", ["llama.cpp", "TensorRT-LLM"])
def test_a_long_slow_reply_after_short_quick_ones_keeps_the_target(start, engine):
    replies = Replies(engine, 0.004, tokens=100)
    node = start(replies)
    node.run(90)
    assert node.page.stretch > 2.5
    ended = len(replies.means_s)
    replies.token_s, replies.tokens = 0.014, 4000
    while len(replies.means_s) == ended:
        node.run(1)
    assert replies.means_s[-1] < TARGET_S


@pytest.mark.parametrize("engine", ["llama.cpp", "TensorRT-LLM"])
@pytest.mark.parametrize(("tokens", "at_once"), [(200, 4), (6000, 30)])
def test_replies_that_are_counted_late_do_not_let_the_cap_overshoot(start, engine, tokens, at_once):
    replies = Replies(engine, 0.014, tokens, at_once)
    node = start(replies)
    node.run(1200)
    assert 0.7 * TARGET_S < max(replies.means_s) < TARGET_S


@pytest.mark.parametrize("served", [3e6, 1.2e8, 2e9])
def test_llama_cpps_six_digits_neither_raise_the_cap_nor_lose_the_target(start, served):
    replies = Replies("llama.cpp", 0.012, tokens=200, served=served)
    node = start(replies)
    node.run(600)
    assert 0.012 * sum(each := stretches(node, 1200)) / len(each) > 0.65 * TARGET_S
    assert max(replies.means_s) < TARGET_S
    assert server_of(node).problem == ""


def test_a_routers_model_that_is_not_loaded_holds_back_no_other(start):
    def unloaded(page):
        raise NotLoadedError

    node = start(healthy, unloaded)
    assert settled(node) > 2
    assert all(each.up for each in node.engine.snapshot().servers)


def test_an_idle_server_is_not_blamed_for_its_neighbours_work(start):
    node = start(nothing_runs, healthy)
    node.run(30)
    assert server_of(node).problem == ""


def test_the_reason_tells_too_few_requests_from_a_debt_of_late_ones(start):
    def serving(seconds, count):
        return lambda page: page.observe(f"vllm:{FIRST}", seconds, count)

    node = start(serving(0.02, 0), time_to_first_token={"p99": 0.25})
    for count, seconds in ((0, 4), (1, 10)):
        node.page.script = serving(0.02, count)
        node.run(seconds)
        assert node.decisions[0].cause == "few_requests"
        assert "too few requests have been seen to judge the target of 250ms" in node.decisions[0].reason
    node.page.script = serving(0.02, 10)
    node.run(30)
    assert max(stretches(node, 10)) > 1
    node.page.script = serving(0.4, 10)
    node.run(2)
    node.page.script = serving(0.02, 10)
    node.run(10)
    assert (node.page.stretch, node.decisions[0].cause) == (1, "latency_debt")
    assert "to make up for earlier requests that missed the target" in node.decisions[0].reason


def test_a_rare_models_percentile_is_not_hidden_by_a_busier_model(start):
    def script(page):
        page.observe(f"vllm:{FIRST}", 0.02, 1000, '{model_name="a"}')
        page.observe(f"vllm:{FIRST}", 0.3, 1, '{model_name="b"}')

    node = start(script, time_to_first_token={"p99": 0.25})
    node.run(10)
    assert (set(stretches(node, 60)), node.decisions[0].cause) == ({1}, "latency_missed")
    assert "250ms to first token at p99" in node.decisions[0].reason


@pytest.mark.parametrize(
    ("script", "seconds", "cause"),
    [
        (Replies("llama.cpp", 0.004, 100), 0.025, "llama.cpp has no histogram.*only a mean"),
        (healthy, 0.008, "lowest bucket edge for time_per_token is 10ms.*custom_histogram_buckets"),
    ],
)
def test_a_percentile_that_the_page_cannot_show_means_full_speed_and_says_why(start, script, seconds, cause):
    node = start(script, time_per_token={"p99": seconds})
    assert set(stretches(node, 20)) == {1}
    assert re.search(cause, server_of(node).problem)


DESCRIBED = """
servers:
  - url: http://simulated:8000/metrics
    match: {index: 0}
    time_per_token: 25ms
    engine: {name: Mine, unit: us, running: 'jobs{state="running"}', time_per_token: %s}
"""


@pytest.mark.parametrize("series", ["gap", "gap_sum / gap_count"])
def test_an_operator_can_describe_an_engine(start, tmp_path, series):
    def script(page):
        page.observe("gap", 10_000 * page.stretch)
        page.values['jobs{state="running"}'] = 1

    (tmp_path / "config.yaml").write_text(DESCRIBED % series)
    node = start(script, servers=load_config(tmp_path / "config.yaml").servers)
    assert 0.8 * TARGET_S < 0.01 * settled(node) < TARGET_S
    assert server_of(node).engine == "Mine"


@pytest.mark.parametrize(("series", "cause"), [("null", "names no metric"), ("'rate(x)'", "is not a series")])
def test_a_description_that_cannot_work_is_refused(tmp_path, series, cause):
    (tmp_path / "config.yaml").write_text(DESCRIBED % series)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(("series", "refused"), [("a / b", True), ("a", False), ("a_sum / a_count", False)])
def test_a_percentile_needs_a_described_latency_that_can_be_a_histogram(tmp_path, series, refused):
    (tmp_path / "config.yaml").write_text((DESCRIBED % series).replace("25ms", "{p99: 25ms}"))
    with pytest.raises(InputError, match="p99 needs a histogram") if refused else nullcontext():
        load_config(tmp_path / "config.yaml")


NAMES = {
    "time_per_token": "gap",
    "time_to_first_token": "first",
    "tokens": "tokens_total",
    "waiting": 'jobs{state="waiting"}',
    "running": 'jobs{state="running"}',
    "steps": "steps_total",
}


def ours(page):
    page.observe("gap", 0.005 * page.stretch)
    page.observe("first", 0.05, 1)
    page.values.update({"tokens_total": 21, "steps_total": 20})
    page.values[NAMES["waiting"]], page.values[NAMES["running"]] = 0, 1


def described(names):
    return {"time_per_token": TARGET_S, "engine": ServerEngine("Ours", **names)}


@pytest.mark.parametrize(
    ("key", "names"),
    [
        *((key, NAMES | {key: "typo"}) for key in NAMES),
        ("waiting", NAMES | {"waiting": 'jobs{state="wating"}'}),
        ("time_per_token", {"time_per_token": "typo", "running": NAMES["running"]}),
    ],
)
def test_a_mistyped_series_means_full_speed_and_is_named(start, key, names):
    node = start(ours, **described(names))
    assert (set(stretches(node, 20)), node.decisions[0].cause) == ({1}, "latency_unmeasured")
    assert server_of(node).problem.startswith(f"its page lacks {names[key]} (`{key}`). Correct that name")


def test_a_described_series_may_be_absent_until_the_first_request(start):
    node = start(lambda page: page.values.update({NAMES["running"]: 0}), work=IDLE, **described(NAMES))
    node.run(20)
    assert server_of(node).up
    node.page.script = ours
    assert all(node.run(SCRAPE_S) or server_of(node).up for _ in range(20))


def test_a_described_prefill_worker_need_not_show_the_series_of_decoding(start):
    def script(page):
        page.observe("first", 0.05, 5)
        page.values.update({"tokens_total": 5, NAMES["waiting"]: 0, NAMES["running"]: 0})

    node = start(script, **described(NAMES) | BOTH)
    node.run(30)
    assert (node.page.stretch > 1, server_of(node).problem) == (True, "")
