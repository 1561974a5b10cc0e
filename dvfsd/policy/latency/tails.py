"""The lowest clock that keeps a percentile target, which is a count of late requests against a share allowed.

Each stream has a level and an account for each such target. For a time per token, read tokens for requests.

1. Every request that is in time lowers the level a little, and every late one raises it. The two balance
   when the late share is at the aim. The level sinks faster while even the bucket edge below is kept.
2. The account earns the allowed share of every request, and pays for each late one. While it is overdrawn
   the server has full speed, so that the share holds over the whole run.
"""

from collections.abc import Mapping
from heapq import nlargest

from msgspec import Struct

from dvfsd.config.records import Percentile
from dvfsd.policy.records import TailSnapshot
from dvfsd.servers.records import Labels, Lateness, ServerReading

WINDOW_S = 60.0  # The window is no shorter than this,
WINDOW_LATE = (
    5.0  # and grows until it allows this many late requests. With fewer, their share is only chance.
)
AIM = 0.5  # Of the allowed share. Late requests come in clusters, and the rest pays for those.
GAIN = 0.6  # A window with no late request lowers the level by AIM times this share of itself.
MAX_RISE = (
    0.1  # Of the top clock, at one scrape. An overload says little of the clock that suits other times.
)
MAX_CREDIT = 5.0  # In windows' allowances. A quiet day must not pay for a bad hour,
MAX_DEBT = 2.0  # nor a bad hour cost a day at full speed.
FORGOTTEN_S = 900.0  # A stream that has been silent this much longer than another no longer holds the clock.
MAX_TAILS = 1024  # A page whose labels keep changing must not fill the memory.

Key = tuple[Percentile, Labels]


class Tail(Struct, frozen=True):
    level: float
    heard_s: float
    window: Lateness = Lateness()  # Older requests fade from it.
    credit: float = 0.0  # In late requests.
    uncapped_credit: float = 0.0  # The same since there was last a cap, and never above 0.
    missed: bool = False  # Full speed does not keep the target either.


def advance_tails(
    tails: Mapping[Key, Tail], reading: ServerReading, cap_ratio: float, lowest: float
) -> Mapping[Key, Tail]:
    """`cap_ratio` is the cap in force, and `lowest` the level down to which it is evidence."""
    if not reading.lateness:
        return tails
    kept = {key: tail for key, tail in tails.items() if reading.end_s - tail.heard_s < FORGOTTEN_S}
    for key, new in reading.lateness.items():
        tail = tails.get(key) or Tail(cap_ratio, reading.end_s - reading.wait_s)
        kept[key] = _advance(tail, key[0].allowed_share, new, reading, cap_ratio, lowest)
    return dict(nlargest(MAX_TAILS, kept.items(), key=lambda item: (item[1].heard_s, item[1].level)))


def _advance(
    tail: Tail, allowed_share: float, new: Lateness, reading: ServerReading, cap_ratio: float, lowest: float
) -> Tail:
    least_count, old = WINDOW_LATE / allowed_share, tail.window
    # Where requests are timed only when they end, a change of clock takes as long as they do to show.
    window_s = max(WINDOW_S, 2 * reading.lag_s)
    kept = 1 - min((reading.end_s - tail.heard_s) / window_s, new.count / least_count, 1.0)
    window = Lateness(
        count=kept * old.count + new.count,
        late=kept * old.late + new.late,
        nearly_late=kept * old.nearly_late + new.nearly_late,
        edge_s=new.edge_s,
        edge_below_s=new.edge_below_s,
    )
    size = max(window.count, least_count)
    change = GAIN * (new.late / allowed_share - AIM * new.count) / size
    if window.nearly_late <= allowed_share * window.count:
        # Work slows no more than the clock does, so one window may use the room between the two edges.
        change -= (1 - new.edge_below_s / new.edge_s) * new.count / size
    level = min(tail.level + min(tail.level * change, MAX_RISE), 1.0)
    earned, allowance = allowed_share * new.count - new.late, allowed_share * size
    credit = min(max(tail.credit + earned, -MAX_DEBT * allowance), MAX_CREDIT * allowance)
    uncapped = min(max(tail.uncapped_credit + earned, -MAX_DEBT * allowance), 0.0) if cap_ratio == 1 else 0.0
    missed = credit < 0 and uncapped < -allowance
    return Tail(max(level, min(lowest, tail.level)), reading.end_s, window, credit, uncapped, missed)


def worst_tails(tails: Mapping[Key, Tail]) -> dict[Percentile, TailSnapshot]:
    ranked = sorted(tails.items(), key=lambda item: item[1].window.late / item[1].window.count)
    return {
        target: TailSnapshot(tail.window.late / tail.window.count, tail.window.count, tail.window.edge_s)
        for (target, _), tail in ranked
    }
