"""How busy an inference server is at another speed."""

import math

from dvfsd.estimate.records import Traffic


def busy_share_at(busy_share: float, time_ratio: float, traffic: Traffic) -> float:
    """The share of the time that a server would be busy, if each request took `time_ratio` times as long.

    Requests that decode share their steps, and each step reads all of the weights, so the server is busy
    while any is open. Requests that arrive at random leave it idle for exp(-their rate x their length) of
    the time. Prompts share nothing.
    """
    if traffic is Traffic.PROMPTS:
        return busy_share * time_ratio
    return 1 - math.pow(max(1 - busy_share, 0.0), time_ratio)
