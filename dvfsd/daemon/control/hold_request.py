"""Checking a request to hold GPUs at full speed, and turning it into holds.

The daemon uses this, and so does a command that finds no daemon to ask.
"""

import time
from collections.abc import Sequence

from dvfsd.base.errors import InputError
from dvfsd.daemon.control.protocol import HoldRequest
from dvfsd.engine.holds import Hold, start_tick_of

MAX_HOLD_DAYS = 365  # A longer hold is taken for a wrong unit. A hold with no duration lasts for ever.
MAX_REASON_CHARS = 200  # A reason is limited to this length, since each GPU's line of the status repeats it.


def check_hold(request: HoldRequest) -> None:
    if sum(map(bool, (request.gpus, request.job_id, request.detach))) > 1:
        raise InputError("a hold covers some GPUs, or a job, or with --detach the whole node. Give only one.")
    if request.for_s is not None and not 0 < request.for_s <= MAX_HOLD_DAYS * 86400:
        raise InputError(f"a timed hold must last longer than 0 s, and {MAX_HOLD_DAYS} days at most.")
    if len(request.reason) > MAX_REASON_CHARS:
        raise InputError(f"a reason may have {MAX_REASON_CHARS} characters at most.")


def holds_of(request: HoldRequest, gpus: Sequence[str], owner_pid: int | None) -> tuple[Hold, ...]:
    until_s = None if request.for_s is None else time.monotonic() + request.for_s
    start_tick = start_tick_of(owner_pid)
    return tuple(
        Hold(
            gpu, request.job_id, request.reason, until_s, request.detach, owner_pid, request.lend, start_tick
        )
        for gpu in gpus or (None,)
    )
