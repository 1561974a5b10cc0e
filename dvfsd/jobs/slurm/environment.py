"""Reading a job from the environment of a Slurm prolog or epilog."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm import gres
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.jobs.slurm.comment import directives

SQUEUE_TIMEOUT_S = 15.0  # squeue gets this long, since Slurm itself allows a busy controller 10 s.
SQUEUE_FORMAT = "%A %e %D %q %a"  # The job id, end time, number of nodes, QOS and account.
MAX_LIMIT_S = 364 * 86400  # A longer limit counts as none, since Slurm gives an unlimited job a year.

_NUMBER = re.compile(r"[0-9]{1,12}")


def job_id(environ: Mapping[str, str]) -> str:
    found = environ.get("SLURM_JOB_ID", "")
    if not _NUMBER.fullmatch(found):
        raise InputError("SLURM_JOB_ID is not a job's number. Run this from a Slurm prolog or epilog.")
    return found


def announce(environ: Mapping[str, str], now_wall_s: float) -> Announcement:
    # Slurm passes on whatever bytes were typed, and JSON can hold only text.
    environ = {name: os.fsencode(value).decode(errors="replace") for name, value in environ.items()}
    return Announcement(
        job_id=job_id(environ),
        announced_wall_s=now_wall_s,
        gpus=_gpus(environ),
        sluid=environ.get("SLURM_JOB_SLUID", ""),
        het_job_id=environ.get("SLURM_HET_JOB_ID", ""),
        comment=directives(environ.get("SLURM_JOB_COMMENT", "")),
        partition=environ.get("SLURM_JOB_PARTITION", ""),
        qos=environ.get("SLURM_JOB_QOS", ""),
        account=environ.get("SLURM_JOB_ACCOUNT", ""),
        end_wall_s=_end_wall_s(environ.get("SLURM_JOB_END_TIME", ""), now_wall_s),
        node_count=_number(environ.get("SLURM_JOB_NUM_NODES", "")),
        cluster=environ.get("SLURM_CLUSTER_NAME", ""),
        start_wall_s=_number(environ.get("SLURM_JOB_START_TIME", "")),
    )


def ask_controller(job: Announcement, environ: Mapping[str, str]) -> Announcement:
    """Confirm the time limit, and fill in what older versions of Slurm leave out of a prolog's environment.

    Backfill starts a job with its limit lowered to --time-min, or to a minute, and then puts the limit back.
    The prolog may get the lowered one. squeue never does, since the controller answers nobody in between.
    """
    command = ["squeue", "--noheader", f"--jobs={job.job_id}", f"--format={SQUEUE_FORMAT}"]
    try:
        answer = subprocess.run(
            command,
            env={**environ, "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            timeout=SQUEUE_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise DvfsdError(
            f"cannot ask Slurm about job {job.job_id}: squeue is missing, failed or took too long. "
            "The job and its comment are noted, but its time limit is not confirmed. "
            "Check that squeue is on the prolog's PATH and that slurmctld answers."
        ) from error
    # The number of an array's last task, or of a heterogeneous job's first part, selects its siblings too.
    for line in answer.stdout.decode(errors="replace").splitlines():
        match line.replace("(null)", "").split(" "):
            case [job.job_id, end, nodes, qos, account]:
                end_wall_s = _end_wall_s(end, job.announced_wall_s)
                return replace(
                    job, end_wall_s=end_wall_s, node_count=_number(nodes), qos=qos, account=account
                )
    return job


def _gpus(environ: Mapping[str, str]) -> Allocation:
    visible = environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if any(device.startswith(("GPU-", "MIG-")) for device in visible):
        # A MIG slice's UUID does not name its card, so only whole GPUs are kept.
        return Allocation(uuids=tuple(device for device in visible if device.startswith("GPU-")))
    numbers = [int(number) for number in _NUMBER.findall(environ.get("SLURM_JOB_GPUS", ""))]
    if not numbers:
        return Allocation()
    gres_conf = Path(environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent / "gres.conf"
    return gres.allocation(numbers, gres_conf, environ.get("SLURMD_NODENAME", ""))


def _number(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) else None


def _end_wall_s(text: str, now_wall_s: float) -> float | None:
    end_wall_s = _number(text)
    return end_wall_s if end_wall_s and end_wall_s - now_wall_s < MAX_LIMIT_S else None
