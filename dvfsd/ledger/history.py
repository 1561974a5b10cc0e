"""Keeping history on a thread of its own, so that no fault of the disk can reach the loop."""

import itertools
import logging
import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from dvfsd.config.schema import Config
from dvfsd.errors import DvfsdError
from dvfsd.ledger import formats, store
from dvfsd.ledger.ledger import Entry

# Half of the minute that a crash may lose, which leaves time for a slow disk.
FLUSH_S = 30.0
# Entries wait in memory while the disk fails. This many is some hours of a busy node, and about 10 MiB.
MAX_UNWRITTEN = 20_000
DAY_S = 86400

log = logging.getLogger(__name__)


def history_path(config: Config, *, simulated: bool) -> Path:
    """Where this process keeps history. Simulated figures never share a file with measured ones."""
    directory = config.state_dir
    if directory == Config().state_dir and (simulated or os.geteuid() != 0):
        directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "dvfsd"
    return directory / ("history-simulated.sqlite" if simulated else "history.sqlite")


def system_history_path(config: Config) -> Path:
    """Where the daemon that runs as root keeps history."""
    return config.state_dir / "history.sqlite"


class History:
    def __init__(self, path: Path, days: int) -> None:
        self.problem = ""
        self._path = path
        self._retention_s = days * DAY_S
        self._unwritten: deque[Entry] = deque(maxlen=MAX_UNWRITTEN)
        self._submitted: deque[Entry] = deque(maxlen=MAX_UNWRITTEN)
        self._wake = threading.Event()
        self._closing = False
        self._tended_s = -math.inf
        self._wall_offset_s = time.time() - time.monotonic()
        self._thread = threading.Thread(target=self._work, name="history", daemon=True)
        self._thread.start()

    def submit(self, entries: Iterable[Entry]) -> None:
        self._submitted.extend(entries)
        self._wake.set()

    def close(self, timeout_s: float = 2.0) -> None:
        """Write what was submitted, waiting no longer than this for a disk that hangs."""
        self._closing = True
        self._wake.set()
        self._thread.join(timeout_s)

    def _work(self) -> None:
        self._flush()
        last = False
        while not last:
            self._wake.wait()
            self._wake.clear()
            last = self._closing
            self._flush()

    def _flush(self) -> None:
        while self._submitted:
            self._unwritten.append(self._submitted.popleft())
        try:
            self._write_past_damage()
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self._tell(f"cannot write {self._path}: {cause}. {_fix(error)}")
        except DvfsdError as error:
            self._tell(str(error))
        except Exception as error:  # A thread that died here would leave history looking well.
            self._tell(f"cannot write {self._path}: {error!r}. Please report this as a bug.")
        else:
            self._tell("")

    def _write_past_damage(self) -> None:
        try:
            self._write()
        except (sqlite3.Error, formats.DamagedError) as error:
            if not store.is_damage(error):
                raise
            kept = _set_aside(self._path)
            log.warning(
                "%s is damaged (%s); it is kept as %s, and history starts afresh",
                self._path,
                error,
                kept.name,
            )
            self._write()

    def _write(self) -> None:
        _create_readable(self._path)
        # Opening the file each time follows a directory that was removed, remounted or repaired.
        with closing(sqlite3.connect(self._path)) as connection:
            formats.migrate(connection, self._path)
            if time.monotonic() - self._tended_s >= DAY_S:
                store.check_pages(connection)
                self._tended_s = time.monotonic()
                # A wall clock that is years ahead, from the boot or after a step, must erase nothing.
                now_wall_s = min(
                    time.time(), time.monotonic() + self._wall_offset_s, store.latest_wall_s(connection)
                )
                store.prune(connection, now_wall_s - self._retention_s)
            store.add(connection, self._unwritten)
            self._unwritten.clear()

    def _tell(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.warning("history is not being kept: %s", problem)
        elif self.problem and not problem:
            log.info("history is being kept again")
        self.problem = problem


def _fix(error: Exception) -> str:
    if str(error) == "database is locked":
        return "Close the program that has it open."
    return "Free some space, or set a writable `state_dir`."


def _create_readable(path: Path) -> None:
    """Users ask `report --job` about their own jobs, whatever the daemon's umask is."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    if not path.exists():
        path.touch()
        path.chmod(0o644)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
