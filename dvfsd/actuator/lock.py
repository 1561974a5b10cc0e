"""Locks that the kernel lets go of when their process dies, however it dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dvfsd.errors import DvfsdError
from dvfsd.paths import make_own_dir
from dvfsd.text import printable


class AlreadyRunning(DvfsdError):
    pass


def try_lock(path: Path) -> BinaryIO | None:
    """Lock a file until the result is closed, or return None if someone else has it."""
    # Whoever can open the file can lock it, and so keep dvfsd from starting or restoring.
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextmanager
def instance_lock(runtime_dir: Path) -> Iterator[None]:
    """Be the only daemon that uses this directory."""
    path = make_own_dir(runtime_dir) / "lock"
    try:
        file = try_lock(path)
    except OSError as error:
        raise DvfsdError(f"cannot open {path}: {error.strerror}. Make {runtime_dir} writable.") from error
    if file is None:
        pid = printable(path.read_text(errors="replace")) or "unknown"
        raise AlreadyRunning(
            f"dvfsd is already running (pid {pid}). Stop it first, or use `dvfsd hold` for full speed."
        )
    # The pid only serves the message above, so a full disk must not stand in the way of a restore.
    with file:
        with suppress(OSError):
            file.truncate()
            file.write(str(os.getpid()).encode())
        yield
