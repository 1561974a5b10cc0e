"""What the prolog makes of Slurm's word, and of a runtime directory that it cannot write."""

import os
import shlex
import subprocess
import time

import pytest

from dvfsd.jobs.store import load_announcements
from testbed.daemon import DVFSD


def start_job(tmp_path, squeue_script, end_wall_s):
    squeue = tmp_path / "squeue"
    squeue.write_text(f"#!/bin/sh\n{squeue_script}\n")
    squeue.chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_JOB_END_TIME": str(end_wall_s)}
    environ = os.environ | job | {"PATH": f"{tmp_path}:{os.defpath}"}
    return subprocess.run([*DVFSD, "job", "start"], env=environ, check=True, capture_output=True, text=True)


@pytest.mark.parametrize("lowered_s", [60, 7200], ids=["one minute", "--time-min"])
def test_a_limit_that_backfill_lowered_is_never_acted_on(tmp_path, runtime_dir, lowered_s):
    now_s, meanwhile = int(time.time()), tmp_path / "meanwhile"
    copy = shlex.join(["cp", str(runtime_dir / "jobs/7.json"), str(meanwhile)])
    start_job(tmp_path, f"{copy}; echo 7 {now_s + 86400} 1 normal physics", now_s + lowered_s)
    assert [job.end_wall_s for job in load_announcements()] == [now_s + 86400]
    assert '"end_wall_s":null' in meanwhile.read_text()


def test_the_prologs_limit_counts_when_the_controller_cannot_confirm_it(tmp_path):
    end_wall_s = int(time.time()) + 600
    assert "not confirmed" in start_job(tmp_path, "exit 1", end_wall_s).stderr
    assert [job.end_wall_s for job in load_announcements()] == [end_wall_s]
