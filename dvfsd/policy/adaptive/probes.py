"""Probes: after a reference, a moment at each of a few clocks, to learn what lies below the cap.

A reference is a moment with no cap, against which the probes are measured.
"""

import math
from itertools import pairwise, takewhile

from dvfsd.policy.choose import floor_mhz, lower_slowdown
from dvfsd.policy.tracked import Tracked

# Each probe clock adds at most this much slowdown to the one above it, and at most four times the budget.
PROBE_SPACING = 0.07


def next_probe_mhz(gpu: Tracked, budget: float, kept_mhz: int | None, has_probed: bool) -> int | None:
    """The next probe clock that has never been tried and might fit the budget.

    If there is none, a reference may be followed by one more look at a clock that has been tried.
    `has_probed` says whether there has been a probe since that reference. `kept_mhz` is the cap that the GPU
    keeps between probes, if any. Only clocks below that, and below the work's own clock, are probed.
    """
    curve = gpu.estimator.curve
    candidates = [
        mhz
        for mhz in probe_clocks_mhz(gpu, budget)
        if mhz < (kept_mhz or math.inf) and curve.model.stretch(mhz)
    ]
    hopeful = list(takewhile(lambda mhz: lower_slowdown(curve, mhz) <= budget, candidates))
    # A probe that met no work is repeated, or a pause would take the cap down to the profile's lowest clock.
    tried_mhz = min(curve.model.measured_mhz, default=math.inf)
    if untried := [mhz for mhz in hopeful if mhz < tried_mhz]:
        return untried[0]
    if has_probed:
        return None
    if kept_mhz is None:  # A few noisy seconds must not rule out every cap for good.
        return max(candidates, default=None)
    # While utilization.memory is stuck at 100, it can hide slowdown. How much depends on the clock at which
    # it comes unstuck, so go back to any clock whose probe met too little DRAM traffic to tell.
    missed = set(hopeful) - curve.model.saturated_shares.keys() if curve.saturated_share else ()
    return max(missed, default=None)


def probe_clocks_mhz(gpu: Tracked, budget: float, spacing: float = 1.0) -> list[int]:
    """The clocks to probe, from the top down to the profile's minimum, and so the same on every node.

    `spacing` multiplies the gap between them.
    """
    clocks, lowest_mhz = gpu.terms.card.clocks_mhz, floor_mhz(gpu.terms, gpu.watch.classes)
    candidates = [clocks[-1]]
    for mhz, next_mhz in pairwise((*reversed(clocks[:-1]), 0)):
        if mhz >= lowest_mhz and next_mhz < max(
            candidates[-1] / (1 + spacing * min(PROBE_SPACING, 4 * budget)), lowest_mhz
        ):
            candidates.append(mhz)
    return candidates[1:]
