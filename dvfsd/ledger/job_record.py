"""The epilog's account of one job on one node, and the file that keeps one such record on each line.

The epilog is the script that Slurm runs on each node when a job ends. The baseline is the energy that the job
would have used at full speed, and delay is the time that lower clocks added. A job's budget for delay is a
share of either its GPUs' busy time or its whole run time.
"""

import fcntl
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from dvfsd.base.access import create_private
from dvfsd.base.errors import DvfsdError
from dvfsd.base.mounts import require_mounted
from dvfsd.base.paths import draft_of
from dvfsd.jobs.records import Run
from dvfsd.ledger.records import JobSnapshot, Totals

FORMAT = 1
FILE_NAME = "jobs.jsonl"
LOCK_NAME = ".jobs.lock"


class _Dated(msgspec.Struct):
    format: int
    end_time: float


def job_record(
    job_id: str,
    job: JobSnapshot | None,
    *,
    node: str,
    node_count: int | None,
    end_wall_s: float,
    simulated: bool,
    partial: bool,
    account: str | None = None,
    partition: str | None = None,
    run: Run | None = None,
) -> dict[str, object]:
    """Build the record. It is `partial` if the daemon may have missed the start of the job.

    Joules and seconds add up across a job's nodes, but the slowdown ratio is this node's alone.
    """
    totals = job.totals if job else Totals()
    slowdown, (low_j, high_j) = totals.slowdown_in(totals.slowdown_of).ranged(), totals.saved_ends_j
    return {
        "format": FORMAT,
        "job_id": job_id,
        "node": node,
        "node_count": node_count,
        "account": account,
        "partition": partition,
        "cluster": (run and run.cluster) or None,
        "start_time": run and run.start_wall_s,
        "end_time": round(end_wall_s),
        "gpus": job.uuids if job else (),
        "simulated": simulated,
        "partial": partial,
        "gpu_seconds": totals.seconds,
        "energy_joules": totals.energy_j,
        "baseline_energy_joules": totals.baseline_j,
        "energy_saved_joules": totals.saved_j,
        "busy_seconds": totals.busy_s,
        "delay_seconds": totals.delay_s,
        "slowdown_ratio": totals.slowdown,
        # A job that did no work has no sums to show whether its budget was of busy time or run time.
        "slowdown_of": (job.slowdown_of if job and not totals.busy_s else totals.slowdown_of).value,
        # These four cover only the work whose budget was of run time. Hidden delay overlapped the host's
        # work, and so added no run time.
        "run_time_seconds": totals.run_s,
        "run_time_delay_seconds": totals.run_delay_s,
        "run_time_busy_seconds": totals.run_busy_s,
        "hidden_delay_seconds": totals.hidden_delay_s,
        # The ranges in which the counters leave the slowdown and the saving open.
        "slowdown_low_ratio": slowdown.low if slowdown else totals.slowdown,
        "slowdown_high_ratio": slowdown.high if slowdown else totals.slowdown,
        "energy_saved_low_joules": low_j,
        "energy_saved_high_joules": high_j,
    }


def append_record(record: Mapping[str, object], state_dir: Path) -> None:
    """Add a whole line, or leave the file as it was."""
    file, line = state_dir / FILE_NAME, msgspec.json.encode(record) + b"\n"
    require_mounted(file)
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        with _locked(state_dir), create_private(file).open("a+b", buffering=0) as stream:
            size = stream.seek(0, os.SEEK_END)
            if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line  # A crash has torn the last line.
            try:
                while line:
                    line = line[stream.write(line) :]
            except OSError:
                stream.truncate(size)
                raise
    except OSError as error:
        raise DvfsdError(
            f"cannot add the job's record to {file}: {error.strerror}. Check state_dir."
        ) from error


def prune_records(state_dir: Path, before_wall_s: float) -> int:
    """Drop the records of jobs that ended before then, and return how many those were."""
    file = state_dir / FILE_NAME
    if not file.exists():
        return 0
    try:
        with _locked(state_dir), file.open("rb") as lines:
            if count := sum(end_wall_s < before_wall_s for end_wall_s, _ in _dated(lines)):
                lines.seek(0)
                _rewrite(file, (line for end_wall_s, line in _dated(lines) if end_wall_s >= before_wall_s))
            return count
    except OSError as error:
        raise DvfsdError(f"cannot prune {file}: {error.strerror}. Check state_dir.") from error


def _dated(lines: Iterable[bytes]) -> Iterator[tuple[float, bytes]]:
    """Pair each line with its job's end time.

    A torn line gets the time of the record before it. A record of a newer format gets infinity, so that it is
    never pruned.
    """
    end_wall_s = math.inf
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            record = msgspec.json.decode(line, type=_Dated)
            end_wall_s = record.end_time if record.format <= FORMAT else math.inf
        yield end_wall_s, line


def _rewrite(file: Path, lines: Iterable[bytes]) -> None:
    """Replace the file atomically, so that no reader sees half of it."""
    draft = draft_of(file)
    try:
        with create_private(draft).open("wb") as stream:
            stream.writelines(lines)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
    """Epilogs and the daemon take turns. The lock is a private file, so that no user can hold it."""
    with os.fdopen(os.open(state_dir / LOCK_NAME, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
