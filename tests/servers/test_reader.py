import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Latency, Server
from dvfsd.config.schema import ServerTarget
from dvfsd.jobs.records import Job, JobKind
from dvfsd.servers import reader as module
from dvfsd.servers.reader import WARM_UP_S
from dvfsd.servers.records import Demand, Timing
from testbed.pages import sglang, vllm

JOB = Job("pid-7", JobKind.PROCESS)
SERVER = Server("http://127.0.0.1:1/metrics", dict.fromkeys(Latency, 1.0))


class Reader(module.Reader):
    def read(self, now_s):
        return super().read(now_s, Demand())


class Source:
    user_trusted = True

    def __init__(self, engine):
        self.render = engine.render

    def page(self):
        yield self.render()

    def listener(self):
        return JOB

    def family(self, pids):
        return pids


def down():
    raise DvfsdError("it is down.")


def test_a_reading_is_what_happened_since_the_last_and_never_spans_a_gap():
    engine = vllm()
    source = Source(engine)
    reader = Reader(SERVER, source)
    engine.serve(9.0, 1.0, tokens=100)
    assert reader.read(0.0).tokens == 0
    engine.serve(0.25, 0.5, tokens=3)
    reading = reader.read(0.5)
    assert (reading.tokens, reading.listener, reading.engine) == (3, JOB, "vLLM")
    assert {latency: timing for (latency, _), timing in reading.timings.items()} == {
        Latency.TIME_PER_TOKEN: Timing(1, 2),
        Latency.TIME_TO_FIRST_TOKEN: Timing(0.25, 1),
    }

    source.render = down
    assert reader.read(1.0).problem == "it is down."
    engine.serve(9.0, 1.0, tokens=100)
    source.render = engine.render
    assert (reader.read(60.0).problem, reader.read(60.5).tokens) == ("", 0)


def test_a_series_that_misses_one_page_does_not_bring_its_whole_past_back_as_new():
    engine, other = vllm(), ("a model", "1")
    engine.serve(0.1, 0.01, tokens=10)
    engine.serve(0.1, 0.01, tokens=1000, labels=other)
    source = Source(engine)
    reader = Reader(ServerTarget(SERVER.url, time_per_token={"p99": 1.0, "mean": 1.0}).server, source)
    reader.read(0.0)
    lines = engine.render().splitlines(keepends=True)
    source.render = lambda: b"".join(line for line in lines if b'engine="1"' not in line)
    reader.read(0.5)
    source.render = engine.render
    back = reader.read(1.0)
    assert (back.problem, back.tokens, back.timings, back.lateness) == ("", 0, {}, {})
    engine.serve(0.1, 0.01, tokens=3, labels=other)
    assert reader.read(1.5).tokens == 3


def test_a_restart_is_named_until_the_server_has_warmed_up():
    engine = vllm()
    engine.serve(0.1, 0.01, tokens=10)
    source = Source(engine)
    reader = Reader(SERVER, source)
    reader.read(0.0)
    source.render = vllm().render
    assert all("restarted" in reader.read(now_s).problem for now_s in (1.0, WARM_UP_S))
    assert not reader.read(WARM_UP_S + 1).problem


def test_a_server_that_has_served_nothing_lacks_nothing():
    engine = sglang()
    reader = Reader(SERVER, Source(engine))
    assert not reader.read(0.0).problem
    engine.serve(0.1, 0.01, tokens=1)  # A health check.
    assert not reader.read(0.5).problem


@pytest.mark.parametrize(
    ("page", "problem"),
    [
        (
            b"llamacpp:tokens_predicted_total 0",
            "llama.cpp does not measure time_to_first_token. Give it only",
        ),
        (b"vllm:generation_tokens_total 50", "lacks vllm:inter_token_latency_seconds."),
    ],
)
def test_a_target_with_no_metric_is_named(page, problem):
    source = Source(vllm())
    source.render = lambda: page
    assert problem in Reader(SERVER, source).read(0.0).problem


def test_the_port_is_not_looked_up_when_the_gpus_are_known():
    source = Source(vllm())
    source.listener = down
    assert Reader(SERVER, source).read(0.0).problem
    for known in ({"job_id": "pod-1"}, {"matched": True}):
        assert not Reader(Server(SERVER.url, SERVER.targets_s, **known), source).read(0.0).problem
