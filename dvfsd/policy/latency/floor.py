"""The lowest clock that keeps a server's latency targets: down slowly, and up at once.

1. The level, a share of the top clock, sinks while the server has work and keeps its targets.
2. Latency above the aim is an overrun. The more of the minute's margin that it takes, the further the floor
   rises from the level towards full speed. A growing queue lifts it all the way.
3. The level drifts up towards the floor, so it settles where overruns are small and rare.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from dvfsd.records import ClockFloor, FloorCause, Latency, ServerReading, Timing

AIM = 0.92  # Of a target. The rest is the margin, which absorbs the time that it takes to react.
FULL_SPEED_AT = 0.5  # Of the margin.
SINK_PER_S = 0.006
RISE_S = 10.0
# Voltage has stopped falling well above this, and a burst that met a lower clock would take too long.
LOWEST_LEVEL = 0.3
STEPS = 25  # The floor is one of this many shares of the top clock,
DWELL_S = 5.0  # and stays this long before it falls, so that the clock is not written at every scrape.
MISSED_S = 5.0  # At full speed for this long, a miss is no longer the cap's doing.


class Control(Struct, frozen=True):
    level: float = 1.0
    floor: ClockFloor | None = None
    moved_s: float = -math.inf  # When the floor took its present height.


def advance(
    control: Control, targets_s: Mapping[Latency, float], minute: Sequence[ServerReading], cap_ratio: float
) -> Control:
    """Take in the last of a minute's readings. `cap_ratio` is the cap in force, which is 1 for none."""
    latest, level, before = minute[-1], control.level, control.floor
    urgency, latency = max((_urgency(minute, *target), target[0]) for target in targets_s.items())
    if before is None:
        return Control(
            floor=ClockFloor(1.0, FloorCause.TARGET, latency, targets_s[latency]), moved_s=latest.end_s
        )
    cause = FloorCause.TARGET
    if urgency >= 1 and before.ratio == 1 and _missed(minute, latency, targets_s[latency], control.moved_s):
        cause = FloorCause.MISSED
    elif _queue_grows(minute) or (before.cause is FloorCause.QUEUE and latest.waiting):
        cause, urgency = FloorCause.QUEUE, 1.0

    wanted = level + (1 - level) * min(urgency, 1.0)
    ratio = min(math.ceil(wanted * STEPS) / STEPS, 1.0)
    if latest.end_s - control.moved_s < DWELL_S:
        ratio = max(ratio, before.ratio)

    seconds = latest.end_s - minute[-2].end_s
    level += (wanted - level) * min(seconds / RISE_S, 1.0)
    if urgency < 1 and cap_ratio <= ratio + 1 / STEPS and any(each.count for each in latest.timings.values()):
        level = max(level - SINK_PER_S * seconds, LOWEST_LEVEL)
    floor = ClockFloor(ratio, cause, latency, targets_s[latency])
    return Control(level, floor, control.moved_s if ratio == before.ratio else latest.end_s)


def _urgency(minute: Sequence[ServerReading], latency: Latency, target_s: float) -> float:
    """From 0 with no overrun, to 1 and more when full speed is due."""
    overrun_s = count = 0.0
    for reading in minute:
        if timing := reading.timings.get(latency):
            overrun_s = max(overrun_s + timing.seconds - AIM * target_s * timing.count, 0.0)
            count += timing.count
    return overrun_s / (FULL_SPEED_AT * (1 - AIM) * target_s * count) if count else 0.0


def _queue_grows(minute: Sequence[ServerReading]) -> bool:
    """Requests wait for a moment at any load, so one scrape with a queue says nothing."""
    return 0 < minute[-2].waiting < minute[-1].waiting


def _missed(minute: Sequence[ServerReading], latency: Latency, target_s: float, lifted_s: float) -> bool:
    uncapped = (each.timings.get(latency, Timing()) for each in minute if each.end_s > lifted_s + MISSED_S)
    total = sum(uncapped, Timing())
    return total.seconds > target_s * total.count
