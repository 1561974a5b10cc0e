"""The lowest clock that keeps a percentile target, which is a count of late requests against a share allowed.

Each stream has a window and an account for each such target. For a time per token, read tokens for requests.

1. The account earns the allowed share of every request, and pays for each late one. While it is overdrawn
   the server has full speed, so that the share holds over the whole run.
2. The fuller the account, the larger the share of late requests that is aimed at.
3. The window's histogram gives the latency that this share of requests exceeds. The level is the window's
   mean cap, corrected by how far that latency lies from the target's edge.
"""

import math
from collections.abc import Mapping
from heapq import nlargest
from itertools import pairwise

from msgspec import Struct

from dvfsd.config.records import Percentile
from dvfsd.policy.records import TailSnapshot
from dvfsd.servers.records import Labels, Lateness, ServerReading

WINDOW_S = 60.0  # The window is no shorter than this.
# The window grows until it allows this many late requests. With fewer, their share is only chance.
WINDOW_LATE = 5.0
# With an empty account, this part of the allowed share of late requests is aimed at. Late requests come in
# clusters, so the rest builds up credit for those.
AIM = 0.5
AIM_PER_CREDIT = 0.25  # Each window's allowance in the account adds this to the aim.
# An empty bucket is taken to hold half a request, and no less than this share of those that may be late.
LEAST_SHARE = 0.1
# The account holds at most this many windows' allowances, so that a quiet day does not pay for a bad hour.
MAX_CREDIT = 5.0
# The account owes at most this many windows' allowances, so that a bad hour does not cost a day at full
# speed.
MAX_DEBT = 2.0
FORGOTTEN_S = 900.0  # A stream that has been silent this much longer than another no longer holds the clock.
MAX_TAILS = 1024  # A page whose labels keep changing must not fill the memory.

Key = tuple[Percentile, Labels]


class Tail(Struct, frozen=True):
    """The state of one percentile target for one stream.

    The target's edge is the highest bucket edge of the server's histogram that is within the target. A
    request is late if it took longer than that.
    """

    heard_s: float
    window: Lateness = Lateness()  # Older requests fade from it.
    cap_ratio: float = 1.0  # The mean over the window's requests.
    used: float = 1.0  # The latency at the percentile that is aimed at, as a share of the target's edge.
    credit: float = 0.0  # How many late requests the account could still pay for.
    uncapped_credit: float = 0.0  # The balance since the last cap was lifted, but never above 0.
    missed: bool = False  # Full speed does not keep the target either.

    @property
    def level(self) -> float:
        """The lowest clock that keeps the target, as a share of the top clock.

        Latency is taken to follow the clock. Where it does not, the next window corrects what is left.
        """
        return 1.0 if self.credit < 0 else min(self.cap_ratio * self.used, 1.0)


def advance_tails(tails: Mapping[Key, Tail], reading: ServerReading, cap_ratio: float) -> Mapping[Key, Tail]:
    """Take in one reading. `cap_ratio` is the cap in force, as a share of the top clock."""
    if not reading.lateness:
        return tails
    kept = {key: tail for key, tail in tails.items() if reading.end_s - tail.heard_s < FORGOTTEN_S}
    for key, new in reading.lateness.items():
        tail = tails.get(key) or Tail(reading.end_s - reading.wait_s)
        kept[key] = _advance(tail, key[0].allowed_share, new, reading, cap_ratio)
    if len(kept) <= MAX_TAILS:
        return kept
    return dict(nlargest(MAX_TAILS, kept.items(), key=lambda item: (item[1].heard_s, item[1].level)))


def _advance(
    tail: Tail, allowed_share: float, new: Lateness, reading: ServerReading, cap_ratio: float
) -> Tail:
    least_count, old = WINDOW_LATE / allowed_share, tail.window
    # Where requests are timed only when they end, a change of clock takes as long as they do to show.
    window_s = max(WINDOW_S, 2 * reading.lag_s)
    kept = 1 - min((reading.end_s - tail.heard_s) / window_s, new.count / least_count, 1.0)
    if old.over.keys() != new.over.keys():  # The edges have changed.
        kept = 0.0
    over = {edge: kept * old.over.get(edge, 0.0) + count for edge, count in new.over.items()}
    window = Lateness(kept * old.count + new.count, over, new.edge_s)
    earned, allowance = allowed_share * new.count - new.late, allowed_share * max(window.count, least_count)
    credit = min(max(tail.credit + earned, -MAX_DEBT * allowance), MAX_CREDIT * allowance)
    uncapped = min(max(tail.uncapped_credit + earned, -MAX_DEBT * allowance), 0.0) if cap_ratio == 1 else 0.0
    aim = AIM + AIM_PER_CREDIT * max(credit, 0.0) / allowance
    return Tail(
        heard_s=reading.end_s,
        window=window,
        cap_ratio=tail.cap_ratio + (cap_ratio - tail.cap_ratio) * new.count / window.count,
        used=_exceeded_by(aim * allowed_share * window.count, window),
        credit=credit,
        uncapped_credit=uncapped,
        missed=credit < 0 and uncapped < -allowance,
    )


def _exceeded_by(count: float, window: Lateness) -> float:
    """The latency that so many of the window's requests exceed, as a share of the target's edge.

    Between two edges the tail is taken to be a power law. It is infinite if the window cannot show it.
    """
    least = max(0.5, LEAST_SHARE * count)
    points = [(edge, max(over, least)) for edge, over in window.over.items()]
    # Without a point below the lowest edge, a target on that edge would never show any room.
    points.insert(0, (points[0][0] / 2, max(window.count, 2 * count, 1.0)))
    for (low, over_low), (high, over_high) in pairwise(points):
        if over_high <= count:
            return low * math.pow(high / low, math.log(over_low / count) / math.log(over_low / over_high))
    return math.inf


def worst_tails(tails: Mapping[Key, Tail]) -> dict[Percentile, TailSnapshot]:
    ranked = sorted(tails.items(), key=lambda item: item[1].window.late / item[1].window.count)
    return {
        target: TailSnapshot(tail.window.late / tail.window.count, tail.window.count, tail.window.edge_s)
        for (target, _), tail in ranked
    }
