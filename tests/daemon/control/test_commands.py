"""Holds and jobs, against a real daemon on the stand-in NVML."""

import subprocess
import sys
import time

import pytest

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.daemon.control.client import held
from dvfsd.daemon.control.protocol import (
    Done,
    HoldRequest,
    JobEnded,
    JobEndRequest,
    JobStartRequest,
    ResumeRequest,
)
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement
from testbed.daemon import running_daemon
from testbed.standin import Code

CONTROL = "mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005}\n"


def capped(standin):
    return [gpu.index for gpu in standin.gpus if gpu.lock_mhz]


@pytest.fixture
def start(standin, tmp_path, runtime_dir):
    for _ in range(3):
        standin.add("h100", "memory")
    return lambda config=CONTROL: running_daemon(
        tmp_path, config, env={"DVFSD_RUNTIME_DIR": str(runtime_dir)}
    )


@pytest.fixture
def daemon(start, standin):
    with start() as daemon:
        daemon.wait_until(lambda: capped(standin) == [0, 1, 2])
        yield daemon


def test_a_hold_answers_at_full_speed_survives_a_kill_and_ends_with_resume(daemon, start, standin):
    held_gpus = daemon.cli("hold", "0", standin.gpus[2].uuid.lower(), "--reason", "nsys\n<3>forged")
    assert held_gpus.returncode == 0, held_gpus.stderr
    assert capped(standin) == [1]
    assert "nsys" in daemon.status().gpus[0].reason
    daemon.wait_for_log("forged")
    assert "\n<3>" not in daemon.log()
    daemon.kill()

    with start() as daemon:
        daemon.wait_until(lambda: capped(standin))
        assert capped(standin) == [1]
        assert "other holds remain, on GPU 0." in daemon.cli("resume", "2").stderr
        daemon.wait_until(lambda: capped(standin) == [1, 2])
        daemon.request(ResumeRequest(), Done)
        daemon.request(HoldRequest(for_s=1.0), Done)
        daemon.wait_until(lambda: capped(standin) == [0, 1, 2])
        assert daemon.status().holds == ()


def test_detach_closes_the_driver_across_a_restart_and_resume_enumerates_again(daemon, start, standin):
    daemon.request(HoldRequest(detach=True), Done)
    assert (capped(standin), standin.open_sessions) == ([], 0)
    daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_clock_changes_total", gpu="0") == 2)
    with pytest.raises(InputError, match="plain `dvfsd resume`"):
        daemon.request(ResumeRequest(gpus=("0",)), Done)
    standin.add("v100", "memory")
    daemon.request(ResumeRequest(), Done)
    daemon.wait_until(lambda: capped(standin) == [0, 1, 2, 3])
    daemon.wait_until(
        lambda: daemon.metric("dvfsd_gpu_clock_changes_total", gpu="0") == len(standin.gpus[0].writes())
    )

    daemon.request(HoldRequest(detach=True), Done)
    assert daemon.stop() == 0
    with start() as daemon:
        assert (daemon.metric("dvfsd_detached"), standin.open_sessions) == (1, 0)


def test_bad_holds_are_refused_and_one_that_cannot_restore_says_so(daemon, standin):
    for request, complaint in [
        (HoldRequest(gpus=("0", "3")), r"no GPU '3'.*\(0, 1, 2\)"),
        (HoldRequest(gpus=("",)), "no GPU ''"),
        (HoldRequest(job_id="404"), "on no GPU"),
        (HoldRequest(gpus=("0",), detach=True), "only one"),
        (HoldRequest(for_s=0), "longer than 0"),
        (HoldRequest(for_s=1e300), "365 days"),
        (HoldRequest(reason="x" * 201), "200 characters"),
    ]:
        with pytest.raises(InputError, match=complaint):
            daemon.request(request, Done)
    assert daemon.status().holds == ()

    standin.gpus[1].fail(Code.TIMEOUT, "ResetGpuLockedClocks")
    with pytest.raises(DvfsdError, match="in place, but full speed is not back yet on GPU 1"):
        daemon.request(HoldRequest(), Done)
    assert capped(standin) == [1]
    daemon.wait_until(lambda: daemon.metric("dvfsd_pending_restores") == 1)
    standin.gpus[1].recover()
    daemon.wait_until(lambda: capped(standin) == [])


def test_a_hold_that_runs_out_while_it_waits_names_only_the_card_that_failed(daemon, standin):
    standin.gpus[1].fail(Code.TIMEOUT, "ResetGpuLockedClocks")
    with pytest.raises(DvfsdError, match=r"has run out, and full speed is not back yet on GPU 1\. "):
        daemon.request(HoldRequest(for_s=3.0), Done)


def test_a_commands_hold_and_the_operators_leave_each_other_alone(daemon, standin):
    uuids = [gpu.uuid for gpu in standin.gpus]
    with held(uuids[:2], "verifying") as running:
        assert running
        daemon.request(ResumeRequest(), Done)
        assert [hold.uuid for hold in daemon.status().holds] == uuids[:2]
        daemon.request(HoldRequest(gpus=("1",)), Done)
        assert capped(standin) == [2]
    daemon.wait_until(lambda: capped(standin) == [0, 2])
    assert [(hold.uuid, hold.owner_pid) for hold in daemon.status().holds] == [(uuids[1], None)]


BORROWER = """
import sys
from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.daemon.control.client import held
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.base.paths import runtime_dir
from dvfsd.gpu.records import Setting

driver = NvmlDriver()
driver.connect()
card = driver.open(0).card
with held([card.uuid], "calibrating", lend=True):
    actuator = Actuator(card, driver.controls(0), Journal(runtime_dir()), card.levers[0])
    actuator.apply(Setting(600))
    sys.stdin.read()
"""


def test_a_lent_card_is_left_alone_and_taken_back_when_its_borrower_dies(daemon, standin):
    gpu = standin.gpus[0]
    with subprocess.Popen([sys.executable, "-c", BORROWER], stdin=subprocess.PIPE) as borrower:
        daemon.wait_until(lambda: gpu.sm_mhz == 600)
        writes, cycles = gpu.writes(), daemon.metric("dvfsd_loop_cycles_total")
        daemon.wait_until(lambda: daemon.metric("dvfsd_loop_cycles_total") > cycles + 12)
        assert gpu.writes() == writes
        borrower.kill()
    daemon.wait_until(lambda: gpu.sm_mhz == 1005)


def test_a_power_budget_outranks_a_hold_and_a_failed_read(start, standin):
    def total_w():
        return sum(gpu.power_limit_w for gpu in standin.gpus)

    with start(CONTROL + "gpu_power_budget_watts: 1500\n") as daemon:
        daemon.wait_until(lambda: total_w() <= 1500 and capped(standin) == [0, 1, 2])
        holding = daemon.cli("hold")
        assert "full speed" not in holding.stdout and "power budget still limits GPU 0, " in holding.stderr
        assert capped(standin) == []
        standin.gpus[0].fail(Code.GPU_IS_LOST, "Get")
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up", gpu="0") == 0)
        assert total_w() <= 1500
        standin.gpus[0].recover()
        with pytest.raises(DvfsdError, match="power budget"), held([standin.gpus[1].uuid], "", lend=True):
            pass
        assert "no power budget is kept" in daemon.request(HoldRequest(detach=True), Done).warning
        assert total_w() == 2100
        daemon.request(ResumeRequest(), Done)
        daemon.wait_until(lambda: total_w() <= 1500)
        assert daemon.stop() == 0
    assert total_w() == 2100


def test_a_budget_that_is_only_observed_does_not_stop_a_card_being_lent(start, standin):
    with start("gpu_power_budget_watts: 1500\n"), held([standin.gpus[1].uuid], "", lend=True) as running:
        assert running


def test_a_job_can_be_held_and_its_end_answers_at_full_speed_with_its_totals(daemon, standin):
    gpus = Allocation(uuids=(standin.gpus[1].uuid,))
    started = daemon.request(JobStartRequest(Announcement("77", time.time(), gpus, comment="dvfsd:x")), Done)
    assert "77" in started.warning
    daemon.wait_until(lambda: daemon.status().gpus[1].job_ids == ("77",))
    daemon.request(HoldRequest(job_id="77"), Done)
    assert capped(standin) == [0, 2]
    daemon.request(ResumeRequest(job_id="77"), Done)
    daemon.wait_until(lambda: capped(standin) == [0, 1, 2])

    ended = daemon.request(JobEndRequest("77"), JobEnded)
    assert (capped(standin), ended.warning, ended.simulated) == ([0, 2], "", False)
    assert ended.job.uuids == gpus.uuids
    assert 0 < ended.job.totals.energy_j < daemon.status().gpus[1].energy_joules
    assert ended.state_dir == str(daemon.state_dir)

    between_runs_j = daemon.status().gpus[1].energy_joules
    daemon.request(JobStartRequest(Announcement("77", time.time(), gpus)), Done)
    started_j = daemon.status().gpus[1].energy_joules
    daemon.wait_until(lambda: daemon.status().gpus[1].energy_joules > started_j + 500)
    requeued = daemon.request(JobEndRequest("77"), JobEnded)
    assert 0 < requeued.job.totals.energy_j <= daemon.status().gpus[1].energy_joules - between_runs_j + 1e-6
