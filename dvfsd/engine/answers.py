"""How many of a server's requests and tokens kept its targets."""

from collections.abc import Set

from dvfsd.config.records import Latency, Server
from dvfsd.ledger.records import Answers
from dvfsd.servers.records import STEPS_LABEL, Labels, ServerReading


def answers_in(reading: ServerReading, server: Server, slow: Set[tuple[Latency, Labels]]) -> Answers:
    """`slow` has the streams whose mean over the last minute is above its target."""
    requests = _judged(reading, server, Latency.TIME_TO_FIRST_TOKEN, slow)
    return Answers(reading.tokens, 0.0, *requests, *_judged(reading, server, Latency.TIME_PER_TOKEN, slow))


def _judged(
    reading: ServerReading, server: Server, latency: Latency, slow: Set[tuple[Latency, Labels]]
) -> tuple[float, float]:
    """All that were timed, and those of them within the highest percentile's target.

    A mean says nothing of one request, so under a mean they count as timely while the minute's mean holds.
    """
    if percentiles := [each for each in server.percentiles if each.latency is latency]:
        highest = max(percentiles, key=lambda each: each.percent)
        counted = [each for (target, _), each in reading.lateness.items() if target == highest]
        return sum(each.count for each in counted), sum(each.count - each.late for each in counted)
    counts = {
        stream: timing.count
        for stream, timing in reading.timings.items()
        if stream[0] is latency and latency in server.targets_s and STEPS_LABEL not in stream[1]
    }
    return sum(counts.values()), sum(count for stream, count in counts.items() if stream not in slow)
