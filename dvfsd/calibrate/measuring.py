"""The loop in which `bench`, `calibrate`, `verify` and `selftest` watch their GPUs.

A meter collects one GPU's readings. The rig gives the time, which may be simulated.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from dvfsd.base.ticks import ticks
from dvfsd.calibrate.command import Ended
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.rig import Rig
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.sampler.sampler import POLL_S


def polls(
    rig: Rig,
    meters: Sequence[Meter],
    seconds: float = math.inf,
    in_force: Callable[[], Mapping[str, Setting]] = dict,
) -> Iterator[None]:
    """Poll the meters as often as the daemon would, and let the caller look at them after each poll.

    `in_force` gives the setting of each GPU that is not at full speed, by UUID.
    """
    # Several GPUs get a thread each, since one without GPM blocks for 42 ms on its PCIe counters.
    with ThreadPoolExecutor(len(meters)) as pool:
        for_each = pool.map if len(meters) > 1 else map
        # The first tick comes at once, when there is nothing to observe yet.
        for _ in islice(ticks(rig.now_s, rig.sleep, POLL_S, seconds), 1, None):
            known = in_force()
            settings = [known.get(meter.card.uuid, FULL_SPEED) for meter in meters]
            list(for_each(lambda meter, setting: meter.poll(setting), meters, settings))
            yield


def poll_until_end(polling: Iterator[None], ended: Ended) -> float:
    """Keep polling while a job runs, and return the time at which it ended."""
    while (end_s := ended()) is None:
        next(polling)
    return end_s
