"""The lowest clock that keeps a server's latency targets: down slowly, and up at once.

1. The level, a share of the top clock, sinks in step with the room between the minute's mean and the limit.
2. Latency above the aim, which later requests have not made up for, is an overrun. It raises the floor above
   the level. A growing queue, or a whole minute above the limit, means full speed.
3. The level drifts up towards the floor, so it settles where overruns are small and rare.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from dvfsd.records import ClockFloor, FloorCause, Latency, ServerReading, Timing

LIMIT = 0.95  # Of a target. The rest absorbs the time that it takes to react.
AIM = 0.9  # Of a target. Below the limit, so that the floor rises well before it must jump.
GAIN = 4.0  # An overrun of 1% of the minute's allowance adds this many percent of the top clock.
SINK_PER_S = 0.03  # With all of the limit as room.
RISE_S = 7.0  # The level's lag behind the floor.
# Voltage has stopped falling well above this, and a burst that met a lower clock would take too long.
LOWEST_LEVEL = 0.3
# With no work to judge by, it sinks only through the top clocks, which cost most power and gain least time.
LOWEST_IDLE_LEVEL = 0.8
STEPS = 25  # The floor is one of this many shares of the top clock,
DWELL_S = 5.0  # and stays this long before it falls, so that the clock is not written at every scrape.
LONG_QUEUE = 4  # Fewer requests wait for a moment at any load, so they count only if their number grows.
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
    shares = {latency: _shares(minute, latency, target_s) for latency, target_s in targets_s.items()}
    latency = max(shares, key=shares.__getitem__)
    used, overrun = shares[latency][0], max(each for _, each in shares.values())
    if before is None:
        return Control(level, ClockFloor(1.0, FloorCause.TARGET, latency, targets_s[latency]), latest.end_s)

    cause = FloorCause.TARGET
    if used > 1 and before.ratio == 1 and _missed(minute, latency, targets_s[latency], control.moved_s):
        cause = FloorCause.MISSED
    elif _queue_grows(minute) or (before.cause is FloorCause.QUEUE and latest.waiting):
        cause = FloorCause.QUEUE
    urgent = used > LIMIT or cause is FloorCause.QUEUE
    wanted = 1.0 if urgent else min(level + GAIN * overrun, 1.0)
    ratio = math.ceil(wanted * STEPS) / STEPS
    if latest.end_s - control.moved_s < DWELL_S:
        ratio = max(ratio, before.ratio)

    seconds = min(latest.end_s - minute[-2].end_s, RISE_S)
    level += (wanted - level) * seconds / RISE_S
    working = any(each.count for each in latest.timings.values())
    in_force = cap_ratio <= ratio + 0.5 / STEPS  # Under a hold, good latencies say nothing of the floor.
    if in_force and not urgent and (working or level > LOWEST_IDLE_LEVEL):
        level -= SINK_PER_S * (1 - used / LIMIT) * seconds
    floor = ClockFloor(ratio, cause, latency, targets_s[latency])
    moved_s = control.moved_s if ratio == before.ratio else latest.end_s
    return Control(max(level, LOWEST_LEVEL), floor, moved_s)


def _shares(minute: Sequence[ServerReading], latency: Latency, target_s: float) -> tuple[float, float]:
    """The minute's latency and its overrun, as shares of what the target allows its requests."""
    used_s = overrun_s = allowed_s = 0.0
    for reading in minute:
        if timing := reading.timings.get(latency):
            used_s += timing.seconds
            allowed_s += target_s * timing.count
            overrun_s = max(overrun_s + timing.seconds - AIM * target_s * timing.count, 0.0)
    return (used_s / allowed_s, overrun_s / allowed_s) if allowed_s else (0.0, 0.0)


def _queue_grows(minute: Sequence[ServerReading]) -> bool:
    return 0 < minute[-2].waiting < minute[-1].waiting or minute[-1].waiting >= LONG_QUEUE


def _missed(minute: Sequence[ServerReading], latency: Latency, target_s: float, lifted_s: float) -> bool:
    uncapped = (each.timings.get(latency, Timing()) for each in minute if each.end_s > lifted_s + MISSED_S)
    total = sum(uncapped, Timing())
    return total.seconds > target_s * total.count
