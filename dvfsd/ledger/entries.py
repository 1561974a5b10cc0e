"""What the ledger hands to history, and where it waits to be written.

The ledger keeps the daemon's running sums of energy, and history is their file on disk. A setting is the
clock cap and power limit on a GPU, and its cause is a fixed word for why it was chosen.
"""

import math
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import add

from msgspec import Struct
from msgspec.structs import astuple, replace

from dvfsd.config.records import WorkClass
from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import FULL_SPEED, Card, Setting
from dvfsd.jobs.records import Job, Run
from dvfsd.ledger.records import Answers, HistoryLosses, Totals, joined

MAX_WITH_CAPS = 10_000  # Once this many entries wait, new ones lose their cap and cause, so that they merge.
MAX_WITH_JOBS = 20_000  # Once this many entries wait, new ones lose their job as well.
# Once this many entries wait, which is some 35 MiB, new ones are dropped and their energy counts as lost.
# Entries without caps or jobs come to about a hundred an hour, so that takes days.
MAX_ENTRIES = 30_000
MERGED = "merged"  # The cause of an entry whose setting and cause were given up.


class Entry(Struct, frozen=True):
    """The totals for those parts of one GPU's hour that had the same class, job, setting and cause."""

    hour_wall_s: int
    card: Card
    work_class: WorkClass
    job: Job | None  # None if there was no process, or its job could not be identified.
    setting: Setting
    cause: str
    reason: str  # One of the sentences given for this cause.
    source: BaselineSource
    host_w: float
    slowdown_budget: float  # A share of busy time or of run time. The totals keep the two apart.
    totals: Totals
    job_labels: Mapping[str, str] = {}
    run: Run | None = None  # None unless a prolog announced the job.
    servers: Mapping[str, Answers] = {}  # The inference servers on the GPU, by name.
    keeps_pace: bool = False  # If so, the delay did not lengthen the run, and so cost the host no energy.


_Entries = dict[tuple[object, ...], Entry]


class Backlog:
    """Entries that are not written yet, in bounded memory. Safe from any thread, and never waits for I/O."""

    def __init__(self) -> None:
        self.losses = HistoryLosses()
        self._waiting: _Entries = {}
        self._being_written: dict[int, _Entries] = {}  # By the thread that has them.
        self._lock = threading.Lock()

    @property
    def unwritten_j(self) -> float:
        with self._lock:
            batches = (self._waiting, *self._being_written.values())
            return math.fsum(entry.totals.energy_j for batch in batches for entry in batch.values())

    def add(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                self._add(entry)

    def take(self) -> list[Entry]:
        with self._lock:
            taken, self._waiting = self._waiting, {}
        return list(taken.values())

    @contextmanager
    def writing(self) -> Iterator[Collection[Entry]]:
        """Take the entries, and put them back if the block raises."""
        thread = threading.get_ident()
        with self._lock:
            taken, self._waiting = self._waiting, {}
            self._being_written[thread] = taken
        written = False
        try:
            yield taken.values()
            written = True
        finally:
            with self._lock:
                del self._being_written[thread]
                if not written:
                    newer, self._waiting = self._waiting, taken
                    for entry in newer.values():
                        self._add(entry)

    def _add(self, entry: Entry) -> None:
        """Keep the entry with as much detail as there is room for: all, no cap, or neither cap nor job."""
        if self._fit(entry, MAX_WITH_CAPS):
            return
        coarse = replace(entry, setting=FULL_SPEED, cause=MERGED, reason="")
        if not self._fit(coarse, MAX_WITH_JOBS):
            coarse = replace(coarse, job=None, job_labels={}, run=None)
            if not self._fit(coarse, MAX_ENTRIES):
                self.losses += HistoryLosses(lost_j=entry.totals.energy_j)
                return
        # History keeps caps and causes only for jobs, so an entry with no job has lost nothing.
        if entry.job is not None and coarse != entry:
            self.losses += HistoryLosses(merged_entries=1)

    def _fit(self, entry: Entry, limit: int) -> bool:
        """Add it to an entry of its kind, or else keep it if fewer than `limit` are waiting."""
        key = (
            entry.hour_wall_s,
            entry.card.uuid,
            entry.work_class,
            entry.job,
            entry.run,
            entry.setting,
            entry.cause,
            entry.source,
            entry.host_w,
            entry.slowdown_budget,
            tuple(entry.servers),
            entry.keeps_pace,
        )
        if (earlier := self._waiting.get(key)) is not None:
            totals = Totals(*map(add, astuple(earlier.totals), astuple(entry.totals)))
            labels, servers = entry.job_labels or earlier.job_labels, joined(earlier.servers, entry.servers)
            entry = replace(entry, totals=totals, job_labels=labels, servers=servers)
        elif len(self._waiting) >= limit:
            return False
        self._waiting[key] = entry
        return True
