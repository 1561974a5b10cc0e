"""How a server's requests come, which decides what a slower card does to its energy.

An inference server's traffic is open loop if requests arrive whatever its speed, and closed loop if each
client waits for a reply before it asks again. A reading is what the server did between two scrapes of its
metrics. `firsts` counts replies' first tokens, and `laters` the timings of the tokens after those.
"""

import math
from collections import Counter
from collections.abc import Sequence

from dvfsd.config.records import Latency
from dvfsd.estimate.records import Load, Traffic
from dvfsd.servers.records import ServerReading

# Clients are taken to wait for their replies if the number of open requests has less than this share of the
# variance that random arrivals would give it. That variance is at least the number's mean, while clients that
# wait hold the number still.
CLOSED_DISPERSION = 0.25
LEAST_READINGS = 10  # That judgement needs this many readings, since fewer may be alike by chance.
LEAST_TOKENS = 10  # A scrape with fewer tokens may have timed one of them short by chance.
# The shortest time per token creeps up with this time constant, so that a false reading does not stay. It is
# long, since a capped server is seldom seen with no cap and no prompts.
STEP_MEMORY_S = 4 * 3600.0


def advance_load(load: Load, before: ServerReading, reading: ServerReading) -> Load:
    """Add what was asked of the server between two readings.

    A request has arrived if it has left the queue or joined it. Where first tokens are not counted, only the
    requests that raise the running number are seen. All tokens still count, so the load then shows fewer and
    longer replies than there were.
    """
    firsts = laters = seconds = 0.0
    for (latency, _), timing in reading.timings.items():
        if latency is Latency.TIME_TO_FIRST_TOKEN:
            firsts += timing.count
        else:
            laters, seconds = laters + timing.count, seconds + timing.seconds
    started = max(firsts, reading.running - before.running)
    arrived = max(started + sum(reading.queues.values()) - sum(before.queues.values()), 0.0)
    tokens = max(reading.tokens - firsts, laters)
    step_s = load.step_s * math.exp((reading.end_s - before.end_s) / STEP_MEMORY_S)
    if laters and tokens >= LEAST_TOKENS:
        step_s = min(step_s, seconds / laters)
    replies_s, engines = tokens * step_s if step_s < math.inf else 0.0, len(reading.queues) or 1
    requests, replies_s = load.requests + arrived / engines, load.replies_s + replies_s / engines
    return Load(reading.end_s, requests, replies_s, step_s, engines)


def traffic_of(minute: Sequence[ServerReading]) -> Traffic:
    """Tell from a minute's readings whether clients wait for replies, and if not, what they ask for."""
    timed = Counter[Latency]()
    for reading in minute:
        for (latency, _), timing in reading.timings.items():
            timed[latency] += round(timing.count)
    if _is_still(minute, timed[Latency.TIME_TO_FIRST_TOKEN]):
        return Traffic.CLOSED_LOOP
    return Traffic.PROMPTS if timed.keys() == {Latency.TIME_TO_FIRST_TOKEN} else Traffic.REPLIES


def _is_still(minute: Sequence[ServerReading], arrivals: int) -> bool:
    """Whether the number of open requests varies too little for them to be arriving at random.

    `arrivals` is 0 for an engine that does not count them.
    """
    counts = [reading.running + sum(reading.queues.values()) for reading in minute]
    mean = sum(counts) / len(counts)
    variance = sum((count - mean) ** 2 for count in counts) / len(counts)
    # If requests outlast the minute, their number takes a random walk, whose variance is arrivals / 3.
    # This blends the two variances of random arrivals: arrivals / 3 when they are few, the mean when many.
    random = mean * arrivals / (arrivals + 3 * mean) if arrivals else mean
    return len(counts) >= LEAST_READINGS and variance < CLOSED_DISPERSION * random
