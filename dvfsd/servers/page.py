"""From a server's page of metrics to the few series that dvfsd needs.

An engine is an inference server's software, such as vLLM. A stream is the requests with one set of labels,
such as those for one model.

prometheus_client could parse the whole page, but most of a page is series that dvfsd does not read, and
parsing those at every scrape would cost more CPU time than the rest of the daemon. So a regular expression
picks out the wanted lines, and the library parses only the name and labels of each, when it first appears.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import EngineNames, Latency
from dvfsd.servers.engines import ENGINES, HOW_TO_ENABLE
from dvfsd.servers.records import Labels, Timing

# The lines that dvfsd reads may take this much, which holds the buckets of 64 data-parallel engines.
MAX_WANTED_BYTES = 512 * 1024
MAX_STREAMS = 256  # The loop judges each of them at every scrape.
MAX_VALUE = 1e18  # Past any real counter, and far from overflowing a sum.
ENGINE_LABEL = "__engine__"  # Keeps apart the series of two kinds of engine on one page.
MODEL_LABELS = ("model_name", "model")
NOT_TEXT = "its page is not in Prometheus's text format. Check the url."

Values = Mapping[Labels, float]
_Found = Mapping[str, Sequence[tuple[Labels, float]]]  # By the metric's full name.


class Section(Struct, frozen=True):
    """What a page says of one kind of engine. Counters are sums since the server started."""

    engine: EngineNames
    timings: Mapping[tuple[Latency, Labels], Timing]
    # For the latencies that have a percentile target: by ascending edge in seconds, the count within it.
    buckets: Mapping[tuple[Latency, Labels], Mapping[float, float]]
    tokens: Values
    steps: Values
    waiting: Values
    running: Values

    @property
    def models(self) -> set[str]:
        streams = [*self.tokens, *self.running, *(labels for _, labels in self.timings)]
        return {value for labels in streams for name, value in labels if name in MODEL_LABELS}


class _Selector(NamedTuple):
    """A metric's name, and the labels that a series of it must have."""

    name: str
    labels: Labels


class PageParser:
    """Each server has its own. Only values change between scrapes, so it parses a series' labels once."""

    def __init__(self, described: EngineNames | None = None, bucketed: Set[Latency] = frozenset()) -> None:
        self._names = [_Names(engine, bucketed) for engine in ([described] if described else ENGINES)]
        self._described = described is not None
        # This matches a wanted line. Its first group is the series, which is a name with its labels. Its
        # second is the rest of the line, which begins with the value.
        patterns = "|".join(each.pattern for each in self._names)
        self._wanted = re.compile(rf"\n((?:{patterns})(?=[{{ \t])(?:[ \t]*{{.*}})?)(.*)".encode())
        self._series: dict[bytes, tuple[str, Labels]] = {}

    def parse(self, chunks: Iterable[bytes]) -> list[Section]:
        lines: list[tuple[bytes, bytes]] = []
        # `announced` is an engine that the page mentions, in case it has none of the wanted series yet.
        announced, size = None, 0
        for block in _whole_lines(chunks):
            found = self._wanted.findall(block)
            if (size := size + sum(len(series) + len(rest) for series, rest in found)) > MAX_WANTED_BYTES:
                raise _too_many(f"{MAX_WANTED_BYTES // 1024} KiB")
            lines += found
            if not lines and not announced:
                announced = next((each for each in self._names if each.announcement.search(block)), None)
        by_name = self._by_name(lines)
        present = [each for each in self._names if not each.full_names.isdisjoint(by_name)]
        # NIM wraps another engine, and its names have no prefix. If the page also has names with a prefix,
        # those without one only repeat them.
        present = [each for each in present if any(each.engine.prefixes)] or present
        if present := present or ([announced] if announced else []):
            return [each.section(by_name) for each in present]
        if self._described:
            raise DvfsdError("its page has none of the metrics that `engine` names. Check those and the url.")
        raise DvfsdError(
            f"its page has the metrics of no engine that dvfsd knows. {HOW_TO_ENABLE} "
            "Describe any other under `engine`."
        )

    def _by_name(self, lines: Sequence[tuple[bytes, bytes]]) -> _Found:
        try:
            self._series = {text: self._series.get(text) or _parse_series(text) for text, _ in lines}
            values = [float(rest.split(maxsplit=1)[0]) for _, rest in lines]
        except (ValueError, IndexError):  # The parser's message would quote the page.
            raise DvfsdError(NOT_TEXT) from None
        by_name = defaultdict(list)
        for (text, _), value in zip(lines, values, strict=True):
            name, labels = self._series[text]
            if not 0 <= value < MAX_VALUE:
                raise DvfsdError(f"its page gives {name} as {value}, which cannot be. Restart the server.")
            by_name[name].append((labels, value))
        return by_name


class _Names:
    """An engine's names, ready to be looked for."""

    def __init__(self, engine: EngineNames, bucketed: Set[Latency]) -> None:
        self.engine = engine
        self._pairs = [(each, *_pair(text)) for each in Latency for text in getattr(engine, each.value)]
        self._buckets = {  # By the histogram's sum.
            time: _Selector(time.name.removesuffix("_sum") + "_bucket", time.labels)
            for latency, time, _ in self._pairs
            if latency in bucketed and time.name.endswith("_sum")
        }
        self._tokens, self._steps, self._waiting, self._running = singles = [
            [_selector(text) for text in texts]
            for texts in (engine.tokens, engine.steps, engine.waiting, engine.running)
        ]
        names = {each.name for group in (*singles, *(pair[1:] for pair in self._pairs)) for each in group}
        names |= {each.name for each in self._buckets.values()}
        self.full_names = {prefix + name for prefix in engine.prefixes for name in names}
        prefixes = "|".join(engine.prefixes)
        self.pattern = f"(?:{prefixes})(?:{'|'.join(sorted(names))})"
        # A series may be absent until it has a value, so a new server may show only its prefix or its types.
        families = prefixes or "|".join(re.sub("_(total|sum|count|bucket)$", "", name) for name in names)
        self.announcement = re.compile(rf"\n(?:# TYPE )?(?:{families})".encode())

    def section(self, found: _Found) -> Section:
        engine, repeating = self.engine, self.engine.repeating_labels
        timings: dict[tuple[Latency, Labels], Timing] = {}
        buckets = {}
        for latency, of_seconds, of_count in self._pairs:
            seconds, counts = (self._values(found, [each], repeating) for each in (of_seconds, of_count))
            by_edge = (
                self._histograms(found, self._buckets[of_seconds]) if of_seconds in self._buckets else {}
            )
            for labels in seconds.keys() & counts.keys():
                if (latency, labels) not in timings:
                    timings[latency, labels] = Timing(seconds[labels] * engine.unit_s, counts[labels])
                    buckets[latency, labels] = dict(sorted(by_edge.get(labels, {}).items()))
        section = Section(
            engine,
            timings,
            buckets,
            tokens=self._values(found, self._tokens, repeating),
            steps=self._values(found, self._steps, repeating),
            waiting=self._values(found, self._waiting, repeating | engine.subtotal_labels),
            running=self._values(found, self._running, repeating | engine.subtotal_labels),
        )
        streams = {labels for _, labels in timings}
        if (
            max(map(len, (streams, section.tokens, section.steps, section.waiting, section.running)))
            > MAX_STREAMS
        ):
            raise _too_many(f"{MAX_STREAMS} sets of labels")
        return section

    def _histograms(self, found: _Found, selector: _Selector) -> dict[Labels, dict[float, float]]:
        histograms: dict[Labels, dict[float, float]] = defaultdict(dict)
        for labels, count in self._values(found, [selector], self.engine.repeating_labels).items():
            text = dict(labels).get("le", "")
            with suppress(ValueError):
                if (edge := float(text)) > 0:
                    histograms[labels - {("le", text)}][edge * self.engine.unit_s] = count
        return histograms

    def _values(self, found: _Found, selectors: Sequence[_Selector], repeating: Set[str]) -> Values:
        """One figure's value for each set of labels.

        Some versions serve a figure under two names, so the first selector that finds it counts.
        """
        values: dict[Labels, float] = {}
        for selector in reversed(selectors):
            own: dict[Labels, float] = {}
            for prefix in self.engine.prefixes:
                for labels, value in found.get(prefix + selector.name, ()):
                    if labels >= selector.labels:
                        kept = (pair for pair in labels - selector.labels if pair[0] not in repeating)
                        key = frozenset([(ENGINE_LABEL, self.engine.name), *kept])
                        # Series that differ only in `repeating` labels are copies of one figure, or a total
                        # and its parts. Either way the largest is the whole figure.
                        own[key] = max(own.get(key, 0.0), value)
            values |= own
        return values


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that each begin with a line break. A line too long to be wanted loses its middle."""
    rest = b"\n"
    for chunk in chunks:
        block, _, last = (rest + chunk).rpartition(b"\n")
        yield block
        rest = b"\n" + last[: MAX_WANTED_BYTES + 1]
    yield rest


def _parse_series(text: bytes) -> tuple[str, Labels]:
    """A series' name and labels. As in PromQL, a label with no value is no label."""
    (family,) = text_string_to_metric_families(text.decode(errors="replace") + " 0\n")
    (sample,) = family.samples
    return sample.name, frozenset(pair for pair in sample.labels.items() if pair[1])


def _selector(text: str, suffix: str = "") -> _Selector:
    name, labels = _parse_series(text.strip().encode())
    return _Selector(name + suffix, labels)


def _pair(text: str) -> tuple[_Selector, _Selector]:
    """The counters of time and of what took it, from "time / count" or from a histogram's name."""
    time, slash, count = text.partition(" / ")
    return (
        (_selector(time), _selector(count)) if slash else (_selector(text, "_sum"), _selector(text, "_count"))
    )


def _too_many(limit: str) -> DvfsdError:
    return DvfsdError(f"the series that dvfsd reads exceed the limit of {limit}. Give the url of one server.")
