"""A job's record when the epilog's writes fail."""

import json
import subprocess
from pathlib import Path

from testbed.daemon import CHECKOUT, DVFSD, running_daemon

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_JOB_END_TIME": "4000000000"}


def test_a_record_is_stored_or_else_its_loss_is_logged_and_served(standin, tmp_path):
    standin.add("v100", "memory")
    with running_daemon(tmp_path, env=JOB | {"PYTHONUNBUFFERED": "1"}) as daemon:
        records = daemon.state_dir / "jobs.jsonl"
        daemon.cli("job", "start")
        with Path("/dev/full").open("w") as epilogs_log:
            subprocess.run([*DVFSD, "job", "end"], env=daemon.env, cwd=CHECKOUT, stdout=epilogs_log)
        assert json.loads(records.read_text())["job_id"] == "7"
        assert daemon.metric("dvfsd_history_lost_records_total") == 0

        records.unlink()
        records.mkdir()
        daemon.cli("job", "start")
        ended = daemon.cli("job", "end")
        assert (ended.returncode, json.loads(ended.stdout)["job_id"]) == (1, "7")
        daemon.wait_for_log("the record of job 7 is lost: cannot add")
        daemon.wait_until(lambda: daemon.metric("dvfsd_history_lost_records_total") == 1)
