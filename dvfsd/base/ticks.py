"""Waking at a steady rate, in real or simulated time."""

import math
from collections.abc import Callable, Iterator


def ticks(
    now_s: Callable[[], float], sleep: Callable[[float], None], period_s: float, seconds: float
) -> Iterator[float]:
    """Yield the time since the start: at once, and then at each multiple of the period, for this long.

    After a late tick the next is skipped, since counters that are read twice in quick succession say nothing.
    """
    began_s = now_s()
    yield (elapsed_s := 0.0)
    while elapsed_s < seconds - period_s / 2:
        elapsed_s = now_s() - began_s
        # Sleep until the first multiple of the period that is at least half a period away.
        sleep(math.ceil(elapsed_s / period_s + 0.5) * period_s - elapsed_s)
        yield (elapsed_s := now_s() - began_s)
