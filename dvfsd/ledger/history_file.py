"""One history file: writing it, pruning it, and setting it aside when it is damaged.

The history is an SQLite file of hourly sums of energy. Its losses count what was written and is now gone.
"""

import itertools
import logging
import math
import operator
import os
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

from dvfsd.base import access
from dvfsd.base.errors import DvfsdError
from dvfsd.base.mounts import require_mounted
from dvfsd.jobs.records import Job, Run
from dvfsd.ledger import formats, job_record, store
from dvfsd.ledger.entries import Entry
from dvfsd.ledger.records import HistoryLosses, JobSnapshot

# The byte at this offset in SQLite's file header says how the file may be written. A value above the maximum
# is damage.
WRITE_VERSION_OFFSET = 18
MAX_WRITE_VERSION = 2

log = logging.getLogger(__name__)


class HistoryFile:
    """A history file. Each method waits for the disk, and may raise a DvfsdError with the cause and fix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.losses = HistoryLosses()
        # The energy that this process has written for each hour.
        self._written_j: defaultdict[int, float] = defaultdict(float)
        self._left = (0, 0.0)  # What `_mark` gave after the last write.

    def add(self, entries: Collection[Entry], *, check: bool) -> None:
        """Add all of the entries or none. With `check`, permissions and every page are checked first."""
        with self._explaining():
            if check:
                self._restrict()
            try:
                self._add(entries, check)
            except (sqlite3.Error, formats.DamagedError) as error:
                if not (store.is_damage(error) or _header_forbids_writes(error, self.path)):
                    raise
                kept = _set_aside(self.path).name
                log.warning(
                    "%s is damaged (%s); it is kept as %s, and history starts afresh", self.path, error, kept
                )
                self._add(entries, check=False)

    def job(self, job: Job, run: Run | None, now_wall_s: float) -> JobSnapshot | None:
        with self._explaining(), self._open() as connection:
            return store.job_sums(connection, job, run, now_wall_s)

    def prune(self, days: int, now_wall_s: float) -> None:
        """Drop what is older than this from the history, and from the jobs' records beside it."""
        with self._explaining(), self._open() as connection:
            if (before_wall_s := store.expiry_wall_s(connection, days, now_wall_s)) is None:
                return
            pruned_j = store.prune(connection, before_wall_s)
        self.losses += HistoryLosses(pruned_j=pruned_j)
        for hour in [hour for hour in self._written_j if hour < before_wall_s]:
            del self._written_j[hour]
        before = f"{datetime.fromtimestamp(before_wall_s, timezone.utc):%Y-%m-%d %H:%M} UTC"
        log.info("pruned %.0f J of history from before %s, as history_days is %d", pruned_j, before, days)
        try:
            if count := job_record.prune_records(self.path.parent, before_wall_s):
                log.info("pruned the records of %d jobs that ended before %s", count, before)
        except DvfsdError as error:  # History is being kept all the same, and tomorrow's pruning tries again.
            log.warning("%s", error)

    def _restrict(self) -> None:
        """Make the history and the jobs' records private, since earlier releases left them open to all.

        The patterns also cover damaged and rotated files.
        """
        for name in (self.path.name, job_record.FILE_NAME):
            access.restrict(*filter(Path.is_file, self.path.parent.glob(f"{name}*")))

    def _add(self, entries: Collection[Entry], check: bool) -> None:
        with self._open(check=check) as connection:
            store.add(connection, entries)
            for entry in entries:
                self._written_j[entry.hour_wall_s] += entry.totals.energy_j
            with suppress(OSError, sqlite3.Error):  # The entries are in, and must not be added again.
                self._left = self._mark(connection)

    def _mark(self, connection: sqlite3.Connection) -> tuple[int, float]:
        """What tells this file from another: its inode, and its energy for the last hour that was written."""
        return self.path.stat().st_ino, store.energy_in(connection, max(self._written_j, default=0))

    def _is_another(self, connection: sqlite3.Connection) -> bool:
        """Whether this is not the file that was last written, as when a mount has covered that one.

        Both parts of the mark must differ, since a copy differs only in inode, and an edit only in energy.
        """
        return all(map(operator.ne, self._mark(connection), self._left))

    @contextmanager
    def _open(self, *, check: bool = False) -> Iterator[sqlite3.Connection]:
        """Open the file, creating or migrating it if need be, and note the loss if it has been replaced.

        It is opened afresh each time, so as to follow a directory that was removed, remounted or repaired.
        """
        require_mounted(self.path)
        _create(self.path)
        with closing(sqlite3.connect(self.path)) as connection:
            connection.text_factory = store.lenient_text
            version = formats.format_of(connection, self.path)
            if self._written_j and (version == formats.EMPTY or self._is_another(connection)):
                lost_j = math.fsum(self._written_j.values())
                log.error("%s is gone or replaced, with the %.0f J that this daemon added", self.path, lost_j)
                self.losses += HistoryLosses(lost_j=lost_j)
                self._written_j.clear()
            if check:
                store.check_pages(connection)
            if version != formats.FORMAT:
                formats.migrate(connection, self.path)
            yield connection

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error)
            fix = "Free some space, or move `state_dir`. For the service, then run `dvfsd install-service`."
            if cause == "database is locked":
                fix = "Close the program that has it open."
            raise DvfsdError(f"cannot write {self.path}: {cause}. {fix}") from error


def _create(path: Path) -> None:
    """Create the folder and the private file, if they are missing.

    Whatever the daemon's umask is, the folder is open to all, since it also holds profiles.
    """
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    if not path.exists():
        access.create_private(path)


def _header_forbids_writes(error: Exception, path: Path) -> bool:
    """Whether a write failed because of damage to the file's header.

    SQLite reports this damage as it does a read-only disk, and its integrity check passes the file.
    """
    if str(error) != "attempt to write a readonly database":
        return False
    with path.open("rb") as file:
        return any(byte > MAX_WRITE_VERSION for byte in os.pread(file.fileno(), 1, WRITE_VERSION_OFFSET))


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
