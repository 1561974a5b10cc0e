"""How busy an inference server is at another speed, and what it would draw with no cap."""

import math

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.records import Traffic
from dvfsd.sampler.records import Amounts


def busy_share_at(busy_share: float, time_ratio: float, traffic: Traffic) -> float:
    """The share of the time that a server would be busy, if each request took `time_ratio` times as long.

    Requests that decode share their steps, and each step reads all of the weights, so the server is busy
    while any is open. Requests that arrive at random leave it idle for exp(-their rate x their length) of
    the time. Prompts share nothing.
    """
    if traffic is Traffic.PROMPTS:
        return busy_share * time_ratio
    return 1 - math.pow(max(1 - busy_share, 0.0), time_ratio)


def server_baseline_w(curve: Curve, traffic: Traffic, busy: float, slowdown: float) -> float:
    """What a server would draw with no cap, if its requests come when they come.

    It would not rest for all of the time gained. It would take more steps with smaller batches, and read the
    model's weights again in each.
    """
    model, base, work = curve.model, curve.watts(curve.baseline_mhz), busy / (1 + slowdown)
    share = model.busy_share or 1.0
    rereading = max(busy * busy_share_at(share, 1 / (1 + slowdown), traffic) / share - work, 0.0)
    if curve.shares.opaque and model.has_reference:
        # Prompts show only as time that no counter explains, which a deep cap overstates. The windows that
        # ran with no cap have the true mix.
        busy_w = (work + rereading) * model.power.busy_w(curve.baseline_mhz, model.references.amounts)
    else:
        busy_w = work * base.busy + rereading * model.power.busy_w(curve.baseline_mhz, Amounts(dram=1.0))
    return busy_w + (1 - work - rereading) * base.idle
