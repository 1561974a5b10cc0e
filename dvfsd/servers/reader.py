"""One server's pages, turned into what happened between them. It has no thread and no clock of its own.

A page is an inference server's Prometheus metrics, and a section is the part from one engine, such as vLLM.
For each engine, a `Meter` turns counters into latencies, and a `Watchdog` notices work that they do not show.
The demand is what the daemon sees on the server's GPUs.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Protocol

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Server
from dvfsd.jobs.records import Job
from dvfsd.servers.meter import Meter, restarted
from dvfsd.servers.page import PageParser, Section
from dvfsd.servers.records import Demand, ServerReading
from dvfsd.servers.silence import Watchdog

# A server is scraped this often, since a growing queue takes two scrapes to see, and must lift the cap within
# 2 s.
SCRAPE_S = 0.5
# It is scraped this often while there is no cap to lift, as when the server is only observed or cannot be
# read.
SLOW_SCRAPE_S = 2.0
LEAD_S = 0.1  # A scrape starts this long before the GPUs' slow poll, so that the loop gets both together.
WARM_UP_S = 10.0  # A new server's first requests compile kernels and fill caches, and say little of the rest.
KNOCK_S = 5.0  # A server that is left to sleep is checked this often, to see that it is still there.


class NotLoadedError(DvfsdError):
    """A router knows the model, and has not loaded it. Nothing is wrong."""


class Source(Protocol):
    """Every method raises DvfsdError with the cause and the fix."""

    user_trusted: bool  # The operator trusts the user who answered last.

    def page(self) -> Generator[bytes, None, None]:
        """The page of metrics, in pieces, since it may be far longer than the part that is kept."""

    def knock(self) -> None:
        """Connect, and ask for nothing."""

    def listener(self) -> Job:
        """The job that answered last."""

    def family(self, pids: frozenset[int]) -> frozenset[int]:
        """Those of these processes that are the listener's own."""


class Reader:
    def __init__(self, server: Server, source: Source) -> None:
        self._server = server
        self._source = source
        self._parser = PageParser(server.engine, {each.latency for each in server.percentiles})
        self._sections: Sequence[Section] = ()  # The sections of the last page.
        self._read_s = self._restarted_s = self._answered_s = -math.inf
        self._may_sleep = False
        self._followed: dict[str, tuple[Meter, Watchdog]] = {}  # By engine, since the last problem.

    def read(self, now_s: float, demand: Demand) -> ServerReading:
        try:
            reading = self._read(now_s, demand)
        except DvfsdError as error:
            self._followed = {}  # Start afresh, or the next reading would count all of the gap's requests.
            unloaded = isinstance(error, NotLoadedError)
            reading = ServerReading(
                self._server.url, now_s, "" if unloaded else str(error), unloaded=unloaded
            )
        # Even a server that cannot be read needs its GPUs found, so that they get full speed.
        try:
            listener = None if self._server.job_id else self._source.listener()
        except DvfsdError as error:
            listener = None
            # If the configuration does not name its GPUs, only the listener can show which they are.
            if not self._server.matched and not reading.problem:
                reading = ServerReading(self._server.url, now_s, problem=str(error))
        family = self._source.family(demand.pids) if listener and not self._server.matched else frozenset()
        return replace(reading, listener=listener, family=family, user_trusted=self._source.user_trusted)

    def _read(self, now_s: float, demand: Demand) -> ServerReading:
        self._fetch(now_s, demand)
        if now_s - self._restarted_s < WARM_UP_S:
            raise DvfsdError(f"it has restarted. Its target applies again after {WARM_UP_S:g} s.")
        seconds, self._read_s = now_s - self._read_s if self._followed else 0.0, now_s
        self._followed = {
            each.engine.name: self._followed.get(each.engine.name)
            or (Meter(each, self._server.percentiles), Watchdog(self._server.strictest_s))
            for each in self._sections
        }
        followed = list(zip(self._sections, self._followed.values(), strict=True))
        changes = [meter.advance(section, seconds) for section, (meter, _) in followed]
        # An idle engine's watchdog is not told that the GPUs are busy if another engine explains that.
        running = [sum(section.running.values()) for section in self._sections]
        active = [
            bool(count or each.timings or each.tokens) for count, each in zip(running, changes, strict=True)
        ]
        causes = [
            watchdog.cause(section, change, seconds, demand.busy and (own or not any(active)))
            for (section, (_, watchdog)), change, own in zip(followed, changes, active, strict=True)
        ]
        return ServerReading(
            url=self._server.url,
            end_s=now_s,
            unmeasured=next(filter(None, causes), ""),
            engine=" and ".join(self._followed),
            models=frozenset().union(*(section.models for section in self._sections)),
            tokens=sum(sum(change.tokens.values()) for change in changes),
            running=sum(running),
            queues={labels: count for section in self._sections for labels, count in section.waiting.items()},
            timings={key: timing for change in changes for key, timing in change.timings.items()},
            lateness={key: late for change in changes for key, late in change.lateness.items()},
            how_to_add_an_edge=self._sections[0].engine.how_to_add_an_edge,
            excused=frozenset(filter(None, (watchdog.excused for _, watchdog in self._followed.values()))),
            lag_s=max(change.lag_s for change in changes),
        )

    def _fetch(self, now_s: float, demand: Demand) -> None:
        """Get a new page, unless that would wake a server which has nothing to do."""
        resting, self._may_sleep = self._may_sleep and demand.idle, False
        if not resting:
            with closing(self._source.page()) as chunks:
                sections = self._parser.parse(chunks)
            last = {section.engine.name: section for section in self._sections}
            if any(restarted(last.get(each.engine.name, each), each) for each in sections):
                self._restarted_s = now_s
            self._sections, self._answered_s = sections, now_s
        elif now_s - self._answered_s >= KNOCK_S:
            self._source.knock()
            self._answered_s = now_s
        self._may_sleep = all(
            each.engine.sleeps and not any([*each.running.values(), *each.waiting.values()])
            for each in self._sections
        )
