"""How a server's requests come, which decides what a slower card does to its energy."""

from collections import Counter
from collections.abc import Sequence

from dvfsd.config.records import Latency
from dvfsd.estimate.records import Traffic
from dvfsd.servers.records import ServerReading

# Clients are taken to wait for their replies if the number of open requests has less than this share of the
# variance that random arrivals would give it. That variance is at least the number's mean, while clients that
# wait hold the number still.
CLOSED_DISPERSION = 0.25
LEAST_READINGS = 10  # That judgement needs this many readings, since fewer may be alike by chance.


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
    random = mean * arrivals / (arrivals + 3 * mean) if arrivals else mean
    return len(counts) >= LEAST_READINGS and variance < CLOSED_DISPERSION * random
