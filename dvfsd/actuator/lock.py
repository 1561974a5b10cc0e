"""Locks that the kernel lets go of when their process dies, however it dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import is_still, make_own_dir
from dvfsd.base.text import printable


class AlreadyRunning(DvfsdError):
    pass


def try_lock(path: Path) -> BinaryIO | None:
    """Lock a file until the result is closed, or return None if someone else has it.

    A full or read-only directory must not stand in the way of a restore. So the file is opened only for
    reading, and one that cannot even be created counts as free, since nobody can have locked it.
    """
    try:
        # The mode is 0600, since anyone who could open the file could lock it and so block dvfsd.
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb", buffering=0)
    except OSError:
        if os.path.lexists(path):
            raise
        return Path(os.devnull).open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def still_locks(file: BinaryIO, path: Path) -> bool:
    """Whether the locked file is still at this path, since a lock on a deleted file keeps nobody out."""
    return is_still(path, os.fstat(file.fileno()))


class InstanceLock:
    """Makes this the only daemon that uses a directory."""

    def __init__(self, runtime_dir: Path) -> None:
        self._path = runtime_dir / "lock"
        self._file: BinaryIO | None = None

    def take(self) -> bool:
        """Take the lock, or take it again if its file is gone. Returns False if there was no need."""
        path = self._path
        if self._file and still_locks(self._file, path):
            return False
        self.close()
        make_own_dir(path.parent)
        try:
            self._file = try_lock(path)
        except OSError as error:
            raise DvfsdError(f"cannot open {path}: {error.strerror}. Make {path.parent} writable.") from error
        if self._file is None:
            pid = printable(path.read_text(errors="replace")) or "unknown"
            raise AlreadyRunning(
                f"dvfsd is already running (pid {pid}). Stop it first, or use `dvfsd hold` for full speed."
            )
        with suppress(OSError), path.open("r+") as file:  # The pid only serves the message above.
            file.truncate()
            file.write(str(os.getpid()))
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


@contextmanager
def instance_lock(runtime_dir: Path) -> Iterator[InstanceLock]:
    with closing(InstanceLock(runtime_dir)) as lock:
        lock.take()
        yield lock
