"""A job's record when the daemon restarts, or the epilog's writes fail."""

import json
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from testbed.daemon import CHECKOUT, DVFSD, PATIENCE_S, running_daemon
from testbed.field import let_run

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_JOB_END_TIME": "4000000000"}


def test_a_record_has_what_the_history_has_after_a_restart(standin, tmp_path):
    gpu = standin.add("v100", "memory")
    with running_daemon(tmp_path, env=JOB) as daemon:
        for _ in range(2):  # The first run is no part of the second's record.
            daemon.cli("job", "end")
            daemon.cli("job", "start")
            let_run(daemon, 2)
        before_j = daemon.metric("dvfsd_job_energy_joules_total", job_id="7")
        daemon.stop()
    with running_daemon(tmp_path, env=JOB) as daemon:
        after_j = daemon.wait_until(lambda: daemon.metric("dvfsd_job_energy_joules_total", job_id="7"))
        record = json.loads(daemon.cli("job", "end").stdout)
        daemon.stop()
        report = json.loads(
            daemon.cli("report", "--job", "7", "--json", "--config", daemon.config_path).stdout
        )
    assert record["energy_joules"] >= before_j + after_j
    assert record["energy_joules"] == pytest.approx(report["total"]["energy_joules"])
    assert (record["gpus"], record["partial"], len(report["other_runs"])) == ([gpu.uuid], True, 1)


def test_a_job_that_ends_while_the_daemon_is_down_gets_one_record_of_what_the_history_has(standin, tmp_path):
    standin.add("v100", "memory")
    with running_daemon(tmp_path, env=JOB | {"SLURM_JOB_ACCOUNT": "physics"}) as daemon:
        daemon.cli("job", "start")
        let_run(daemon, 2)
        daemon.stop()
    for _ in range(2):
        assert "no daemon is running" in daemon.cli("job", "end", "--config", daemon.config_path).stderr
    record = json.loads((daemon.state_dir / "jobs.jsonl").read_text())
    report = json.loads(daemon.cli("report", "--job", "7", "--json", "--config", daemon.config_path).stdout)
    assert record["energy_joules"] == pytest.approx(report["total"]["energy_joules"])
    assert (record["account"], record["partial"], record["energy_joules"] > 0) == ("physics", True, True)


def test_a_kill_takes_nothing_from_a_job_that_has_ended(standin, tmp_path):
    standin.add("v100", "memory")
    with running_daemon(tmp_path, env=JOB) as daemon:
        daemon.cli("job", "start")
        let_run(daemon, 1)
        record = json.loads(daemon.cli("job", "end").stdout)
    report = json.loads(daemon.cli("report", "--job", "7", "--json", "--config", daemon.config_path).stdout)
    assert report["total"]["energy_joules"] == pytest.approx(record["energy_joules"])
    assert (record["energy_joules"] > 0, record["partial"]) == (True, False)


def test_a_stop_waits_for_a_slow_disk(standin, tmp_path):
    standin.add("v100", "memory")
    with running_daemon(tmp_path) as daemon:
        let_run(daemon, 1)
        served_j = daemon.metric("dvfsd_gpu_energy_joules_total")
        daemon.wait_until((history := daemon.state_dir / "history.sqlite").exists)
        with closing(sqlite3.connect(history, timeout=PATIENCE_S)) as other:
            other.execute("BEGIN EXCLUSIVE")
            daemon.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                daemon.process.wait(2)
        assert daemon.process.wait(PATIENCE_S) == 0
    report = json.loads(daemon.cli("report", "--json", "--config", daemon.config_path).stdout)
    assert report["total"]["energy_joules"] >= served_j - 1e-6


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
