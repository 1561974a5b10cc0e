"""A thread for each server, so that a slow one delays neither the loop nor another server.

A scrape reads an inference server's page of metrics. A server is urgent if its readings set a clock.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from dvfsd.config.records import Server
from dvfsd.servers.reader import LEAD_S, SCRAPE_S, SLOW_SCRAPE_S, Reader, Source
from dvfsd.servers.records import Demand, ServerReading

MAX_UNTAKEN = 1024  # The loop takes readings several times a second, unless it has stalled.
SERVER_SHARE = 0.01  # Answering dvfsd's scrapes may cost a server at most this share of a core.
MAX_WAIT_S = 30.0  # Latency is judged over the last minute, which must hold two scrapes whatever they cost.
# The quickest of this many scrapes shows what a page costs, since slower ones also waited for a busy server.
COST_SCRAPES = 5


class Pace:
    """A page that is costly to make is asked for less often."""

    def __init__(self) -> None:
        # The 0 makes the page count as free until `COST_SCRAPES` real scrapes have pushed it out.
        self._took_s = deque([0.0], maxlen=COST_SCRAPES)

    def wait_s(self, took_s: float, urgent: bool) -> float:
        self._took_s.append(took_s)
        # The wait that keeps the cost within `SERVER_SHARE`, rounded up to a multiple of `SCRAPE_S`.
        affordable_s = math.ceil(min(self._took_s) / SERVER_SHARE / SCRAPE_S) * SCRAPE_S
        return min(max(SCRAPE_S if urgent else SLOW_SCRAPE_S, affordable_s), MAX_WAIT_S)


class Scrapers:
    """The loop calls every method, and none of them waits."""

    def __init__(self, open_source: Callable[[Server], Source]) -> None:
        self._demands: Mapping[str, Demand] = {}
        self._open_source = open_source
        self._running: list[tuple[Server, threading.Event]] = []  # Each with the event that stops it.
        self._readings: deque[ServerReading] = deque(maxlen=MAX_UNTAKEN)

    def follow(self, servers: Sequence[Server], demands: Mapping[str, Demand]) -> None:
        """Scrape these servers from now on, and no others. Only the urgent ones are scraped often."""
        self._demands = demands
        for server, stop in self._running:
            if server not in servers:
                stop.set()
        self._running = [(server, stop) for server, stop in self._running if not stop.is_set()]
        known = [server for server, _ in self._running]
        self._running += [(server, self._start(server)) for server in servers if server not in known]

    def take(self) -> list[ServerReading]:
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def _start(self, server: Server) -> threading.Event:
        stop = threading.Event()
        threading.Thread(target=self._scrape, args=[server, stop], name="scraper", daemon=True).start()
        return stop

    def _scrape(self, server: Server, stop: threading.Event) -> None:
        reader, pace = Reader(server, self._open_source(server)), Pace()
        while not stop.is_set():
            start_s, demand = time.monotonic(), self._demands.get(server.url, Demand())
            reading = reader.read(start_s, demand)
            wait_s = pace.wait_s(time.monotonic() - start_s, demand.urgent)
            if not stop.is_set():
                self._readings.append(replace(reading, wait_s=wait_s))
            # Each scrape starts `LEAD_S` before a multiple of `SCRAPE_S` on the wall clock. The GPUs' slow
            # polls fall on those multiples, so the reading is in time for the same cycle of the loop.
            stop.wait(wait_s - (time.time() + LEAD_S) % SCRAPE_S)
