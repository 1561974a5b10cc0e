"""Keeping history on a thread of its own, so that no fault of the disk can reach the loop.

The history is an SQLite file of hourly sums. The daemon's control loop submits entries, which wait in a
backlog in memory until the writer's thread has stored them.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from dvfsd.base.errors import DvfsdError
from dvfsd.config.schema import Config
from dvfsd.jobs.records import Job, Run
from dvfsd.ledger.entries import Backlog, Entry
from dvfsd.ledger.history_file import HistoryFile
from dvfsd.ledger.records import HistoryLosses, JobSnapshot

# The daemon submits entries this often. A crash may lose a minute, and half of that is left for a slow disk.
FLUSH_S = 30.0
HUNG_S = 120.0  # A write that takes this long has hung. Migrating and checking a year's file takes seconds.

log = logging.getLogger(__name__)


def history_path(config: Config, *, simulated: bool) -> Path:
    """Where this process keeps history. Simulated figures never share a file with measured ones."""
    directory = config.state_dir
    # The default state_dir belongs to the system's service, and only root can write there. A simulation, or a
    # daemon that is not root, uses the user's own state directory instead, unless another is configured.
    if directory == Config().state_dir and (simulated or os.geteuid() != 0):
        directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "dvfsd"
    return directory / ("history-simulated.sqlite" if simulated else "history.sqlite")


def system_history_path(config: Config) -> Path:
    """Where the daemon that runs as root keeps history."""
    return config.state_dir / "history.sqlite"


class _JobQuery(NamedTuple):
    job: Job
    run: Run | None
    answer: SimpleQueue[JobSnapshot | None]


class History:
    """Every joule that is submitted is written, or waits in the backlog, or is counted and logged as lost."""

    def __init__(self, path: Path, days: int) -> None:
        self._backlog = Backlog()
        self._writers = [_Writer(HistoryFile(path), days, self._backlog)]  # The last is the one in use.

    @property
    def problem(self) -> str:
        return self._writers[-1].problem

    @property
    def losses(self) -> HistoryLosses:
        return sum((writer.file.losses for writer in self._writers), self._backlog.losses)

    def submit(self, entries: Iterable[Entry]) -> None:
        self._backlog.add(entries)
        self._writers[-1].wake()

    def job(self, job: Job, run: Run | None, timeout_s: float) -> JobSnapshot | None:
        """One run's sums, with all that has been submitted. None if there are none, or the disk fails."""
        query, writer = _JobQuery(job, run, SimpleQueue()), self._writers[-1]
        writer.ask(query)
        with suppress(Empty):
            return query.answer.get(timeout=timeout_s)
        return None

    def prune(self) -> None:
        """Have the file checked for damage and pruned, as it is at the start."""
        self._writers[-1].prune()

    def follow(self, path: Path, days: int) -> None:
        """Take up new settings. What waits to be written goes to the new place."""
        writer = self._writers[-1]
        if path != writer.file.path:
            # The new file gets a new thread, since the old thread may hang on the disk that is being left.
            writer.retire()
            self._writers.append(_Writer(HistoryFile(path), days, self._backlog))
        elif days != writer.days:
            writer.keep(days)

    def close(self, timeout_s: float = 2.0) -> float:
        """Write what waits, for no longer than this. Log and return the energy that is still unwritten."""
        deadline_s = time.monotonic() + timeout_s
        *earlier, writer = self._writers
        for each in earlier:  # What these fail to write comes back to the backlog.
            each.thread.join(timeout_s / 2 / len(earlier))
        writer.finish()
        writer.thread.join(max(deadline_s - time.monotonic(), 0.0))
        if unwritten_j := self._backlog.unwritten_j:
            why = self.problem or f"{writer.file.path} is locked by another program, or its disk is slow."
            log.error("%.0f J of history are lost at this stop: %s", unwritten_j, why)
        return unwritten_j


class _Writer:
    """The thread that moves the backlog into one file."""

    def __init__(self, file: HistoryFile, days: int, backlog: Backlog) -> None:
        self.file = file
        self.days = days
        self.thread = threading.Thread(target=self._work, name="history", daemon=True)
        self._backlog = backlog
        self._problem = ""
        self._busy_since_s = math.inf
        self._pruning_due = True
        self._finishing = self._retired = False
        self._queries: SimpleQueue[_JobQuery] = SimpleQueue()
        self._awake = threading.Event()
        self.wake()
        self.thread.start()

    @property
    def problem(self) -> str:
        if time.monotonic() - self._busy_since_s > HUNG_S:
            return f"cannot write {self.file.path}: its disk does not answer. Set another `state_dir`."
        return self._problem

    def wake(self) -> None:
        self._awake.set()

    def prune(self) -> None:
        self._pruning_due = True
        self.wake()

    def ask(self, query: _JobQuery) -> None:
        self._queries.put(query)
        self.wake()

    def keep(self, days: int) -> None:
        self.days = days
        self.prune()

    def finish(self) -> None:
        """End after one more flush."""
        self._finishing = True
        self.wake()

    def retire(self) -> None:
        """End without taking anything more from the backlog."""
        self._retired = True
        self.wake()

    def _work(self) -> None:
        last = False
        while not last:
            self._awake.wait()
            self._awake.clear()
            if self._retired:
                return
            last, self._busy_since_s = self._finishing, time.monotonic()
            # Queries are taken before the flush, so that their answers include all that preceded them.
            queries = [self._queries.get() for _ in range(self._queries.qsize())]
            problem = self._flush()
            for query in queries:
                query.answer.put(None if problem else self._read(query))
            self._busy_since_s = math.inf
            if problem and problem != self._problem:
                log.warning("history is not being kept: %s", problem)
            elif self._problem and not problem:
                log.info("history is being kept again")
            self._problem = problem

    def _read(self, query: _JobQuery) -> JobSnapshot | None:
        try:
            return self.file.job(query.job, query.run, time.time())
        except Exception as error:  # As in a flush, nothing may end this thread.
            log.warning("cannot read job %s from the history: %s", query.job.id, error)
            return None

    def _flush(self) -> str:
        """Write the backlog, and prune the file if that is due.

        Return why that failed, or an empty string.
        """
        pruning, self._pruning_due = self._pruning_due, False
        try:
            with self._backlog.writing() as entries:
                self.file.add(entries, check=pruning)
            if pruning:
                self.file.prune(self.days, time.time())
        except Exception as error:  # A thread that died here would hide the failure.
            self._pruning_due |= pruning
            if isinstance(error, DvfsdError):
                return str(error)
            return f"cannot write {self.file.path}: {error!r}. Please report this as a bug."
        return ""
