"""A thread for each server, so that a slow one delays neither the loop nor another server."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence, Set

from dvfsd.records import Server, ServerReading
from dvfsd.servers.reader import LEAD_S, SCRAPE_S, SLOW_SCRAPE_S, Reader, Source

MAX_UNTAKEN = 1024  # The loop takes readings several times a second, unless it has stalled.


class Scrapers:
    """The loop calls every method, and none of them waits."""

    def __init__(self, open_source: Callable[[Server], Source]) -> None:
        self._urgent_urls: Set[str] = frozenset()
        self._open_source = open_source
        self._running: list[tuple[Server, threading.Event]] = []  # Each with the event that stops it.
        self._readings: deque[ServerReading] = deque(maxlen=MAX_UNTAKEN)

    def follow(self, servers: Sequence[Server], urgent_urls: Set[str]) -> None:
        """Scrape these servers from now on, and no others. Only the urgent ones are scraped often."""
        self._urgent_urls = urgent_urls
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
        reader = Reader(server, self._open_source(server))
        while not stop.is_set():
            reading = reader.read(time.monotonic())
            if not stop.is_set():
                self._readings.append(reading)
            interval_s = SCRAPE_S if server.url in self._urgent_urls else SLOW_SCRAPE_S
            time.sleep(interval_s - (time.time() + LEAD_S) % interval_s)
