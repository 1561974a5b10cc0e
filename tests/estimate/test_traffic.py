"""The steps that a server would add with no cap, against a batcher that really runs at both speeds."""

import math
from collections import Counter
from random import Random

import pytest

from dvfsd.config.records import Latency
from dvfsd.estimate.records import Load
from dvfsd.estimate.traffic import ExtraSteps
from dvfsd.policy.latency.traffic import advance_load
from dvfsd.servers.reader import SCRAPE_S
from dvfsd.servers.records import ServerReading, Timing
from dvfsd.sim.batching import Batcher, Request
from dvfsd.sim.server import H100_7B, chat

DURATION_S = 1800
STREAM = frozenset()


def in_bursts(seed):
    """Long prompts with short replies, which come faster for a while than a capped server can take them."""
    random = Random(seed)
    for start_s in range(0, DURATION_S - 30, 30):
        for arrival_s in sorted(random.uniform(0, 6) for _ in range(80)):
            yield Request(start_s + arrival_s, random.randint(1000, 3000), random.randint(2, 60))


ARRIVALS = {
    "far apart": lambda seed: (
        each._replace(arrival_s=10.0 * n) for n, each in enumerate(chat(lambda _: 1, seed))
    ),
    "light": lambda seed: chat(lambda _: 0.5, seed),
    "never idle": lambda seed: chat(lambda _: 6.0, seed),
    "changing": lambda seed: chat(lambda t: 0.2 if t % 300 < 150 else 5.0, seed),
    "in bursts": in_bursts,
}


def uncapped_busy_s(requests, slowdown, *, times_first_tokens=True):
    """The busy time with no cap, as it is estimated from a run with this slowdown after its first minute."""
    seconds, counts = Counter(), Counter()

    def witness(latency, _now_s, took_s, count):
        seconds[latency] += took_s * count
        counts[latency] += count

    batcher, steps = Batcher(H100_7B, requests, witness), ExtraSteps()
    load, before, total_s = Load(), ServerReading("", 0.0), 0.0
    while (start_s := batcher.now_s) < DURATION_S:
        slower = slowdown if start_s > 60 else 0.0
        busy_s = sum(batcher.run(start_s + SCRAPE_S, 1 / (1 + slower), 1 / (1 + slower)))
        timed = [each for each in counts if times_first_tokens or each is Latency.TIME_PER_TOKEN]
        reading = ServerReading(
            url="",
            end_s=batcher.now_s,
            tokens=counts.total(),
            running=batcher.running,
            queues={STREAM: len(batcher.waiting)},
            timings={(each, STREAM): Timing(seconds[each], counts[each]) for each in timed},
        )
        seconds.clear()
        counts.clear()
        load, before, poll_s = advance_load(load, before, reading), reading, batcher.now_s - start_s
        work_s = busy_s / (1 + slower)
        total_s += work_s + steps.refilled(load, poll_s, busy_s / poll_s, slower) * (busy_s - work_s)
    return total_s


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("times_first_tokens", "error"), [(True, 0.025), (False, 0.05)])
@pytest.mark.parametrize("arrivals", ARRIVALS.values(), ids=ARRIVALS)
def test_the_busy_time_with_no_cap_is_found_however_requests_come(arrivals, times_first_tokens, error, seed):
    true_s = sum(Batcher(H100_7B, arrivals(seed), lambda *_: None).run(DURATION_S, 1.0, 1.0))
    estimated_s = uncapped_busy_s(arrivals(seed), 1.0, times_first_tokens=times_first_tokens)
    assert estimated_s == pytest.approx(true_s, abs=error * DURATION_S)


def test_replicas_share_the_load_and_one_token_does_not_set_the_time_of_a_step():
    queues = {frozenset({("engine", name)}): 0 for name in "01"}

    def reading(end_s, tokens, token_s):
        timings = {
            (Latency.TIME_TO_FIRST_TOKEN, STREAM): Timing(1.0, 4),
            (Latency.TIME_PER_TOKEN, STREAM): Timing(tokens * token_s, tokens),
        }
        return ServerReading("", end_s, queues=queues, timings=timings)

    load = advance_load(Load(), reading(0, 1, 1e-4), reading(1, 1, 1e-4))
    assert (load.requests, load.replies_s, load.step_s) == (2, 0, math.inf)
    load = advance_load(load, reading(1, 1, 1e-4), reading(2, 100, 0.01))
    assert (load.requests, load.replies_s) == pytest.approx((4, 0.5))
