"""Running the operator's own command, with a stopwatch."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.gpu.records import Card

STOP_GRACE_S = 5.0  # A command has this long to stop between SIGTERM and SIGKILL.
STDERR = 2

# When the job ended, or None while it runs. It raises if the job failed.
Ended = Callable[[], float | None]
# Runs the job on these cards (on any, given none) and stops what is left of it afterwards.
Launch = Callable[[Sequence[Card]], AbstractContextManager[Ended]]


@contextmanager
def run_command(command: Sequence[str], cards: Sequence[Card]) -> Iterator[Ended]:
    # CUDA numbers GPUs differently from NVML, but it takes UUIDs.
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(card.uuid for card in cards)} if cards else {}
    try:
        # The job's output must stay out of ours, which may be JSON.
        # A session of its own lets us stop the job with all of its children.
        process = subprocess.Popen(
            command, env=os.environ | visible, stdin=subprocess.DEVNULL, stdout=STDERR, start_new_session=True
        )
    except OSError as error:
        raise InputError(
            f"cannot run {command[0]!r}: {error.strerror}. Give the program and its arguments after `--`."
        ) from error
    ended_s: list[float] = []

    def wait() -> None:
        process.wait()
        ended_s.append(time.monotonic())

    def ended() -> float | None:
        if ended_s and (status := process.returncode):
            how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            raise DvfsdError(f"{command[0]!r} {how}. Make it succeed by itself, then try again.")
        return ended_s[0] if ended_s else None

    waiter = threading.Thread(target=wait, name="stopwatch", daemon=True)
    waiter.start()
    try:
        yield ended
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
            waiter.join(STOP_GRACE_S)
            os.killpg(process.pid, signal.SIGKILL)
