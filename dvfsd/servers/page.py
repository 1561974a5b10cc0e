"""From a server's page of metrics to the few sums that dvfsd needs."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from dvfsd.errors import DvfsdError
from dvfsd.records import Latency, Timing
from dvfsd.servers.engines import ENGINES, HOW_TO_ENABLE, EngineNames

# Enough for a hundred data-parallel engines, and parsed in a few hundredths of a second.
MAX_WANTED_BYTES = 64 * 1024
MAX_VALUE = 1e18  # Past any real counter, and far from overflowing a sum.

_ENGINES = {engine.prefix.encode(): engine for engine in ENGINES}
_PREFIX = re.compile(rb"\n(?:# TYPE )?(%b)[:_]" % b"|".join(_ENGINES))
# Most of a page is histograms' buckets, and parsing those would cost more than the rest of the daemon.
# The two groups are a series, which is a name with its labels, and the rest of its line.
_WANTED = {
    engine.prefix: re.compile(
        rf"\n{engine.prefix}[:_]((?:{'|'.join(engine.names)})(?=[{{ ])(?:{{.*}})?)(.*)".encode()
    )
    for engine in ENGINES
}


class Page(Struct, frozen=True):
    """Sums since the server started."""

    engine: EngineNames
    tokens: float
    waiting: float
    timings: Mapping[Latency, Timing]  # Those that the page has.


def parse_page(body: bytes) -> Page:
    body = b"\n" + body
    prefix = _PREFIX.search(body)
    if prefix is None:
        raise DvfsdError(f"its page has the metrics of no engine that dvfsd knows. {HOW_TO_ENABLE}")
    engine = _ENGINES[prefix[1]]
    sums = _sums(_WANTED[engine.prefix].findall(body), engine)
    timings = {}
    for latency, pairs in engine.latencies.items():
        if found := next((pair for pair in pairs if sums.keys() >= set(pair)), None):
            timings[latency] = Timing(sums[found[0]], sums[found[1]])
    return Page(engine, sums.get(engine.tokens, 0.0), sums.get(engine.waiting, 0.0), timings)


def _sums(lines: Sequence[tuple[bytes, bytes]], engine: EngineNames) -> dict[str, float]:
    """Each metric, added up over models and data-parallel engines."""
    with_zeros = b"".join(series + b" 0\n" for series, _ in lines)
    if len(with_zeros) > MAX_WANTED_BYTES:
        raise DvfsdError(
            f"the series that dvfsd reads exceed the limit of {MAX_WANTED_BYTES // 1024} KiB. "
            "Give the url of one server."
        )
    try:
        values = [float(rest.split(maxsplit=1)[0]) for _, rest in lines]
        samples = list(zip(_figures(with_zeros, engine.repeating_labels), values, strict=True))
    except (ValueError, IndexError):  # The parser's message would quote the page.
        raise DvfsdError("its page is not in Prometheus's text format. Check the url.") from None
    distinct: dict[tuple[str, int], float] = defaultdict(float)
    for (name, number), value in samples:
        if not 0 <= value < MAX_VALUE:
            raise DvfsdError(f"its page gives {name} as {value}, which cannot be. Restart the server.")
        distinct[name, number] = max(distinct[name, number], value)
    sums: dict[str, float] = defaultdict(float)
    for (name, _), value in distinct.items():
        sums[name] += value
    return sums


@lru_cache(maxsize=16)
def _figures(lines: bytes, repeating_labels: frozenset[str]) -> list[tuple[str, int]]:
    """Each line's metric, and a number that the lines which repeat one figure share.

    Only the values differ from one scrape to the next, so a server's series are parsed once.
    """
    numbers: dict[frozenset[tuple[str, str]], int] = {}
    figures = []
    for family in text_string_to_metric_families(lines.decode(errors="replace")):
        for sample in family.samples:
            labels = frozenset(pair for pair in sample.labels.items() if pair[0] not in repeating_labels)
            figures.append((sample.name, numbers.setdefault(labels, len(numbers))))
    return figures
