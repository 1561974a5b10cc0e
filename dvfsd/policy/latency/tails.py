"""The lowest clock that keeps a percentile target, which is a count of late requests against a share allowed.

Each stream has a window and an account for each such target. For a time per token, read tokens for requests.

1. The account earns the allowed share of every request, and pays for each late one. While it is overdrawn
   the server has full speed, so that the share holds over the whole run.
2. The fuller the account, the larger the share of late requests that is aimed at.
3. The level is the cap under which the window's requests ran, corrected by how far the late ones among them
   lie from that aim. Where hardly any are late, the histogram's lower edges show how much room there is.
4. Replicas of one model pool their windows for that correction. Each keeps its own account, but may borrow
   what chance could have cost it. One that is overdrawn even so may differ, and goes by its own window.

A quota is the number of requests that may be late in a full window. The account is measured in those.

A stream is an inference server's requests with one set of metric labels, such as one model's. Its window is a
histogram of its recent latencies, and an edge is the upper bound of a bucket. The account is a token bucket
of late requests. The level is the resulting clock, as a share of the top clock.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from heapq import nlargest
from itertools import pairwise
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Latency, Percentile
from dvfsd.policy.records import TailSnapshot
from dvfsd.servers.records import REPLICA_LABELS, Labels, Lateness, ServerReading

# Late requests come in clusters, minutes apart. A shorter window would forget each one before the next, and
# the clock would swing between too low and too high.
WINDOW_S = 300.0
# The window grows until it allows this many late requests. With fewer, their share is only chance.
WINDOW_LATE = 5.0
AGE_SHARE = 1 / 3  # A young stream's window is this share of its age, so that its level is found quickly.
# A stream's first requests meet cold caches and a backlog, so those of this many seconds are not judged.
# They run at full speed, so that no cap is to blame for them.
OPENING_S = 5.0
# The share of late requests is taken to fall with this power of the clock, so that 12% more clock halves it.
# Tails are mostly steeper than that, and a step that goes too far is taken back as the window fills.
STEEPNESS = 6.0
# With an empty account, this part of the allowed share of late requests is aimed at. The rest builds up
# credit for the next cluster.
AIM = 0.3
AIM_PER_QUOTA = 0.5  # Each quota in the account adds this to the aim.
# For a time per token, each quota adds this instead. Long prompts make some steps late at any clock, and
# the aim must pass their share before any cap is set.
TOKEN_AIM_PER_QUOTA = 1.25
MOST_AIM = 1.5  # Even a full account is spent no faster than this.
LEAST_AIM = 0.25  # A debt lowers the aim no further, since a lower one would hardly repay it sooner.
# The forecast takes this aim, which is that of an account with about one quota. An observed server never
# spends its credit, so its own aim would promise too much.
USUAL_AIM = 0.75
LEAST_SHARE = 0.1  # An empty bucket is taken to hold this share of the late requests that are aimed at.
# A new account may owe this many quotas before the cap is lifted, so that one early cluster does not cost
# minutes at full speed.
OVERDRAFT = 0.25
OVERDRAFT_S = 2 * WINDOW_S  # That limit falls to nothing in this time, in which a stream can build up credit.
# The account holds at most this many quotas, so that a quiet day does not pay for a bad hour.
MAX_CREDIT = 2.0
# Besides a loan, it owes at most this many quotas, which a busy server earns in an hour. That covers a burst
# which met a low cap, while an overload does not cost a day at full speed.
MAX_DEBT = 12.0
# A replica may borrow this many times the late requests in the mean window of the others. Chance sets
# replicas apart only as far as they have late requests, so one that is late alone can borrow nothing.
LOAN_PER_LATE = 2.0
MAX_LOAN = 1.0  # In quotas. Since a loan is bounded, each replica keeps the target in the long run.
# Replicas behind one balancer meet some of the same bursts, so at most this many count as independent.
MAX_INDEPENDENT = 8
FORGOTTEN_S = 900.0  # A stream that has been silent this much longer than another no longer holds the clock.
MAX_TAILS = 1024  # A page whose labels keep changing must not fill the memory.

Key = tuple[Percentile, Labels]


class Tail(Struct, frozen=True):
    """The state of one percentile target for one stream.

    The target's edge is the highest bucket edge of the server's histogram that is within the target. A
    request is late if it took longer than that.
    """

    began_s: float
    heard_s: float
    window: Lateness = Lateness()  # Older requests fade from it.
    span_s: float = 0.0  # The time in which the window's requests came. It fades as they do.
    cap_ratio: float = 1.0  # The one cap that would have made as many of the window's requests late.
    credit: float = 0.0  # How many late requests the account could still pay for.
    loan: float = 0.0  # How many more the other replicas' accounts would pay for.
    uncapped_credit: float = 0.0  # The balance of the requests that no cap has delayed, but never above 0.
    quota: float = WINDOW_LATE
    correction: float = math.inf  # The clock at which the aim would be met, as a share of `cap_ratio`.
    used: float = 1.0  # The same for `USUAL_AIM`. Only the forecast of the saving reads it.

    @property
    def is_opening(self) -> bool:
        return self.heard_s - self.began_s < OPENING_S

    @property
    def is_judged(self) -> bool:
        """Whether its window has had enough requests to show a clock that keeps the target."""
        return math.isfinite(self.correction)

    @property
    def spendable(self) -> float:
        """The credit that the aim follows. It counts half of a loan, which leaves the rest for a cluster."""
        return self.credit + self.loan / 2

    @property
    def own_aim(self) -> float:
        """The part of the allowed share of late requests that is aimed at, before replicas pool reserves."""
        return _aim_for_credit(self.spendable / self.quota)

    @property
    def overdrawn(self) -> bool:
        # This falls from 1 to 0 as the stream ages, and the overdraft with it.
        youth = max(1 - (self.heard_s - self.began_s) / OVERDRAFT_S, 0.0)
        return self.credit + self.loan < -youth * OVERDRAFT * self.quota

    @property
    def missed(self) -> bool:
        """Whether full speed does not keep the target either."""
        return self.overdrawn and self.uncapped_credit < -OVERDRAFT * self.quota

    @property
    def level(self) -> float:
        """The lowest clock that keeps the target, as a share of the top clock."""
        return 1.0 if self.overdrawn else min(self.cap_ratio * self.correction, 1.0)


class _Pool(Struct, frozen=True):
    """The replicas of one model. They run like work at one clock, so the worst is often only unlucky."""

    size: int
    window: Lateness  # The sum of their windows.
    mean_credit: float

    @classmethod
    def of(cls, tails: Sequence[Tail]) -> "_Pool":
        """A replica that has fallen silent adds only its debt, since its window no longer fades."""
        latest_s = max(tail.heard_s for tail in tails)
        heard = [tail for tail in tails if latest_s - tail.heard_s < WINDOW_S]
        mean_credit = min(sum(tail.credit for tail in each) / len(each) for each in (heard, tails))
        return cls(len(heard), reduce(add, (tail.window for tail in heard)), mean_credit)

    def loan_for(self, tail: Tail) -> float:
        """A loan brings an account no higher than the mean, so the cap is lifted if that is in debt."""
        if tail.credit >= self.mean_credit:
            return 0.0
        others_late = max(self.window.late - tail.window.late, 0.0) / max(self.size - 1, 1)
        return min(LOAN_PER_LATE * others_late, MAX_LOAN * tail.quota, self.mean_credit - tail.credit)


def advance_tails(
    tails: Mapping[Key, Tail], reading: ServerReading, cap_ratio: float, *, uncapped: bool
) -> Mapping[Key, Tail]:
    """Take in one reading. `cap_ratio` is the cap in force, as a share of the top clock.

    `uncapped` says that the reading's requests waited and ran wholly at full speed.
    """
    if not reading.lateness:
        return tails
    kept = {key: tail for key, tail in tails.items() if reading.end_s - tail.heard_s < FORGOTTEN_S}
    for key, new in reading.lateness.items():
        share = key[0].allowed_share
        tail = _with_window(
            tails.get(key) or Tail(reading.end_s, reading.end_s), share, new, reading, cap_ratio
        )
        kept[key] = tail if tail.is_opening else _with_account(tail, share, new, uncapped=uncapped)
    for keys in _replicas(kept):
        pool = _Pool.of([kept[key] for key in keys])
        for key in keys:
            kept[key] = tail = replace(kept[key], loan=pool.loan_for(kept[key]))
            if key in reading.lateness and not tail.is_opening:
                kept[key] = _with_corrections(tail, key[0], pool)
    if len(kept) <= MAX_TAILS:
        return kept
    return dict(nlargest(MAX_TAILS, kept.items(), key=lambda item: (item[1].heard_s, item[1].level)))


def _replicas(tails: Mapping[Key, Tail]) -> Iterable[list[Key]]:
    """The keys, grouped by target and model."""
    groups = defaultdict(list)
    for (target, labels), tail in tails.items():
        model = frozenset(label for label in labels if label[0] not in REPLICA_LABELS)
        groups[target, model, tuple(tail.window.over)].append((target, labels))
    return groups.values()


def _with_corrections(tail: Tail, target: Percentile, pool: _Pool) -> Tail:
    window = pool.window if tail.credit + tail.loan >= 0 else tail.window
    aims = _pooled_aim(tail, target, pool.size), USUAL_AIM
    correction, used = (_correction(window, target, aim) for aim in aims)
    return replace(tail, correction=correction, used=used)


def _with_window(
    tail: Tail, allowed_share: float, new: Lateness, reading: ServerReading, cap_ratio: float
) -> Tail:
    old, age_s, seconds = tail.window, reading.end_s - tail.began_s, reading.end_s - tail.heard_s
    if age_s < OPENING_S or old.over.keys() != new.over.keys():  # Other edges cannot be added to these.
        kept = 0.0
    else:
        # Where requests are timed only when they end, a change of clock takes as long as they do to show.
        window_s = max(min(AGE_SHARE * age_s, WINDOW_S), 2 * reading.lag_s)
        # Old requests fade by time or by count, whichever is slower, so sparse traffic has a long window.
        kept = 1 - min(seconds / window_s, allowed_share * new.count / WINDOW_LATE, 1.0)
    over = {edge: kept * old.over.get(edge, 0.0) + count for edge, count in new.over.items()}
    window = Lateness(kept * old.count + new.count, over, new.edge_s)
    # Most late requests come under the lowest caps, so a while at full speed hardly raises this mean.
    weight = new.count / window.count
    # The share of late requests goes as cap ** -STEEPNESS, so that is averaged and turned back into a cap.
    risk = (1 - weight) * math.pow(tail.cap_ratio, -STEEPNESS) + weight * math.pow(cap_ratio, -STEEPNESS)
    span_s, mean_ratio = kept * tail.span_s + seconds, math.pow(risk, -1 / STEEPNESS)
    return replace(tail, heard_s=reading.end_s, window=window, span_s=span_s, cap_ratio=mean_ratio)


def _with_account(tail: Tail, allowed_share: float, new: Lateness, *, uncapped: bool) -> Tail:
    per_second = tail.window.count / max(tail.span_s, OPENING_S)
    quota = max(allowed_share * per_second * WINDOW_S, WINDOW_LATE)
    earned = allowed_share * new.count - new.late
    credit = min(max(tail.credit + earned, -MAX_DEBT * quota - tail.loan), MAX_CREDIT * quota)
    # This balance only tells whether full speed misses the target, so it owes little and soon recovers.
    balance = min(max(tail.uncapped_credit + earned, -2 * OVERDRAFT * quota), 0.0) if uncapped else 0.0
    return replace(tail, credit=credit, uncapped_credit=balance, quota=quota)


def _pooled_aim(tail: Tail, target: Percentile, replicas: int) -> float:
    """The part of the allowed share of late requests that the clock is chosen for.

    Credit is a reserve against bad luck. Replicas pool theirs through loans, and chance moves their mean
    less by the square root of their number, so each one's credit goes that much further.
    """
    spendable = tail.spendable * math.sqrt(min(replicas, MAX_INDEPENDENT))
    aim = _aim_for_credit(spendable / tail.quota)
    if target.latency is not Latency.TIME_PER_TOKEN:
        return aim
    # For a time per token, credit is set against the window as it is, so a young stream soon aims high.
    quotas = spendable / (target.allowed_share * tail.window.count)
    return max(aim, _aim_for_credit(quotas, TOKEN_AIM_PER_QUOTA))


def _aim_for_credit(quotas: float, per_quota: float = AIM_PER_QUOTA) -> float:
    return min(max(AIM + per_quota * quotas, LEAST_AIM), MOST_AIM)


def _correction(window: Lateness, target: Percentile, aim: float) -> float:
    """The clock at which an aim would be met, as a share of the cap under which the window's requests ran.

    The histogram gives one answer, if latency follows the clock. That overshoots where a few requests were
    very late, so the count of late requests gives another, and the smaller change is taken. Tokens wait in
    no queue, so the room under a time per token is read from the histogram alone.
    """
    if (allowed := target.allowed_share * window.count) < 1:  # So few prove nothing, even if none was late.
        return math.inf
    aimed = aim * allowed
    by_latency, by_count = _exceeded_by(aimed, window), math.pow(window.late / aimed, 1 / STEEPNESS)
    if window.late > aimed:
        return min(by_latency, by_count)
    return by_latency if target.latency is Latency.TIME_PER_TOKEN else max(by_latency, by_count)


def _exceeded_by(count: float, window: Lateness) -> float:
    """The latency that so many of the window's requests exceed, as a share of the target's edge.

    Between two edges the tail is taken to be a power law. It is infinite if the window cannot show it.
    """
    least = LEAST_SHARE * count
    points = [(edge, max(over, least)) for edge, over in window.over.items()]
    # Without a point below the lowest edge, a target on that edge would never show any room.
    points.insert(0, (points[0][0] / 2, max(window.count, 2 * count, 1.0)))
    for (low, over_low), (high, over_high) in pairwise(points):
        if over_high <= count:
            return low * math.pow(high / low, math.log(over_low / count) / math.log(over_low / over_high))
    return math.inf


def worst_tails(tails: Mapping[Key, Tail]) -> dict[Percentile, TailSnapshot]:
    """For each target, the stream with the largest share of late requests."""
    ranked = sorted(tails.items(), key=lambda item: item[1].window.late / item[1].window.count)
    return {
        target: TailSnapshot(tail.window.late / tail.window.count, tail.window.count, tail.window.edge_s)
        for (target, _), tail in ranked
    }
