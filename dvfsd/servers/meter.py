"""From one engine's counters to the latencies since the last scrape, whatever that engine's habits.

An engine is an inference server's software, such as vLLM, and a section is its part of a page of metrics. A
stream is the requests with one set of labels. In a step, the engine gives every running request a token. An
edge is the upper bound of a histogram's bucket.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Latency, Percentile
from dvfsd.config.values import format_latency
from dvfsd.servers.page import Section, Values
from dvfsd.servers.records import STEPS_LABEL, Labels, Lateness, Timing, overlap

ROUNDING_SHARE = 0.05  # A rounded counter's change is used once rounding can be no more than this of it.
# When requests have run this long and none has ended, steps are timed. Most prompts are read by then, so the
# time spent on them is not mistaken for slow tokens.
LONG_REPLY_S = 3.0
# This many tokens in a step show speculative decoding. A smaller excess comes from two counters that were
# read a moment apart.
SPECULATING = 1.1
EDGE_TOLERANCE = 1 + 1e-6  # An edge that was computed, or is in another unit, may be off in its last digits.

PER_TOKEN, FIRST_TOKEN = Latency.TIME_PER_TOKEN, Latency.TIME_TO_FIRST_TOKEN


class Change(Struct, frozen=True):
    """What an engine did between two scrapes. Each mapping has only the series that have something new."""

    timings: Mapping[tuple[Latency, Labels], Timing]
    tokens: Values
    lateness: Mapping[tuple[Percentile, Labels], Lateness]
    # How far back those timings reach. If the engine times a request only when it ends, this is a request's
    # duration, and a change of clock takes that long to show. Otherwise it is 0.
    lag_s: float


@dataclass(slots=True)
class _Stopwatch:
    """Times the steps of one stream. It runs only while requests are running."""

    untimed_s: float = 0.0  # The time since the engine's own timings last moved.
    lap_s: float | None = None  # The time since the count of steps last moved, if that was seen.


class Meter:
    def __init__(self, first: Section, percentiles: Sequence[Percentile]) -> None:
        self._percentiles = percentiles
        self._last = first
        self._used = dict(first.timings)  # Each counter's value when its change was last reported.
        self._stopwatches: dict[Labels, _Stopwatch] = defaultdict(_Stopwatch)

    def advance(self, section: Section, seconds: float) -> Change:
        """What is new on this page. A series that the last one lacked may be old, so it only starts here."""
        last, self._last = self._last, section
        tokens = {
            labels: new
            for labels, now in section.tokens.items()
            if (new := now - last.tokens.get(labels, now))
        }
        timings = self._new_timings(section)
        lag_s = 0.0
        for (latency, labels), timing in timings.items():
            if latency is not PER_TOKEN:
                continue
            if not section.engine.times_steps:
                # Here each timing is one request's mean, so a request's length is the time per token
                # multiplied by the tokens per request.
                lag_s = max(lag_s, timing.seconds / timing.count * tokens.get(labels, 0.0) / timing.count)
            elif (FIRST_TOKEN, labels) in section.timings:
                # This engine counts steps, which yield several tokens under speculative decoding. So divide
                # the time among the tokens instead, leaving out each request's first.
                later = tokens.get(labels, 0.0) - timings.get((FIRST_TOKEN, labels), Timing()).count
                timings[latency, labels] = Timing(timing.seconds, max(timing.count, later))
        timed = {labels for latency, labels in timings if latency is PER_TOKEN}
        for labels in section.steps:
            if lap := self._time_steps(labels, last, seconds, any(overlap(labels, each) for each in timed)):
                timings[PER_TOKEN, labels | {STEPS_LABEL}] = lap
        return Change(timings, tokens, dict(self._lateness(last)), lag_s)

    def _lateness(self, last: Section) -> Iterator[tuple[tuple[Percentile, Labels], Lateness]]:
        """For each percentile target and stream, count the new requests or tokens above each edge.

        Each edge is given as a multiple of the highest one that is within the target. The counts at the other
        edges show by what factor latency could grow, or must fall.
        """
        section = self._last
        for target, ((latency, labels), buckets) in product(self._percentiles, section.buckets.items()):
            if latency is not target.latency:
                continue
            scale = _tokens_per_step(section, labels) if latency is PER_TOKEN else 1.0
            edge_s = _edge_within(target, buckets, scale, section)
            before = last.buckets.get((latency, labels), buckets)
            new = {edge: count - before.get(edge, 0.0) for edge, count in buckets.items()}
            if (count := new[math.inf]) > 0 and before.keys() == buckets.keys():
                over = {
                    each / edge_s: min(max(count - new[each], 0.0), count) for each in new if each < math.inf
                }
                yield (target, labels), Lateness(count, over, edge_s / scale)

    def _new_timings(self, section: Section) -> dict[tuple[Latency, Labels], Timing]:
        """Each latency's change since it was last reported, once that outweighs the engine's rounding."""
        digits, timings = section.engine.digits, {}
        self._used = {key: self._used.get(key, now) for key, now in section.timings.items()}
        for key, now in section.timings.items():
            new = now - self._used[key]
            least_count = max(rounding(now.count, digits) - 1, 0.0) / ROUNDING_SHARE  # Counts are whole.
            if new.count > least_count and new.seconds >= rounding(now.seconds, digits) / ROUNDING_SHARE:
                timings[key], self._used[key] = new, now
        return timings

    def _time_steps(self, labels: Labels, last: Section, seconds: float, timed: bool) -> Timing | None:
        """Each step gives every running request a token, so steps show a long reply's pace before it ends.

        A lap runs from one move of the counter to the next, which is exact even if the counter is rounded.
        """
        section = self._last
        for gone in self._stopwatches.keys() - section.steps.keys():
            del self._stopwatches[gone]
        watch = self._stopwatches[labels]
        ends = (
            any(n and overlap(labels, key) for key, n in each.running.items()) for each in (last, section)
        )
        # If requests were running at only one of the two scrapes, half of the time between them counts.
        running_s = seconds * sum(ends) / 2
        watch.untimed_s = 0.0 if timed else watch.untimed_s + running_s
        lap_s = None if watch.lap_s is None else watch.lap_s + running_s
        steps = section.steps[labels] - last.steps.get(labels, 0.0)
        watch.lap_s = 0.0 if steps else lap_s
        return Timing(lap_s, steps) if steps and lap_s and watch.untimed_s >= LONG_REPLY_S else None


def _tokens_per_step(section: Section, labels: Labels) -> float:
    """The mean number of tokens in a step, which is above 1 only under speculative decoding."""
    firsts, steps = section.timings.get((FIRST_TOKEN, labels)), section.timings[PER_TOKEN, labels].count
    if not (section.engine.times_steps and firsts and steps):
        return 1.0
    ratio = (section.tokens.get(labels, 0.0) - firsts.count) / steps
    return ratio if ratio >= SPECULATING else 1.0


def _edge_within(target: Percentile, buckets: Mapping[float, float], scale: float, section: Section) -> float:
    """The highest bucket edge that is within the target. `scale` is the number of tokens in a step."""
    engine, name = section.engine, target.latency.value
    if math.inf not in buckets or len(buckets) == 1:
        raise DvfsdError(
            f"{engine.name} has no histogram of {name}, so that can take only a mean. Give it one."
        )
    if edges_s := [edge_s for edge_s in buckets if edge_s <= target.seconds * scale * EDGE_TOLERANCE]:
        return edges_s[-1]
    raise DvfsdError(
        f"its lowest bucket edge for {name} is {format_latency(min(buckets))}, which is above the target. "
        f"Raise the target, give it a mean, or add an edge {engine.how_to_add_an_edge}."
    )


def restarted(last: Section, section: Section) -> bool:
    """Whether the engine has restarted, as a counter that falls or the loss of all counters shows.

    A counter that goes alone belonged to a model or a replica that was removed.
    """
    before, now = _counters(last), _counters(section)
    kept = before.keys() & now.keys()
    return any(now[key] < before[key] for key in kept) if kept else any(before.values())


def _counters(section: Section) -> dict[tuple[object, ...], float]:
    return {
        **{("tokens", labels): value for labels, value in section.tokens.items()},
        **{("steps", labels): value for labels, value in section.steps.items()},
        **{("seconds", *key): timing.seconds for key, timing in section.timings.items()},
        **{("count", *key): timing.count for key, timing in section.timings.items()},
    }


def rounding(value: float, digits: int | None) -> float:
    """The least change that shows in a value which is printed with so many significant digits."""
    return 10.0 ** (math.floor(math.log10(value)) + 1 - digits) if digits and value else 0.0
