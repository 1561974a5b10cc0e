"""A server's floor, from readings that are made to order."""

import math
from collections import deque

import pytest

from dvfsd.config.records import Latency
from dvfsd.config.schema import ServerTarget
from dvfsd.policy.latency.floor import LOWEST_LEVEL, MISSED_S, REACH, advance, unmeasured
from dvfsd.policy.latency.tails import MAX_LOAN, WINDOW_S
from dvfsd.policy.records import FloorCause
from dvfsd.servers.reader import SCRAPE_S
from dvfsd.servers.records import STEPS_LABEL, Lateness, ServerReading, Timing

FIRST_TOKEN = Latency.TIME_TO_FIRST_TOKEN
EDGES_S = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
STREAM, OTHER = (frozenset({("engine", name)}) for name in "01")


class Driven:
    """A server with a target of 1 s to the first token, whose cap is always its floor."""

    def __init__(self, target):
        self.server = ServerTarget("http://localhost/metrics", time_to_first_token=target).server
        self.control, self.minute, self.now_s = unmeasured(self.server), deque(maxlen=120), 0.0

    @property
    def ratio(self):
        return self.control.floor.ratio

    def run(self, seconds, took_s, count=5, waiting=0, empty_queues=()):
        """In each scrape, every stream in `took_s` has `count` requests that took that long."""
        for _ in range(round(seconds / SCRAPE_S)):
            self.now_s += SCRAPE_S
            timings = {(FIRST_TOKEN, each): Timing(count * s, count) for each, s in took_s.items()}
            lateness = {
                (target, each): Lateness(count, {edge: count * (s > edge) for edge in EDGES_S}, 1.0)
                for target in self.server.percentiles
                for each, s in took_s.items()
            }
            queues = {STREAM: waiting} | dict.fromkeys(empty_queues, 0)
            self.minute.append(
                ServerReading("", self.now_s, queues=queues, timings=timings, lateness=lateness)
            )
            self.control = advance(self.control, self.server, self.minute, self.ratio)


def test_a_quiet_hour_does_not_hide_one_stream_that_turns_late():
    server = Driven({"p99": 1.0})
    server.run(3600, {STREAM: 0.05, OTHER: 0.05})
    assert server.ratio == LOWEST_LEVEL
    server.run(10, {STREAM: 0.05, OTHER: 2.0})
    assert server.ratio == 1


def test_bursts_that_each_cost_several_quotas_under_a_cap_are_paid_for_in_full():
    server, late, requests, burst = Driven({"p99": 1.0}), 0, 0, 90
    for _ in range(24):
        server.run(300, {STREAM: 0.05}, count=2)
        is_capped = server.ratio < 1
        server.run(SCRAPE_S, {STREAM: 2.0 if is_capped else 0.05}, count=burst)
        late, requests = late + burst * is_capped, requests + 1200 + burst
    assert 0 < late <= 0.01 * requests + burst  # The last burst may not have been paid for yet.


def test_a_cluster_that_the_account_can_pay_for_raises_the_floor_but_does_not_lift_the_cap():
    server = Driven({"p99": 1.0})
    server.run(900, {STREAM: 0.05})
    server.run(SCRAPE_S, {STREAM: 8.0}, count=50)
    assert LOWEST_LEVEL < server.ratio < 0.5


@pytest.mark.parametrize(("slow_s", "ratio"), [(2, LOWEST_LEVEL), (10, 1)])
def test_only_the_first_seconds_of_a_stream_pass_for_a_warm_up(slow_s, ratio):
    server = Driven({"p99": 1.0})
    server.run(slow_s, {STREAM: 8.0})
    server.run(40, {STREAM: 0.05})
    assert server.ratio == ratio


def test_a_longer_queue_asks_for_a_higher_floor_and_holds_it_there():
    ratios = []
    for waiting in (4, 7, 12):  # Ten requests leave the queue in a second.
        server = Driven(1.0)
        server.run(120, {STREAM: 0.05})
        server.run(10, {STREAM: 0.05}, waiting=waiting)
        ratios.append(server.ratio)
    assert LOWEST_LEVEL < ratios[0] < ratios[1] < ratios[2] == 1


@pytest.mark.parametrize("target", [1.0, {"p99": 1.0}])
def test_a_burst_is_remembered_until_fresh_latencies_outweigh_it(target):
    server = Driven(target)
    server.run(120, {STREAM: 0.05})
    server.run(30, {STREAM: 0.05}, waiting=20)
    server.run(10, {STREAM: 0.05})
    remembered = server.ratio
    assert 0.5 < remembered < 1
    server.run(600, {})
    assert server.ratio >= remembered - 0.05
    server.run(600, {STREAM: 0.05})
    assert server.ratio == LOWEST_LEVEL


def test_a_server_with_several_queues_forgets_a_burst_sooner():
    def ratio_after_burst(**queues):
        server = Driven(1.0)
        server.run(120, {STREAM: 0.05}, **queues)
        server.run(30, {STREAM: 0.05}, waiting=20, **queues)
        assert server.ratio == 1
        server.run(120, {STREAM: 0.05}, **queues)
        return server.ratio

    assert LOWEST_LEVEL < ratio_after_burst(empty_queues=[OTHER]) < ratio_after_burst()


@pytest.mark.parametrize(("label", "pooled"), [("engine", True), ("model_name", False)])
def test_only_replicas_of_one_model_pool_the_evidence_of_a_cluster(label, pooled):
    def ratio_after_cluster(streams):
        server, quick = Driven({"p99": 1.0}), {frozenset({(label, str(n))}): 0.05 for n in range(streams)}
        server.run(400, quick)
        server.run(SCRAPE_S, quick | {frozenset({(label, "0")}): 8.0}, count=30)
        return server.ratio

    assert (ratio_after_cluster(4) < ratio_after_cluster(1)) is pooled


def test_replicas_spend_their_credit_sooner_than_a_stream_that_is_alone():
    def ratio_with(replicas):
        server, streams = Driven({"p99": 1.0}), [frozenset({("engine", str(n))}) for n in range(replicas)]
        for scrape in range(1, 601):  # Half of the allowed share is late, at any clock.
            server.run(SCRAPE_S, dict.fromkeys(streams, 0.4), count=199)
            server.run(SCRAPE_S, dict.fromkeys(streams, 0.4 if scrape % 2 else 1.5), count=2)
        return server.ratio

    assert ratio_with(8) < ratio_with(1)


def test_one_replica_among_many_still_keeps_the_target_by_itself():
    server, quick = Driven({"p99": 1.0}), {frozenset({("engine", str(n))}): 0.05 for n in range(8)}
    scrapes, late = 3600, 0
    for scrape in range(scrapes):  # Under a cap below 80%, a twentieth of this replica's requests are late.
        is_late = server.ratio < 0.8 and scrape % 20 == 0
        server.run(SCRAPE_S, quick | {STREAM: 2.0 if is_late else 0.05})
        late += is_late
    assert 0 < late / scrapes <= 0.01 + 1 / scrapes  # The last late scrape may not have been paid for yet.


def overdraw(server, stream, quotas):
    tail = server.control.tails[server.server.percentiles[0], stream]
    server.run(SCRAPE_S, {stream: 1.5}, count=round(tail.credit + quotas * tail.quota))


def replicas_with(late_every, seconds=900):
    """Four replicas, whose requests are all late in one scrape of so many."""
    server, streams = Driven({"p99": 1.0}), [frozenset({("engine", str(n))}) for n in range(4)]
    for scrape in range(1, round(seconds / SCRAPE_S)):
        server.run(SCRAPE_S, dict.fromkeys(streams, 0.05 if scrape % late_every else 1.5))
    return server


@pytest.mark.parametrize(
    ("late_every", "owed", "lifted"),
    [(200, 0.3, False), (200, 1.2, True), (math.inf, 0.3, True)],
    ids=["unlucky", "beyond the loan", "late alone"],
)
def test_a_replica_may_borrow_only_what_chance_could_have_cost_it(late_every, owed, lifted):
    server = replicas_with(late_every)
    overdraw(server, STREAM, owed)
    assert (server.ratio == 1) is lifted


def test_replicas_that_have_fallen_silent_lend_nothing():
    server = replicas_with(late_every=200)
    server.run(400, {STREAM: 0.05})
    overdraw(server, STREAM, 0.3)
    assert server.ratio == 1


def test_a_silent_replica_loses_its_loan_when_the_lenders_have_spent_their_credit():
    server = replicas_with(late_every=200)
    overdraw(server, STREAM, 0.5)
    assert server.ratio < 1
    for number in "123":
        overdraw(server, frozenset({("engine", number)}), -0.05)
    assert server.ratio == 1


def test_a_slower_replica_beside_peers_that_lend_passes_its_target_by_one_loan_at_most():
    server, peers = Driven({"p99": 1.0}), [frozenset({("engine", name)}) for name in "123"]
    scrapes, late = 3600, 0
    for scrape in range(1, scrapes):
        is_late = server.ratio < 1 and scrape % 20 == 0
        took_s = dict.fromkeys(peers, 0.05 if scrape % 200 else 1.5) | {STREAM: 1.5 if is_late else 0.05}
        server.run(SCRAPE_S, took_s)
        late += is_late
    assert 0 < late <= 0.01 * (scrapes + MAX_LOAN * WINDOW_S / SCRAPE_S) + 1


def test_replicas_that_are_all_in_debt_cannot_borrow_from_each_other():
    assert replicas_with(late_every=90).ratio == 1


@pytest.mark.parametrize(("age_s", "lifted"), [(60, False), (900, True)])
def test_only_a_young_stream_may_be_capped_while_it_owes_a_little(age_s, lifted):
    server = Driven({"p99": 1.0})
    server.run(age_s, {STREAM: 0.05})
    (tail,) = server.control.tails.values()
    server.run(SCRAPE_S, {STREAM: 1.5}, count=round(tail.credit + tail.quota / 10))
    (tail,) = server.control.tails.values()
    assert tail.credit < 0
    assert tail.overdrawn is lifted


def test_a_new_stream_has_full_speed_while_it_is_not_judged():
    server = Driven({"p99": 1.0})
    server.run(300, {STREAM: 0.05}, count=500)
    assert server.ratio == LOWEST_LEVEL
    server.run(2, {STREAM: 0.05, OTHER: 0.05}, count=500)
    assert server.ratio == 1
    server.run(10, {STREAM: 0.05, OTHER: 0.05}, count=500)
    assert server.ratio < 1


def test_the_level_does_not_sink_far_below_a_cap_that_a_percentile_holds_up():
    server = Driven({"p99": 1.0, "mean": 1.0})
    server.run(40, {STREAM: 0.05}, count=1)  # These are too few requests to allow a late one.
    assert server.ratio == 1
    assert server.control.level == pytest.approx(1 - REACH)


def test_the_steps_of_long_replies_keep_a_percentile_that_no_histogram_shows_yet():
    server = ServerTarget("http://localhost/metrics", time_per_token={"p95": 0.025}).server
    control, minute, steps_s = unmeasured(server), deque(maxlen=120), []
    for scrape in range(600):
        steps_s.append(0.015 / control.floor.ratio)
        timings = {
            (Latency.TIME_PER_TOKEN, frozenset({STEPS_LABEL})): Timing(SCRAPE_S, SCRAPE_S / steps_s[-1])
        }
        minute.append(ServerReading("", scrape * SCRAPE_S, timings=timings))
        control = advance(control, server, minute, control.floor.ratio)
    assert 0.02 < max(steps_s) < 0.026


@pytest.mark.parametrize("stays_late", [True, False])
def test_requests_that_queued_under_the_cap_do_not_show_that_full_speed_misses_a_percentile(stays_late):
    server = Driven({"p99": 1.0})
    server.run(120, {STREAM: 0.05})
    server.run(SCRAPE_S, {STREAM: 0.05}, waiting=200)
    assert (server.ratio, server.control.floor.cause) == (1, FloorCause.QUEUE)
    server.run(MISSED_S, {STREAM: 2.0})
    assert (server.ratio, server.control.floor.cause) == (1, FloorCause.OVERDRAWN)
    server.run(5, {STREAM: 2.0 if stays_late else 0.05})
    assert server.control.floor.cause is (FloorCause.MISSED if stays_late else FloorCause.OVERDRAWN)
