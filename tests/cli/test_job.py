"""The prolog and epilog scripts when dvfsd is in no state to help, and `dvfsd job` by itself."""

import json
import os
import shlex
import signal
import socket
import subprocess
import threading
import time

import pytest

from dvfsd.admin.install import render_slurm_script
from dvfsd.base.paths import shipped
from dvfsd.daemon.control.wire import OWNER_SOCKET_NAME, socket_address
from dvfsd.jobs.store import load_announcements
from testbed.daemon import DVFSD, running_daemon, wait_until
from testbed.field import let_run
from testbed.needs import need_program

DEADLINE_S = 2.0
ATTEMPTS = 3  # The deadline is the script's. A busy test machine may add to any one run.
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_JOB_END_TIME": "4000000000"}
CAPPING = "mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005}\n"


def assert_exits_0_in_time(script, env):
    need_program("setsid")
    for _ in range(ATTEMPTS):
        start_s = time.monotonic()
        # Like Slurm, this also waits for whatever still holds the script's output open.
        assert subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True).returncode == 0
        if time.monotonic() - start_s < DEADLINE_S:
            return
    pytest.fail(f"never done within {DEADLINE_S} s")


@pytest.mark.parametrize("name", ["prolog", "epilog"])
@pytest.mark.parametrize(
    "command",
    [DVFSD, ["/removed/bin/python"], ["sh", "-c", "trap '' TERM; sleep 5 & wait"]],
    ids=["stopped", "uninstalled", "hung"],
)
def test_the_scripts_exit_0_in_time(name, command):
    assert_exits_0_in_time(render_slurm_script(name, command, None), os.environ | JOB)


@pytest.mark.parametrize("name", ["prolog", "epilog"])
def test_the_scripts_as_shipped_need_no_path(name, runtime_dir):
    assert os.access(shipped("slurm") / name, os.X_OK)
    assert_exits_0_in_time((shipped("slurm") / name).read_text(), {"DVFSD_RUNTIME_DIR": str(runtime_dir)})


def test_the_scripts_exit_0_in_time_when_the_daemon_is_frozen(tmp_path):
    with running_daemon(tmp_path) as daemon:
        daemon.process.send_signal(signal.SIGSTOP)
        for name in ("prolog", "epilog"):
            assert_exits_0_in_time(render_slurm_script(name, DVFSD, daemon.config_path), daemon.env | JOB)


def test_a_slow_command_still_finishes_after_slurm_has_cleared_the_script_away(runtime_dir):
    need_program("setsid")
    script = render_slurm_script("prolog", ["sh", "-c", "sleep 2; echo finished"], None)
    subprocess.run(["/bin/sh", "-c", f"trap 'kill -KILL 0' EXIT\n{script}"], start_new_session=True)
    assert wait_until((runtime_dir / "prolog.log").read_text) == "finished\n"


def test_the_epilog_restores_what_a_killed_daemon_left(tmp_path, standin):
    gpu = standin.add("v100", work="memory")
    with running_daemon(tmp_path, CAPPING, env=JOB) as daemon:
        daemon.wait_until(lambda: gpu.lock_mhz)
    ended = daemon.cli("job", "end")
    assert (ended.returncode, ended.stdout, gpu.lock_mhz) == (1, "", None)
    assert "no daemon is running" in ended.stderr


def end_and_read_records(daemon):
    assert daemon.cli("job", "end", "--config", daemon.config_path).returncode == 1
    return [json.loads(line) for line in (daemon.state_dir / "jobs.jsonl").read_text().splitlines()]


def test_a_job_that_the_history_lacks_gets_an_empty_partial_record_if_it_had_a_gpu(tmp_path, standin):
    standin.add("v100")
    with running_daemon(tmp_path, env=JOB) as daemon:
        daemon.stop()
    for gpus in ("0", ""):
        daemon.env["SLURM_JOB_GPUS"] = gpus
        daemon.cli("job", "start")
        [record] = end_and_read_records(daemon)
        assert (record["job_id"], record["partial"], record["energy_joules"]) == ("7", True, 0)


def test_a_job_gets_its_record_from_the_history_if_the_daemon_hangs_up(tmp_path, standin):
    standin.add("v100", work="memory")
    with running_daemon(tmp_path, env=JOB) as daemon:
        daemon.cli("job", "start")
        let_run(daemon, 2)
        daemon.stop()
    with socket.socket(socket.AF_UNIX) as stopping:
        with socket_address(daemon.runtime_dir / OWNER_SOCKET_NAME) as address:
            stopping.bind(address)
        stopping.listen()
        threading.Thread(target=lambda: stopping.accept()[0].close(), daemon=True).start()
        [record] = end_and_read_records(daemon)
    assert record["partial"] and record["energy_joules"] > 0


def test_a_record_from_a_simulated_node_says_so_and_a_job_with_no_gpu_leaves_none(tmp_path):
    env = {"SLURM_JOB_ID": "999999", "SLURMD_NODENAME": "", "DVFSD_NODE_NAME": "sim1"}
    with running_daemon(tmp_path, args=["--simulate"], env=env) as daemon:
        assert daemon.cli("job", "start").returncode == 0
        record = json.loads(daemon.cli("job", "end", "--config", daemon.config_path).stdout)
    assert {"format": 1, "simulated": True, "gpus": [], "energy_joules": 0}.items() <= record.items()
    assert record["node"] == "sim1"
    assert not (daemon.state_dir / "jobs.jsonl").exists()


def test_the_account_and_partition_reach_the_record_and_the_report(tmp_path, standin):
    standin.add("v100", work="memory")
    env = JOB | {"SLURM_JOB_ACCOUNT": "physics", "SLURM_JOB_PARTITION": "long"}
    with running_daemon(tmp_path, env=env) as daemon:
        assert daemon.cli("job", "start").returncode == 0
        let_run(daemon, 2)
        record = json.loads(daemon.cli("job", "end").stdout)
        daemon.stop()
        report = daemon.cli("report", "--by", "account", "--json", "--config", daemon.config_path)
    assert (record["account"], record["partition"]) == ("physics", "long")
    assert {row["key"]: row["energy_joules"] for row in json.loads(report.stdout)["rows"]}["physics"] > 0


def test_a_number_that_is_used_again_is_another_run_even_if_no_epilog_ran(tmp_path, standin):
    standin.add("v100", work="memory")
    with running_daemon(tmp_path, env=JOB | {"SLURM_CLUSTER_NAME": "alpha"}) as daemon:
        for account, start_wall_s in (("physics", 1000), ("biology", 2000)):
            began_s = time.monotonic()
            daemon.env.update(SLURM_JOB_ACCOUNT=account, SLURM_JOB_START_TIME=str(start_wall_s))
            assert daemon.cli("job", "start").returncode == 0
            let_run(daemon, 2)
        record = json.loads(daemon.cli("job", "end").stdout)
        assert record["gpu_seconds"] < time.monotonic() - began_s + 1
        daemon.stop()
        report = daemon.cli("report", "--by", "account", "--json", "--config", daemon.config_path)
    assert (record["cluster"], record["start_time"], record["account"]) == ("alpha", 2000, "biology")
    used_j = {row["key"]: row["energy_joules"] for row in json.loads(report.stdout)["rows"]}
    assert used_j["physics"] > 0
    assert used_j["biology"] == pytest.approx(record["energy_joules"])


def test_outside_slurm_it_says_where_it_belongs():
    environ = os.environ | {"SLURM_JOB_ID": ""}
    done = subprocess.run([*DVFSD, "job", "start"], env=environ, capture_output=True, text=True)
    assert done.returncode == 2
    assert "prolog or epilog" in done.stderr


def test_a_job_that_ends_while_its_prolog_waits_for_the_controller_stays_ended(tmp_path):
    squeue = tmp_path / "squeue"
    squeue.write_text(f"#!/bin/sh\n{shlex.join(DVFSD)} job end\necho 7 4000000000 1 normal physics\n")
    squeue.chmod(0o755)
    environ = os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "PATH": str(tmp_path)}
    environ.pop("SLURM_JOB_END_TIME", None)
    subprocess.run([*DVFSD, "job", "start"], env=environ, check=True)
    assert load_announcements() == []


def test_a_comment_that_is_not_utf_8_does_not_lose_the_job():
    environ = os.environ | JOB | {"SLURM_JOB_COMMENT": os.fsdecode(b"caf\xe9 dvfsd:10\xa0%")}
    subprocess.run([*DVFSD, "job", "start"], env=environ, check=True)
    assert [job.comment for job in load_announcements()] == ["dvfsd:10\N{REPLACEMENT CHARACTER}%"]


def test_each_run_of_a_requeued_job_has_its_own_record_even_if_the_configuration_breaks(tmp_path, standin):
    standin.add("v100", work="memory")
    with running_daemon(tmp_path, env=JOB) as daemon:
        daemon.config_path.write_text("slowdown_budget: 5\n")
        for run_s in (3, 0):
            start_s = time.monotonic()
            assert daemon.cli("job", "start").returncode == 0
            let_run(daemon, run_s)
            assert daemon.cli("job", "end", "--config", daemon.config_path).returncode == 0
            lasted_s = time.monotonic() - start_s
    first, second = map(json.loads, (daemon.state_dir / "jobs.jsonl").read_text().splitlines())
    assert first["gpu_seconds"] > 2
    assert second["gpu_seconds"] < lasted_s + 1


def test_the_record_has_the_measure_that_the_comment_asks_for_even_with_no_limit(tmp_path, standin):
    standin.add("v100", work="memory")
    env = JOB | {"SLURM_JOB_COMMENT": "dvfsd:run_time"}
    with running_daemon(tmp_path, f"{CAPPING}slowdown_budget: unlimited\n", env=env) as daemon:
        assert daemon.cli("job", "start").returncode == 0
        daemon.wait_until(lambda: daemon.metric("dvfsd_job_run_time_delay_seconds_total", job_id="7"))
        assert "Budget: unlimited run time." in daemon.cli("status").stdout
        record = json.loads(daemon.cli("job", "end").stdout)
    delay_s = record["run_time_delay_seconds"]
    assert record["slowdown_of"] == "run_time"
    assert record["slowdown_ratio"] == pytest.approx(delay_s / (record["run_time_seconds"] - delay_s))
