"""The lowest clock that keeps a server's latency targets: down slowly, and up at once.

That clock is the floor. Each stream of requests (a model, an engine, a priority) is judged by itself, over
the last minute's readings, and the worst one decides.

1. The level, a share of the top clock, sinks in step with the room between the minute's mean and the limit,
   but only while every target has a fresh measurement.
2. Latency above the aim, which later requests have not made up for, is an overrun. It raises the floor above
   the level. A whole minute above the limit means full speed.
3. The level drifts up towards that floor, so it settles where overruns are small and rare.
4. Queues (`queues.py`) and percentile targets (`tails.py`) ask for floors of their own, and the highest wins.
5. A burst is a queue or a large overrun. What bursts needed is remembered for minutes, and the floor stays
   above that, since the next one will come sooner than a scrape can show it.

A reading is what the server did between two scrapes of its metrics. The cap is the limit now in force on its
GPUs' clock, and a tail is the state of one percentile target for one stream. A tail is overdrawn while more
requests have been late than its target allows. A latency is excused on a worker that has no part in it, such
as the time per token on one that makes only first tokens.

In a decode step, the server gives every running request a token. A stream with `STEPS_LABEL` is dvfsd's own
timing of those steps, during replies that have not ended yet.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Latency, Server
from dvfsd.policy.latency.queues import needed_ratio, standing
from dvfsd.policy.latency.tails import Key, Tail, advance_tails
from dvfsd.policy.records import ClockFloor, FloorCause
from dvfsd.servers.records import STEPS_LABEL, Labels, ServerReading, Timing

LIMIT = 0.95  # Mean latency may reach this share of its target. The rest absorbs the time to react.
AIM = 0.9  # Latency above this share of its target raises the floor, well before `LIMIT` makes it jump.
GAIN = 4.0  # An overrun of 1% of the latency that the minute allows adds this many percent of the top clock.
SINK_PER_S = 0.03  # The level sinks this fast at zero latency, and more slowly as latency nears `LIMIT`.
RISE_S = 7.0  # The level follows the floor upwards with this time constant.
BURST_OVERRUN = 0.05  # A smaller overrun is only the level finding its place.
# The memory of bursts rises towards what they need with the first of these time constants, and fades with the
# second. A server that often has them then runs evenly, which costs less than to crawl and race in turn.
BURST_RISE_S, BURST_FADE_S = 10.0, 300.0
# The level stays above this share of the top clock, since a burst that met a lower clock would take too long.
LOWEST_LEVEL = 0.2
FRESH_S = 5.0  # One measurement lets the level sink for this long.
# Where a request is timed only when it ends, the level sinks by no more than this share of its room in the
# length of a request. Any faster, and it would pass the target before a measurement could say so.
SINK_PER_LAG = 0.2
# Latencies under a cap are evidence for a level this share of the top clock below it, and for none lower.
REACH = 0.15
STEPS = 25  # The floor is rounded up to one of this many equal steps of the top clock.
DWELL_S = 2.0  # The floor stays this long before it falls, so that not every scrape writes the clock.
# Among several queues, one or another has a burst much of the time, which would keep the floor at its peaks.
# So for such a server, `DWELL_S` and `BURST_FADE_S` are multiplied by this.
SEVERAL_QUEUES_PATIENCE = 0.5
MISSED_S = 5.0  # After this long at full speed, a missed target is no longer the cap's doing.


_Stream = tuple[Latency, Labels]


class Control(Struct, frozen=True):
    """The controller's state for one server."""

    floor: ClockFloor
    level: float = 1.0
    moved_s: float = -math.inf  # When the floor took its present height.
    queued: frozenset[Labels] = frozenset()  # The queues that have grown, and have not emptied since.
    burst_level: float = 0.0  # What recent bursts have needed.
    tails: Mapping[Key, Tail] = {}
    # The share of the tightest target that is used, in whole steps. It is 1 unless there is known to be room.
    used: float = 1.0
    slow: frozenset[_Stream] = frozenset()  # The streams whose mean is above its target.


def unmeasured(server: Server, before: Control | None = None) -> Control:
    """The state in which a server starts, and starts again whenever it cannot be measured: full speed.

    The state of its percentile targets took many requests to learn, so it is kept. It sets the floor again
    only once the level has sunk that far.
    """
    if server.targets_s:
        floor = ClockFloor(1.0, FloorCause.UNMEASURED, *next(iter(server.targets_s.items())))
    else:
        first = server.percentiles[0]
        floor = ClockFloor(1.0, FloorCause.UNMEASURED, first.latency, first.seconds, first.percent)
    return Control(floor, tails=before.tails if before else {})


def advance(control: Control, server: Server, minute: Sequence[ServerReading], cap_ratio: float) -> Control:
    """Take in the last of a minute's readings. `cap_ratio` is the cap in force, which is 1 for none."""
    latest, level, before = minute[-1], control.level, control.floor
    uncapped = cap_ratio == before.ratio == 1 and _is_past_cap(latest, control.moved_s)
    tails = advance_tails(control.tails, latest, cap_ratio, uncapped=uncapped)
    if before.cause is FloorCause.UNMEASURED:
        floor = _explained(replace(before, cause=FloorCause.TARGET), server, tails, latest, uncapped=False)
        return Control(floor, moved_s=latest.end_s, tails=tails)
    targets_s = _mean_targets_s(minute, server)
    shares = _shares(minute, targets_s) if targets_s else {}
    used, overrun = (max(each) for each in zip((0.0, 0.0), *shares.values(), strict=True))
    queued = standing(minute, control.queued)
    # Each `for_` value is the share of the top clock that one concern asks for.
    for_queues = needed_ratio(minute, queued, server.strictest_s.get(Latency.TIME_TO_FIRST_TOKEN), tails)
    for_means = 1.0 if used > LIMIT else min(level + GAIN * overrun, 1.0)
    wanted = max(for_means, for_queues, control.burst_level)

    floor = replace(before, ratio=wanted, cause=FloorCause.QUEUE if for_queues == 1 else FloorCause.TARGET)
    if worst := max(shares, key=shares.__getitem__, default=None):
        floor = ClockFloor(wanted, floor.cause, worst[0], targets_s[worst])
        if used > 1 and before.ratio == 1 and _missed(minute, worst, floor.target_s, control.moved_s):
            floor = replace(floor, cause=FloorCause.MISSED)
    floor = _with_tails(floor, tails)
    if floor.ratio == 1:
        floor = _explained(floor, server, tails, latest, uncapped=uncapped)
    ratio = math.ceil(floor.ratio * STEPS) / STEPS
    patience = SEVERAL_QUEUES_PATIENCE if len(latest.queues) > 1 else 1.0
    if latest.end_s - control.moved_s < patience * DWELL_S:
        ratio = max(ratio, before.ratio)

    seconds = latest.end_s - minute[-2].end_s
    level += (for_means - level) * min(seconds / RISE_S, 1.0)
    # If the cap is well above the floor, as when an operator holds the GPU at full speed, good latencies say
    # nothing of the floor.
    in_force = cap_ratio <= ratio + (REACH if cap_ratio < 1 else 0.0)
    sink_per_s = _sink_per_s(minute, server.strictest_s, level) if in_force else 0.0
    if used <= LIMIT and for_queues < 1:
        level -= sink_per_s * (1 - used / LIMIT) * min(seconds, FRESH_S)
    for_burst = max(for_queues, for_means if overrun > BURST_OVERRUN else 0.0)
    # Like the level, the memory of bursts sinks only on fresh measurements.
    fade_s = patience * BURST_FADE_S if sink_per_s else math.inf
    burst_level = _remembered(control.burst_level, for_burst, seconds, fade_s)
    moved_s = control.moved_s if ratio == before.ratio else latest.end_s
    # This sets no clock. It tells the forecast of the saving how much room the targets leave.
    most_used = max([used / AIM, for_queues, burst_level, *(tail.used for tail in tails.values())])
    most_used = math.ceil(min(most_used or control.used, 1.0) * STEPS) / STEPS
    slow = frozenset(stream for stream, (share, _) in shares.items() if share > 1)
    # While something else holds the cap up, good latencies are evidence only for a level a little below it.
    level = max(level, min(control.level, cap_ratio - REACH), LOWEST_LEVEL)
    return Control(replace(floor, ratio=ratio), level, moved_s, queued, burst_level, tails, most_used, slow)


def _remembered(burst_level: float, needed: float, seconds: float, fade_s: float) -> float:
    """The memory of bursts after these seconds."""
    burst_level += max(needed - burst_level, 0.0) * min(seconds / BURST_RISE_S, 1.0)
    return burst_level * math.exp(-seconds / fade_s)


def _with_tails(floor: ClockFloor, tails: Mapping[Key, Tail]) -> ClockFloor:
    for (target, _), tail in tails.items():
        if tail.level > floor.ratio:
            floor = ClockFloor(tail.level, FloorCause.TARGET, target.latency, target.seconds, target.percent)
    return floor


def _explained(
    floor: ClockFloor, server: Server, tails: Mapping[Key, Tail], latest: ServerReading, *, uncapped: bool
) -> ClockFloor:
    """Give a floor at full speed its cause, if a percentile target is the reason. Its ratio is unchanged."""
    missed = [target for (target, _), tail in tails.items() if uncapped and tail.missed]
    overdrawn = [target for (target, _), tail in tails.items() if tail.overdrawn]
    unjudged = [target for (target, _), tail in tails.items() if not tail.is_judged]
    # A target with no tail yet is unjudged too, unless the timing of decode steps stands in for a histogram.
    if not any(STEPS_LABEL in labels for _, labels in latest.timings):
        seen = {target.latency for target, _ in tails} | latest.excused
        unjudged += [target for target in server.percentiles if target.latency not in seen]
    if missed:
        cause, target = FloorCause.MISSED, missed[0]
    elif floor.cause is not FloorCause.TARGET:  # A queue, or a mean that is missed, matters more.
        return floor
    elif overdrawn:
        cause, target = FloorCause.OVERDRAWN, overdrawn[0]
    elif unjudged:
        cause, target = FloorCause.FEW_REQUESTS, unjudged[0]
    else:
        return floor
    return ClockFloor(floor.ratio, cause, target.latency, target.seconds, target.percent)


def _mean_targets_s(minute: Sequence[ServerReading], server: Server) -> dict[_Stream, float]:
    """The target for the mean of each stream that has one.

    A long reply's decode steps are in no histogram until it ends. So their mean is held to the strictest
    target, even if that is for a percentile.
    """
    streams = {stream: None for reading in minute for stream in reading.timings}
    targets_s = {
        (latency, labels): (server.strictest_s if STEPS_LABEL in labels else server.targets_s).get(latency)
        for latency, labels in streams
    }
    return {stream: target_s for stream, target_s in targets_s.items() if target_s}


def _shares(
    minute: Sequence[ServerReading], targets_s: Mapping[_Stream, float]
) -> dict[_Stream, tuple[float, float]]:
    """Each stream's latency in the minute and its overrun, as shares of what the target allows it."""
    sums: dict[_Stream, tuple[float, float, float]] = defaultdict(lambda: (0.0, 0.0, 0.0))
    for reading in minute:
        for stream, timing in reading.timings.items():
            if permitted_s := targets_s.get(stream, 0.0) * timing.count:
                used_s, overrun_s, allowed_s = sums[stream]
                overrun_s = max(overrun_s + timing.seconds - AIM * permitted_s, 0.0)
                sums[stream] = used_s + timing.seconds, overrun_s, allowed_s + permitted_s
    return {stream: (used / allowed, overrun / allowed) for stream, (used, overrun, allowed) in sums.items()}


def _sink_per_s(minute: Sequence[ServerReading], targets_s: Mapping[Latency, float], level: float) -> float:
    """How fast the level may sink, which is not at all unless every target has a fresh measurement."""
    latest = minute[-1]
    fresh = list(takewhile(lambda each: latest.end_s - each.end_s < FRESH_S, reversed(minute)))
    measured = {latency for each in fresh for latency, _ in each.timings}
    if measured.isdisjoint(targets_s) or targets_s.keys() - measured - latest.excused:
        return 0.0
    lag_s = max(each.lag_s for each in fresh)
    return min(SINK_PER_S, SINK_PER_LAG * level / lag_s) if lag_s else SINK_PER_S


def _is_past_cap(reading: ServerReading, lifted_s: float) -> bool:
    """Whether a reading's requests came so long after the cap was lifted that it did not delay them."""
    return reading.end_s - reading.lag_s > lifted_s + MISSED_S


def _missed(minute: Sequence[ServerReading], stream: _Stream, target_s: float, lifted_s: float) -> bool:
    """Whether the stream is over its target even in the requests that ran wholly at full speed."""
    uncapped = (each for each in minute if _is_past_cap(each, lifted_s))
    total = sum((each.timings.get(stream, Timing()) for each in uncapped), Timing())
    return total.seconds > target_s * total.count
