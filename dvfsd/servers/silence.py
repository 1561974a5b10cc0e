"""Noticing that an inference server works while its metrics show nothing new.

Such a server must not be taken for an idle one, since its latency is then unknown.

An engine is the server's software, such as vLLM, and a section is its part of the page of metrics. An engine
is described if the operator gave the names of its metrics. A prefill worker makes only each reply's first
token, and a decode worker only the later ones, so each is excused from the other's latency.
"""

from collections.abc import Mapping, Sequence, Set

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Latency
from dvfsd.config.values import quoted
from dvfsd.servers.meter import FIRST_TOKEN, PER_TOKEN, Change, rounding
from dvfsd.servers.page import MODEL_LABELS, Section
from dvfsd.servers.records import REPLICA_LABELS, Labels, overlap

# A server may work this long with no new time to first token, since long replies keep it at work with no new
# request to time.
FIRST_TOKEN_PATIENCE_S = 120.0
MAX_STEP_S = 2.5  # A gauge shows one moment, so a long wait between scrapes counts for no more than this.
# Each second with no work takes this much off the silent time. That is slow, so that short bursts of
# unmeasured work add up.
FADING = 0.1
ANY_REQUEST: Labels = frozenset()  # This empty set of labels stands for the requests of every series.
USE_A_BUDGET = "remove all of its targets, so that a slowdown budget applies"
# A silent series is named by these labels alone, since the rest of a page is not for the log to repeat.
NAMING_LABELS = REPLICA_LABELS | {*MODEL_LABELS, "priority"}
MAX_NAMED = 3  # A sentence names this many silent series, and counts the rest.


class _Silence:
    """For each series with running requests, how long it has worked since one kind of metric last moved."""

    def __init__(self) -> None:
        self._seconds: dict[Labels, float] = {}

    def overdue(
        self, working: Set[Labels], heard: Set[Labels], seconds: float, patience_s: float
    ) -> set[Labels]:
        """Take in one scrape, and return the series that have worked for over `patience_s` unmeasured.

        `working` are the series that have work, and `heard` are those whose metric has moved.
        """
        before, self._seconds = self._seconds, {}
        for labels in working | before.keys():
            step_s = min(seconds, MAX_STEP_S) if labels in working else -FADING * seconds
            silent_s = min(before.get(labels, 0.0) + step_s, patience_s + MAX_STEP_S)
            if silent_s > 0 and labels not in heard and not any(overlap(labels, each) for each in heard):
                self._seconds[labels] = silent_s
        return {labels for labels, silent_s in self._seconds.items() if silent_s > patience_s}


class Watchdog:
    """Watches one engine on a page for work that goes unmeasured."""

    def __init__(self, targets_s: Mapping[Latency, float]) -> None:
        self._targets_s = targets_s
        # The key None is for the silence of all of the counters together.
        self._silences = {latency: _Silence() for latency in (None, *targets_s)}
        self.excused: Latency | None = (
            None  # With both targets set, the one that a prefill or decode worker has no part in.
        )

    def cause(self, section: Section, change: Change, seconds: float, busy: bool) -> str:
        """Why its targets cannot be checked now, if they cannot. `busy` is what its GPUs show."""
        self.excused = self._excuse(section, change) if len(self._targets_s) == len(Latency) else None
        needed = [latency for latency in self._targets_s if latency is not self.excused]
        if section.engine.described:
            _check_described(section, self.excused)
        _check_series(section, needed)
        working = {labels for labels, count in section.running.items() if count}
        if busy or any(section.waiting.values()):
            working.add(ANY_REQUEST)
        # In a decode step, every running request gets a token. An engine that rounds its count of those shows
        # a change only every `tick` steps, so the patience grows by their time at the target's pace.
        tick = rounding(max(section.steps.values(), default=0.0), section.engine.digits)
        patience_s = section.engine.patience_s + (
            tick * self._targets_s.get(PER_TOKEN, 0.0) if tick > 1 else 0
        )
        causes = []
        for latency, silence in self._silences.items():
            heard = {labels for each, labels in change.timings if latency in (None, each)}
            if latency is None:
                heard.update(change.tokens)
            elif latency is self.excused:
                heard.add(ANY_REQUEST)
            limit_s = FIRST_TOKEN_PATIENCE_S if latency is FIRST_TOKEN else patience_s
            if silent := silence.overdue(working, heard, seconds, limit_s):
                causes.append(_sentence(section, latency, silent, limit_s, needed))
        return causes[0] if causes else ""

    def _excuse(self, section: Section, change: Change) -> Latency | None:
        """The latency that this server cannot be expected to measure, if it only decodes or only prefills."""
        firsts, laters = _count(section, FIRST_TOKEN), _count(section, PER_TOKEN)
        if laters and not firsts:
            # A page with no series of first tokens may just not publish it, so that alone is no excuse.
            labelled = any(value == "decode" for _, labels in section.timings for _, value in labels)
            return FIRST_TOKEN if _shows(section, FIRST_TOKEN) or labelled else None
        if any(each is PER_TOKEN for each, _ in change.timings) or not section.tokens:
            return None
        if not change.tokens and not change.timings:  # Nothing is new, so a prefill worker stays excused.
            return self.excused if self.excused is PER_TOKEN else None
        # A prefill worker's replies end with their first token.
        new_firsts = sum(timing.count for timing in change.timings.values())
        only_firsts = sum(change.tokens.values()) == new_firsts or sum(section.tokens.values()) <= firsts
        return PER_TOKEN if only_firsts else None


def _count(section: Section, latency: Latency) -> float:
    return sum(timing.count for (each, _), timing in section.timings.items() if each is latency)


def _shows(section: Section, latency: Latency) -> bool:
    return any(each is latency for each, _ in section.timings)


def _check_described(section: Section, excused: Latency | None) -> None:
    """Raise an error if the page lacks a series that the operator named, and should have it by now.

    A series may be absent until it has a value. So each is due once the page has counted any token, and those
    of decoding once it has counted a token that was not a reply's first.
    """
    firsts, tokens = _count(section, FIRST_TOKEN), sum(section.tokens.values())
    decoded = _count(section, PER_TOKEN) > 0 or tokens > firsts
    served = decoded or firsts > 0
    lacking = {
        PER_TOKEN.value: decoded and excused is not PER_TOKEN and not _shows(section, PER_TOKEN),
        FIRST_TOKEN.value: served and excused is not FIRST_TOKEN and not _shows(section, FIRST_TOKEN),
        "tokens": served and not section.tokens,
        "waiting": served and not section.waiting,
        "running": served and not section.running,
        "steps": decoded and not section.steps,
    }
    if keys := [key for key, lacks in lacking.items() if lacks and getattr(section.engine, key)]:
        raise DvfsdError(_misnamed(section, keys))


def _misnamed(section: Section, keys: Sequence[str]) -> str:
    """The sentence on series that the page lacks. `keys` are theirs under `engine`."""
    series = " and ".join(f"{getattr(section.engine, key)[0]} (`{key}`)" for key in keys)
    return (
        f"its page lacks {series}. Correct {'those names' if keys[1:] else 'that name'} under `engine`. "
        "If a name is right, have the server publish that series from its start, or do without it."
    )


def _check_series(section: Section, needed: Sequence[Latency]) -> None:
    """Raise an error if this one page is enough to show that a needed latency is not measured."""
    engine = section.engine
    for latency in needed:
        if not getattr(engine, latency.value):
            other = PER_TOKEN if latency is FIRST_TOKEN else FIRST_TOKEN
            raise DvfsdError(f"{engine.name} does not measure {latency.value}. Give it only {other.value}.")
        # A series may be absent until it has a value, and the time per token has none before a second token.
        if not _shows(section, latency) and sum(section.tokens.values()) > _count(section, FIRST_TOKEN):
            name = engine.prefixes[0] + getattr(engine, latency.value)[0]
            raise DvfsdError(f"its page lacks {name}. {_advice(section, latency, needed)}")


def _sentence(
    section: Section, latency: Latency | None, silent: Set[Labels], limit_s: float, needed: Sequence[Latency]
) -> str:
    """Why the server counts as unmeasured. A `latency` of None means that no counter of `silent` moves."""
    absent = [each.value for each in needed if latency in (None, each) and not _shows(section, each)]
    if absent and section.engine.described:
        return _misnamed(section, absent)
    which = _named(section, silent)
    what = (latency.value if latency else "token or latency") + (which and f" for {which}")
    start = f"its page has shown no new {what} in {limit_s:g} s of work."
    if latency:
        return f"{start} {_advice(section, latency, needed)}"
    start += f" {_caveat(section, None)}If this lasts, see whether"
    if which:
        return f"{start} that part of the server has hung."
    return f"{start} it has hung or other work is on its GPUs. Failing that, {USE_A_BUDGET}."


def _named(section: Section, silent: Set[Labels]) -> str:
    """The silent series, by the labels that set them apart. It is empty if the whole server is silent."""
    if ANY_REQUEST in silent or section.running.keys() <= silent:
        return ""
    common = frozenset.intersection(*section.running)
    names = {
        " ".join(f"{name}={quoted(value)}" for name, value in sorted(each - common) if name in NAMING_LABELS)
        for each in silent
    }
    named = sorted(filter(None, names))
    more = f" and {len(named) - MAX_NAMED} more" if named[MAX_NAMED:] else ""
    return ", ".join(named[:MAX_NAMED]) + more


def _advice(section: Section, latency: Latency, needed: Sequence[Latency]) -> str:
    """What the operator can do about a latency that is not measured.

    It never suggests a target that the page does not measure either.
    """
    other = PER_TOKEN if latency is FIRST_TOKEN else FIRST_TOKEN
    if not _count(section, other):
        fix = USE_A_BUDGET
    else:
        fix = "remove that target" if other in needed else f"give it {other.value} instead"
    return f"{_caveat(section, latency)}If this lasts, {fix}."


def _caveat(section: Section, latency: Latency | None) -> str:
    """The engine's habit that may explain why this latency is not measured, or for None why nothing is.

    Prefill workers are mentioned only if the page looks like one's, and one would be silent in this way.
    """
    engine, timed = section.engine, frozenset(each for each in Latency if _count(section, each))
    if timed == engine.prefill_latencies and not timed:
        return f"{engine.name} times nothing on a prefill worker. "
    if timed == engine.prefill_latencies and latency is PER_TOKEN:
        return "A prefill worker has only a time to first token. "
    return engine.caveat and f"{engine.caveat} "
