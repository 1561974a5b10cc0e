"""Percentile targets on the simulated server, judged by the true latency of every request and token."""

from collections import Counter

import pytest

from dvfsd.base.errors import InputError
from dvfsd.cli import status_text
from dvfsd.config.load import load_config
from dvfsd.config.records import Latency
from dvfsd.config.schema import ServerTarget
from dvfsd.daemon.control.status import node_status
from dvfsd.sim.server import URL, chat
from testbed.harness import control
from testbed.serving import ServedNode


def run(tmp_path, latency, percentile, target_s, per_second, seconds, seed=0):
    """The node, and the share that was late."""
    node = ServedNode(
        control(servers=(ServerTarget(URL, **{latency.value: {percentile: target_s}}),)), tmp_path
    )
    counts = Counter()

    def witness(kind, _now_s, took_s, count):
        counts[took_s > target_s] += count * (kind is latency)

    node.server = node.serve(chat(per_second, seed), witness=witness)
    node.run(seconds)
    return node, counts[True] / counts.total()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "per_second", [lambda _: 5.0, lambda t: 2.0 if t % 300 < 150 else 8.0], ids=["steady", "changing"]
)
@pytest.mark.parametrize(
    ("latency", "percentile", "target_s", "allowed"),
    [(Latency.TIME_TO_FIRST_TOKEN, "p99", 0.25, 0.01), (Latency.TIME_PER_TOKEN, "p97.5", 0.05, 0.025)],
)
def test_the_late_share_holds_and_energy_is_saved(
    tmp_path, latency, percentile, target_s, allowed, per_second, seed
):
    node, late = run(tmp_path, latency, percentile, target_s, per_second, 900, seed)
    totals = node.engine.ledger.totals(node.engine.cards[0].uuid)
    assert 0 < late <= allowed
    assert totals.saved_j / totals.baseline_j > 0.05


def test_a_target_between_two_edges_uses_the_lower_and_status_says_how_to_add_one(tmp_path):
    node, _ = run(tmp_path, Latency.TIME_TO_FIRST_TOKEN, "p90", 0.4, lambda _: 5.0, 10)
    status = node_status(node.engine.snapshot(), (), "", 0.0, simulated=True)
    assert status.servers[0].percentiles[0].edge_seconds == 0.25
    shown = status_text.render(status)
    assert "over 250ms to first token (target p90 400ms)" in shown
    assert "the lower one counts. Add an edge there with vLLM's custom_histogram_buckets." in shown


def test_at_a_low_request_rate_the_window_grows_and_a_few_requests_prove_little(tmp_path):
    node, _ = run(tmp_path, Latency.TIME_TO_FIRST_TOKEN, "p99", 5.0, lambda _: 0.1, 600)
    (server,) = node.engine.snapshot().servers
    (tail,) = server.tails.values()
    assert 40 < tail.count < 100
    assert server.floor.ratio == 1
    node.run(900)
    assert node.engine.snapshot().servers[0].floor.ratio < 0.85


def test_a_queue_that_drains_well_within_the_target_does_not_lift_the_cap(tmp_path):
    def in_bursts(now_s):
        return 60.0 if now_s % 30 < 2 else 4.0

    node, _ = run(tmp_path, Latency.TIME_TO_FIRST_TOKEN, "p99", 20.0, in_bursts, 120)
    seen = [(node.run(0.5), node.server.waiting, node.decisions[0].cause) for _ in range(120)]
    assert max(waiting for _, waiting, _ in seen) > 10
    assert "queue" not in {cause for *_, cause in seen}


def test_an_overload_lifts_the_cap_before_any_request_is_late(tmp_path):
    node, late = run(
        tmp_path, Latency.TIME_TO_FIRST_TOKEN, "p99", 10.0, lambda t: 4.0 if t < 120 else 30.0, 120
    )
    assert node.caps_mhz[0] < 1200
    while node.decisions[0].cause != "queue":
        node.run(0.5)
        assert node.now_s < 140
    (tail,) = node.engine.snapshot().servers[0].tails.values()
    assert (late, tail.late_share) == (0, 0)


def test_a_target_on_the_lowest_edge_saves_too(tmp_path):
    node, late = run(tmp_path, Latency.TIME_PER_TOKEN, "p90", 0.01, lambda _: 2.0, 120)
    assert late <= 0.1
    assert node.engine.snapshot().servers[0].floor.ratio < 0.8


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("{p0.99: 1s}", "ambiguous.*Write p99 for the quantile 0.99"),
        ("{p0.999: 1s}", "Write p99.9 for"),
        ("{p0.001: 1s}", "ambiguous.*Write one like p99"),
        ("{p99:500ms}", "no space after its colon"),
        ('"p99: 500ms"', "one value.*no quotes"),
        ("p99:500ms", "a space after the colon"),
        ("{p99: 500}", "with its unit"),
    ],
)
def test_a_miswritten_percentile_is_refused_with_its_cause(tmp_path, written, cause):
    (tmp_path / "config.yaml").write_text(f"servers:\n  - url: {URL}\n    time_per_token: {written}\n")
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "config.yaml")
