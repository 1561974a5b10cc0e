"""The stretches of a trace that have no rows: which of them can be bridged, and what to say of the rest.

A trace is a recorded log of GPU readings. The sampler marks a long interval between two rows as a gap, whose
time counts as no work. A hole is a gap that is also far longer than the trace's usual interval. To bridge a
hole is to count its time as more of the work that ran on both sides of it.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from dvfsd.engine.replay import Observed
from dvfsd.sampler.gaps import MIN_GAP_POLLS
from dvfsd.sampler.records import Observation

SHORT_HOLE_S = 10.0  # A hole up to this long may be bridged, since many logs are this coarse throughout.
# If the power on both sides of a short hole differs by less than this share, it is taken for the same work.
SAME_POWER_TOLERANCE = 0.1
# This many polls are read ahead, which shows how often each of up to 64 GPUs has a row before the first hole
# is judged.
LOOK_AHEAD_POLLS = 200


def with_holes_handled(trace: Observed) -> Observed:
    """The trace with its short holes bridged. It gains remarks on its holes once its polls are read."""
    return replace(trace, polls=_bridged_polls(trace))


def _bridged_polls(trace: Observed) -> Iterator[list[Observation]]:
    holes: defaultdict[str, _Holes] = defaultdict(_Holes)
    waiting: deque[list[Observation]] = deque()
    for poll in trace.polls:
        for observation in poll:
            holes[observation.uuid].note(observation)
        waiting.append(poll)
        if len(waiting) > LOOK_AHEAD_POLLS:
            yield [holes[each.uuid].bridge(each) for each in waiting.popleft()]
    for poll in waiting:
        yield [holes[each.uuid].bridge(each) for each in poll]
    for uuid, card in trace.cards.items():
        trace.remarks.extend(f"GPU {card.index}: {sentence}" for sentence in holes[uuid].remarks())


class _Holes:
    """The holes in one GPU's rows.

    The sampler cannot look ahead, so it takes the first intervals of a coarse log for gaps. This class knows
    the log's usual interval, and turns such gaps back into ordinary time.
    """

    def __init__(self) -> None:
        self._intervals_s: Counter[float] = Counter()
        self._bridged_s = self._left_out_s = self._counted_s = self._no_power_s = 0.0
        self._first_left_out_s: float | None = None
        self._has_power = False
        self._before: Observation | None = None

    def note(self, observation: Observation) -> None:
        """Learn how often the trace has a row. Rounding to two digits keeps the histogram small."""
        if interval_s := observation.gap.seconds if observation.gap else observation.window_s:
            self._intervals_s[float(f"{interval_s:.2g}")] += 1

    def bridge(self, seen: Observation) -> Observation:
        """The observation, with its gap turned into ordinary time if the gap is usual or can be bridged."""
        if self._before and seen.gap:
            seen = self._across_gap(self._before, seen, self._usual_interval_s())
        self._has_power |= bool(seen.energy_j)
        self._no_power_s += seen.window_s if seen.energy_j is None else 0.0
        self._before = seen
        return seen

    def remarks(self) -> Iterator[str]:
        if self._bridged_s:
            yield f"short holes of {self._bridged_s:.1f} s in all are counted as the work on both sides."
        if (first_s := self._first_left_out_s) is not None:
            counted = f", but for the energy that its counter shows for {self._counted_s:.1f} s"
            yield (
                f"it has no rows for {self._left_out_s:.1f} s in all, first at {first_s:.1f} s. "
                f"That time is left out{counted if self._counted_s else ', and so is its energy'}."
            )
        if self._no_power_s and self._has_power:
            yield f"it has no power reading for {self._no_power_s:.1f} s in all. That energy is left out."

    def _usual_interval_s(self) -> float:
        """The median of the intervals between rows."""
        left = self._intervals_s.total() / 2
        for interval_s, count in sorted(self._intervals_s.items()):
            if (left := left - count) <= 0:
                return interval_s
        return 0.0

    def _across_gap(self, before: Observation, after: Observation, usual_s: float) -> Observation:
        """Make a usual interval or a bridged hole part of `after`. Any other hole stays a gap."""
        assert after.gap
        seconds, counted_j = after.gap.seconds, after.gap.energy_j
        if seconds > MIN_GAP_POLLS * usual_s:
            if seconds > SHORT_HOLE_S or not _is_same_work(before, after):
                self._left_out_s += seconds
                self._counted_s += seconds if counted_j else 0.0
                if self._first_left_out_s is None:
                    self._first_left_out_s = before.end_s
                return after
            self._bridged_s += seconds
            after = replace(after, work_class=before.work_class)
        energy_j = counted_j or (None if after.power_w is None else after.power_w * seconds)
        return replace(after, start_s=before.end_s, energy_j=energy_j, gap=None)


def _is_same_work(before: Observation, after: Observation) -> bool:
    if not (before.power_w and after.power_w and before.setting == after.setting):
        return False
    return math.isclose(before.power_w, after.power_w, rel_tol=SAME_POWER_TOLERANCE)
