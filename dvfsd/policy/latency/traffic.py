"""How a server's requests come, which decides what a slower card does to its energy."""

from collections import Counter
from collections.abc import Sequence

from dvfsd.config.records import Latency
from dvfsd.estimate.records import Traffic
from dvfsd.servers.records import ServerReading

# Where requests arrive at random, the variance of the number that are open is at least their mean. Clients
# that wait for their replies hold that number still. Below this share of the random variance, they do.
CLOSED_DISPERSION = 0.25
LEAST_READINGS = 10  # Fewer may be alike by chance.


def traffic_of(minute: Sequence[ServerReading]) -> Traffic:
    timed = Counter[Latency]()
    for reading in minute:
        for (latency, _), timing in reading.timings.items():
            timed[latency] += round(timing.count)
    if _is_still(minute, timed[Latency.TIME_TO_FIRST_TOKEN]):
        return Traffic.CLOSED_LOOP
    return Traffic.PROMPTS if timed.keys() == {Latency.TIME_TO_FIRST_TOKEN} else Traffic.REPLIES


def _is_still(minute: Sequence[ServerReading], arrivals: int) -> bool:
    """`arrivals` is 0 for an engine that does not count them."""
    counts = [reading.running + sum(reading.queues.values()) for reading in minute]
    mean = sum(counts) / len(counts)
    variance = sum((count - mean) ** 2 for count in counts) / len(counts)
    # If requests outlast the minute, their number takes a random walk, whose variance is arrivals / 3.
    random = mean * arrivals / (arrivals + 3 * mean) if arrivals else mean
    return len(counts) >= LEAST_READINGS and variance < CLOSED_DISPERSION * random
