"""From a server's page of metrics to the few sums that dvfsd needs."""

import re
from collections import defaultdict
from collections.abc import Mapping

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
_WANTED = {
    engine.prefix: re.compile(rf"\n{engine.prefix}[:_]((?:{'|'.join(engine.names)})[{{ ].*)".encode())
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
    sums = _sums(b"\n".join(_WANTED[engine.prefix].findall(body)), engine)
    timings = {}
    for latency, pairs in engine.latencies.items():
        if found := next((pair for pair in pairs if sums.keys() >= set(pair)), None):
            timings[latency] = Timing(sums[found[0]], sums[found[1]])
    return Page(engine, sums.get(engine.tokens, 0.0), sums.get(engine.waiting, 0.0), timings)


def _sums(lines: bytes, engine: EngineNames) -> dict[str, float]:
    """Each metric, added up over models and data-parallel engines."""
    if len(lines) > MAX_WANTED_BYTES:
        raise DvfsdError(
            f"the series that dvfsd reads exceed the limit of {MAX_WANTED_BYTES // 1024} KiB. "
            "Give the url of one server."
        )
    try:
        families = list(text_string_to_metric_families(lines.decode(errors="replace")))
        samples = [(each.name, each.labels, float(each.value)) for one in families for each in one.samples]
    except (ValueError, IndexError, OverflowError):  # The parser's message would quote the page.
        raise DvfsdError("its page is not in Prometheus's text format. Check the url.") from None
    distinct: dict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
    for name, labels, value in samples:
        if not 0 <= value < MAX_VALUE:
            raise DvfsdError(f"its page gives {name} as {value}, which cannot be. Restart the server.")
        key = (name, frozenset(pair for pair in labels.items() if pair[0] not in engine.repeating_labels))
        distinct[key] = max(distinct[key], value)
    sums: dict[str, float] = defaultdict(float)
    for (name, _), value in distinct.items():
        sums[name] += value
    return sums
