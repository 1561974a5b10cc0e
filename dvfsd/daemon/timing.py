"""The daemon's clocks, and a way to sleep that no step of the wall clock can lengthen."""

import ctypes
import math
import os
import select
import time
import weakref

from dvfsd.base.instant import Instant

# The kernel is asked this often whether the wall clock is synchronised. It drifts by milliseconds in that
# time, which is too little to put a job's nodes out of step.
SYNC_CHECK_S = 60.0
_TIME_ERROR = 5  # What adjtimex(2) returns while the kernel holds the clock to be unsynchronised.
_TIMEX_BYTES = 256  # Room for a struct timex. All zeros ask for no change.


def next_tick_s(now_s: float, poll_s: float, wall_ahead_s: float = 0.0) -> float:
    """The monotonic time of the next poll. `wall_ahead_s` is the wall clock minus the monotonic one.

    Every worker polls at the same moments, so that the loop wakes once for all of them. They are moments of
    the wall clock, so that the nodes of a job see the same work and agree on a cap.
    """
    phase_s = wall_ahead_s % poll_s
    return (math.floor((now_s + phase_s) / poll_s) + 1) * poll_s - phase_s


def suspended_s() -> float:
    """How long the node has been suspended since its boot, which the monotonic clock does not count."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class Bell:
    """Lets any thread wake one sleeping thread.

    It is an eventfd, since before Python 3.11 the timeouts of `threading` run on the wall clock.
    """

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        # It is not closed at exit, when a daemon thread may still be using it.
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def ring(self) -> None:
        """Safe from any thread, and from a signal handler."""
        os.eventfd_write(self._descriptor, 1)

    def wait(self, timeout_s: float) -> None:
        if self._poll.poll(max(timeout_s, 0.0) * 1000):
            os.eventfd_read(self._descriptor)


class Clock:
    def __init__(self) -> None:
        self._adjtimex = ctypes.CDLL(None).adjtimex
        self._synchronised = True
        self._check_due_s = -math.inf

    def now(self) -> Instant:
        now_s = time.monotonic()
        if now_s >= self._check_due_s:
            self._synchronised = self._adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) != _TIME_ERROR
            self._check_due_s = now_s + SYNC_CHECK_S
        return Instant(now_s, time.time(), self._synchronised)
