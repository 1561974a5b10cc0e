"""The lowest clock at which a server gets through its queues in time.

A request is timed only once it has left the queue, so latencies show an overload too late.

`minute` is the last minute's readings of a server's metrics, oldest first. Each queue is known by its labels,
such as its model's name. A `Tail` is the state of one percentile target.
"""

import math
from collections.abc import Mapping, Sequence, Set
from itertools import pairwise, takewhile

from dvfsd.config.records import Latency
from dvfsd.policy.latency.tails import Key, Tail
from dvfsd.servers.records import Labels, ServerReading, overlap

LONG_QUEUE = 4  # Fewer requests wait for a moment at any load, so they count only if their number grows.
PACE_S = 3.0  # The pace at which requests leave a queue is a mean over this long.


def standing(minute: Sequence[ServerReading], before: Set[Labels]) -> frozenset[Labels]:
    """The queues that have grown, and have not emptied since. `before` is the previous call's result."""
    return frozenset(
        labels
        for labels, count in minute[-1].queues.items()
        if count and (labels in before or _grows(minute, labels))
    )


def needed_ratio(
    minute: Sequence[ServerReading], queues: Set[Labels], target_s: float | None, tails: Mapping[Key, Tail]
) -> float:
    """The share of the top clock that these queues need, which rises to 1 as their wait reaches its limit.

    With no target for the first token no wait is known to be acceptable, so any queue means full speed.
    """
    if not queues:
        return 0.0
    if target_s is None:
        return 1.0
    return min(max(_wait_s(minute, each) / _wait_share(each, tails) for each in queues) / target_s, 1.0)


def _wait_share(labels: Labels, tails: Mapping[Key, Tail]) -> float:
    """The share of the target for the first token that a request may wait.

    Under a target for the mean, some requests may wait all of it. Under a percentile target the share is the
    tail's `own_aim`, which grows with the number of late requests that the target could still absorb.
    """
    aims = (
        min(tail.own_aim, 1.0)
        for (target, stream), tail in tails.items()
        if target.latency is Latency.TIME_TO_FIRST_TOKEN and overlap(labels, stream)
    )
    return min(aims, default=1.0)


def _grows(minute: Sequence[ServerReading], labels: Labels) -> bool:
    """Whether a queue is long, or keeps growing.

    Among several queues, one or another is always a request longer by chance, so it then takes two rises.
    """
    scrapes = 2 if len(minute[-1].queues) == 1 else 3
    counts = [
        minute[-back].queues.get(labels, 0.0) if back <= len(minute) else 0.0
        for back in range(scrapes, 0, -1)
    ]
    return counts[-1] >= LONG_QUEUE or all(before < after for before, after in pairwise([0.0, *counts]))


def _wait_s(minute: Sequence[ServerReading], labels: Labels) -> float:
    """How long the last request in a queue will wait, if requests go on leaving it at their recent pace."""
    latest = minute[-1]
    recent = list(takewhile(lambda each: latest.end_s - each.end_s < PACE_S, reversed(minute)))
    # The minute's oldest reading is left out, since the time that it covers has no known start.
    recent = recent[: len(minute) - 1]
    started = sum(
        timing.count
        for reading in recent
        for (latency, stream), timing in reading.timings.items()
        if latency is Latency.TIME_TO_FIRST_TOKEN and overlap(labels, stream)
    )
    seconds = latest.end_s - minute[-len(recent) - 1].end_s
    return latest.queues[labels] * seconds / started if started else math.inf
