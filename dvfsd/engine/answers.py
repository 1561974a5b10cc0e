"""How many of a server's requests and tokens kept its latency targets. The ledger calls those its answers."""

from collections.abc import Set

from dvfsd.config.records import Latency, Server
from dvfsd.ledger.records import Answers
from dvfsd.servers.records import STEPS_LABEL, Labels, ServerReading


def answers_in(reading: ServerReading, server: Server, slow: Set[tuple[Latency, Labels]]) -> Answers:
    """Count the requests and tokens in one reading of a server, and those that met their targets.

    `slow` names the series, by latency and labels, whose mean over the last minute is above its target.
    """
    # Requests are judged by their time to the first token, and tokens by the time per token.
    judged_requests, timely_requests = _count_timely(reading, server, Latency.TIME_TO_FIRST_TOKEN, slow)
    judged_tokens, timely_tokens = _count_timely(reading, server, Latency.TIME_PER_TOKEN, slow)
    return Answers(
        tokens=reading.tokens,
        judged_requests=judged_requests,
        timely_requests=timely_requests,
        judged_tokens=judged_tokens,
        timely_tokens=timely_tokens,
    )


def _count_timely(
    reading: ServerReading, server: Server, latency: Latency, slow: Set[tuple[Latency, Labels]]
) -> tuple[float, float]:
    """Return how many were timed, and how many of those met the target of the highest percentile.

    A target for the mean says nothing of one request, so under such a target all count as timely while the
    last minute's mean meets it.
    """
    if percentiles := [each for each in server.percentiles if each.latency is latency]:
        highest = max(percentiles, key=lambda each: each.percent)
        counted = [each for (target, _), each in reading.lateness.items() if target == highest]
        return sum(each.count for each in counted), sum(each.count - each.late for each in counted)
    # A series with `STEPS_LABEL` is dvfsd's own timing of a reply in progress. It is left out, since the
    # server's own series counts those tokens when the reply ends.
    counts = {
        stream: timing.count
        for stream, timing in reading.timings.items()
        if stream[0] is latency and latency in server.targets_s and STEPS_LABEL not in stream[1]
    }
    return sum(counts.values()), sum(count for stream, count in counts.items() if stream not in slow)
