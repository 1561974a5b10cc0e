"""Waiting a limited time for calls to the driver, which have no timeout of their own.

`concurrent.futures` cannot do this, since it waits at exit for a thread that may hang for ever.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dvfsd.base.errors import DvfsdError, reportable

T = TypeVar("T")


def each_in_time(calls: Sequence[Callable[[], T]], limit_s: float) -> list[T | DvfsdError]:
    """Make all the calls at once, and return the result or the error of each.

    Each runs on a thread of its own, which is left behind if it has not returned within the limit.
    """
    hung = DvfsdError(f"the driver did not answer in {limit_s:g} s. Look for an Xid in `dmesg`.")
    outcomes: list[T | DvfsdError] = [hung] * len(calls)

    def attempt(position: int) -> None:
        try:
            outcomes[position] = calls[position]()
        except Exception as error:
            outcomes[position] = reportable(error)

    threads = [threading.Thread(target=attempt, args=[each], daemon=True) for each in range(len(calls))]
    for thread in threads:
        thread.start()
    join_all(threads, limit_s)
    # This is a copy, since a call that returns late still writes to the list.
    return outcomes.copy()


def join_all(threads: Iterable[threading.Thread], limit_s: float) -> None:
    deadline_s = time.monotonic() + limit_s
    for thread in threads:
        thread.join(deadline_s - time.monotonic())
