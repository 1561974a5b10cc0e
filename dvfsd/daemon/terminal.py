"""Noticing that the terminal of a daemon started by hand has gone.

SIGHUP cannot say so, since it also asks for a reload, and a job in the background may get none.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from dvfsd.jobs.identify import read_stat

CHECK_S = 1.0


class Terminal:
    """Watches this process and its ancestors for the loss of their controlling terminal.

    Ancestors count, since `sudo` gives its command a second terminal, which can outlive the person's.
    """

    def __init__(self) -> None:
        self._attached = {pid for pid, attached in _ancestry() if attached}
        self._due_s = 0.0

    def has_gone(self, now_s: float) -> bool:
        # After `setsid` there is no terminal to lose.
        if os.getpid() not in self._attached or now_s < self._due_s:
            return False
        self._due_s = now_s + CHECK_S
        return any(pid in self._attached and not attached for pid, attached in _ancestry())


def _ancestry() -> Iterator[tuple[int, bool]]:
    """This process and its ancestors, each with whether it has a controlling terminal."""
    pid = os.getpid()
    with suppress(OSError):  # An ancestor has ended, or is hidden.
        while pid:
            stat = read_stat(pid)
            yield pid, stat.has_terminal
            pid = stat.parent_pid
