"""The epilog's account of one job on one node."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from dvfsd.errors import DvfsdError
from dvfsd.records import JobSnapshot, Totals

FORMAT = 1
FILE_NAME = "jobs.jsonl"


def job_record(
    job_id: str,
    job: JobSnapshot | None,
    *,
    node: str,
    node_count: int | None,
    end_wall_s: float,
    simulated: bool,
    partial: bool,
) -> dict[str, object]:
    """Joules and seconds add up across a job's nodes. The ratio is this node's alone."""
    totals = job.totals if job else Totals()
    return {
        "format": FORMAT,
        "job_id": job_id,
        "node": node,
        "node_count": node_count,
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
    }


def append_record(record: Mapping[str, object], state_dir: Path) -> None:
    """One write in append mode, so that the epilogs of jobs that end together do not mix their lines."""
    file = state_dir / FILE_NAME
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(msgspec.json.encode(record) + b"\n")
    except OSError as error:
        raise DvfsdError(
            f"cannot add the job's record to {file}: {error.strerror}. Check state_dir."
        ) from error
