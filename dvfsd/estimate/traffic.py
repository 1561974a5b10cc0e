"""How busy an inference server is at another speed.

Requests that decode share their steps, and each step reads all of the model's weights, so the server is busy
while any request is open. A faster server therefore does not rest for all of the time that it gains. Its
replies overlap less, and it takes extra steps. Prompts share nothing.

Work is measured in the seconds that it takes with no cap.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import NormalDist

from dvfsd.estimate.records import Load, Traffic

MEAN_S = 60.0  # The mean size of a request is taken over about this much busy time.
# The lengths of replies are taken to be log-normal with this sigma, so one in forty is five times the mean.
LENGTH_SIGMA = 1.2
GRAIN_S = 0.125  # Arrivals that are closer than this are taken together, which bounds the cost of a scrape.
# Multiples of this spread more evenly between 0 and 1 than random numbers do, so that lengths add less noise.
GOLDEN = (math.sqrt(5) - 1) / 2
# At most this many seconds of extra steps are carried over to later polls. They must be carried, since a
# burst of requests causes its extra steps early, and the delay that they are set against later.
MAX_UNBOOKED_S = 60.0
# An engine's share of the mean load moves by a factor of e for this much misfit in work, and stays above the
# second figure, so that it soon recovers when requests return.
SHARE_S, LEAST_SHARE = 10.0, 0.01


def busy_share_at(busy_share: float, time_ratio: float, traffic: Traffic) -> float:
    """The share of the time that a server would be busy, if each request took `time_ratio` times as long.

    This is for requests that have yet to come, so it takes them to arrive at random. They then leave the
    server idle for exp(-their rate x their length) of the time.
    """
    if traffic is Traffic.PROMPTS:
        return busy_share * time_ratio
    return 1 - math.pow(max(1 - busy_share, 0.0), time_ratio)


@dataclass(slots=True)
class _Twin:
    """A model of a server, which reads its prompts first and then steps until its longest reply ends."""

    prompts_s: float = 0.0
    reply_s: float = 0.0

    def serve(self, prompts_s: float, reply_s: float, capacity_s: float) -> float:
        """Take new requests, do up to `capacity_s` of work, and return the part that went to steps."""
        self.prompts_s, self.reply_s = self.prompts_s + prompts_s, max(self.reply_s, reply_s)
        steps_s = min(max(capacity_s - self.prompts_s, 0.0), self.reply_s)
        self.prompts_s, self.reply_s = max(self.prompts_s - capacity_s, 0.0), self.reply_s - steps_s
        return steps_s


class ExtraSteps:
    """Counts the steps that a server would have added with no cap, for its requests as they really came.

    Two twins of the server get those requests. One has the card's speed and the other has no cap, and only
    the difference between them is used, so that most of the model's errors cancel.
    """

    def __init__(self) -> None:
        self._capped, self._uncapped = _Twin(), _Twin()
        self._load: Load | None = None  # The last that was served to the twins.
        # These are sums since then: the time, the work that the card could have done, its busy time and work.
        self._seconds = self._capacity_s = self._busy_s = self._work_s = 0.0
        # These sums fade, and give the mean request. Prompts are the work that the twin's steps leave over.
        self._requests = self._replies_s = self._prompts_s = 0.0
        self._draw = self._unbooked_s = 0.0
        # A page does not say which engine is on this GPU, so the load is the mean of them all. The twins get
        # this share of it, which shrinks while their steps alone take longer than all of the card's work.
        self._share = 1.0
        self._random = Random(0)  # With a fixed seed, the same readings give the same figures.

    def refilled(self, load: Load, seconds: float, busy: float, slowdown: float) -> float:
        """Take in one poll, and return the share of its delay that extra steps would have filled."""
        busy_s, work_s = busy * seconds, busy * seconds / (1 + slowdown)
        self._seconds += seconds
        self._capacity_s += seconds / (1 + slowdown)
        self._busy_s += busy_s
        self._work_s += work_s
        before, self._load = self._load or load, load
        if load.end_s != before.end_s:
            share = self._share if load.engines > 1 else 1.0
            requests, replies_s = load.requests - before.requests, load.replies_s - before.replies_s
            self._serve(share * max(requests, 0.0), share * max(replies_s, 0.0))
        booked_s = min(max(self._unbooked_s, 0.0), busy_s - work_s)
        self._unbooked_s -= booked_s
        return booked_s / (busy_s - work_s) if booked_s else 0.0

    def _serve(self, requests: float, replies_s: float) -> None:
        """Give both twins these requests, at random instants in the time since the last ones."""
        kept = math.exp(-self._busy_s / MEAN_S)
        self._requests, self._replies_s = kept * self._requests + requests, kept * self._replies_s + replies_s
        groups = max(round(min(requests, self._seconds / GRAIN_S)), 1)
        prompts_s = requests / groups * max(self._prompts_s, 0.0) / max(self._requests, 1.0)
        instants = sorted(self._random.random() for _ in range(groups))
        capped_s = uncapped_s = 0.0
        for start, end in pairwise([0.0, *instants, 1.0]):
            arriving = (prompts_s, self._longest_reply_s(requests / groups)) if start else (0.0, 0.0)
            capped_s += self._capped.serve(*arriving, (end - start) * self._capacity_s)
            uncapped_s += self._uncapped.serve(*arriving, (end - start) * self._seconds)
        # Prompt work is not measured. It is the card's real work, less the capped twin's steps.
        self._prompts_s = kept * self._prompts_s + self._work_s - capped_s
        self._share = min(max(self._share * math.exp((self._work_s - capped_s) / SHARE_S), LEAST_SHARE), 1.0)
        self._unbooked_s = min(max(self._unbooked_s + uncapped_s - capped_s, -MAX_UNBOOKED_S), MAX_UNBOOKED_S)
        self._seconds = self._capacity_s = self._busy_s = self._work_s = 0.0

    def _longest_reply_s(self, requests: float) -> float:
        """Draw the length of the longest among so many replies, since a server's metrics give no lengths."""
        self._draw = (self._draw + GOLDEN) % 1
        # The largest of n uniform draws is distributed as one draw to the power of 1 / n.
        quantile = math.pow(self._draw, 1 / requests) if requests else 0.0
        if not 0 < quantile < 1:
            return 0.0
        # This log-normal has a mean of 1.
        over_mean = math.exp(NormalDist(-(LENGTH_SIGMA**2) / 2, LENGTH_SIGMA).inv_cdf(quantile))
        return over_mean * self._replies_s / max(self._requests, 1.0)
