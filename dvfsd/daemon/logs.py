"""Where log lines go and how they look."""

import atexit
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue

from dvfsd.base.text import printable

log = logging.getLogger(__name__)

MAX_UNWRITTEN = 2000  # This many lines, which is hours of the log, are kept for a reader who has paused.
DRAIN_S = 0.4  # How long a stop waits for that reader, once for the log and once for any last error.
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _OneLine(logging.Formatter):
    """journald stamps the time itself, and reads a line's priority from its first three characters."""

    def __init__(self, *, journald: bool) -> None:
        super().__init__()
        self._journald = journald

    def format(self, record: logging.LogRecord) -> str:
        message = printable(super().format(record))
        if self._journald:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 3)}>{message}"
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{message}"


class _Spool(io.TextIOBase):
    """A stream that a thread of its own writes out, so that a reader who stops holds nobody up.

    `logging.QueueHandler` would cover only log records, and not tracebacks or the last error message.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._texts: Queue[str] = Queue(MAX_UNWRITTEN)
        self._dropped = 0
        threading.Thread(target=self._write_out, name="log", daemon=True).start()

    def write(self, text: str) -> int:
        try:
            self._texts.put_nowait(text)
        except Full:
            self._dropped += 1
        return len(text)

    def drain(self) -> None:
        deadline_s = time.monotonic() + DRAIN_S
        while self._texts.unfinished_tasks and time.monotonic() < deadline_s:
            time.sleep(DRAIN_S / 100)

    def _write_out(self) -> None:
        while True:
            data = self._texts.get().encode(errors="backslashreplace")
            with suppress(OSError):  # The reader has gone, or its disk is full.
                while data:
                    data = data[os.write(self._descriptor, data) :]
            if self._dropped and self._texts.empty():
                dropped, self._dropped = self._dropped, 0
                log.warning("%d lines of this log were lost, since nothing was reading it", dropped)
            self._texts.task_done()


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Standard error stays spooled until the process ends, since a last error message could block too."""
    descriptor = sys.stderr.fileno()
    stderr = os.fstat(descriptor)
    sys.stderr = spool = _Spool(descriptor)
    atexit.register(spool.drain)
    output = logging.StreamHandler()
    output.setFormatter(
        _OneLine(journald=os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}")
    )
    logging.getLogger().addHandler(output)
    logging.getLogger("dvfsd").setLevel(logging.INFO)
    yield
    spool.drain()  # The daemon may restart by `exec`, which runs no exit handlers.
