"""Where log lines go and how they look."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

from dvfsd.text import printable

_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _OneLine(logging.Formatter):
    """journald stamps the time itself, and reads a line's priority from its first three characters."""

    def __init__(self, *, journald: bool) -> None:
        super().__init__()
        self._journald = journald

    def format(self, record: logging.LogRecord) -> str:
        message = printable(record.getMessage())
        if self._journald:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 3)}>{message}"
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{message}"


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Lines are written by a thread of their own, so that a full pipe blocks neither loop nor worker."""
    stderr = os.fstat(sys.stderr.fileno())
    output = logging.StreamHandler()
    output.setFormatter(
        _OneLine(journald=os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}")
    )
    lines: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.getLogger().addHandler(QueueHandler(lines))
    logging.getLogger("dvfsd").setLevel(logging.INFO)
    listener = QueueListener(lines, output)
    listener.start()
    try:
        yield
    finally:
        listener.stop()
