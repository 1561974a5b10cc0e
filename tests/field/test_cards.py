"""Field cases that concern one card, on each driver. They run in simulated time."""

import itertools
import logging
import shutil
import subprocess
from contextlib import ExitStack
from subprocess import PIPE

import pytest

from dvfsd.config.records import WorkClass
from dvfsd.policy.idle import IDLE_S
from testbed.field import CAPS_MHZ, CONTROL, cap_of, info, log_lines, metric, rate, status, wait_for_cap
from testbed.standin import Code
from testbed.standin.state import DRIVERS
from testbed.stepped import stepped_daemon


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """Processes that a shell started, and so jobs but for their names. They end when their input does."""
    folder = tmp_path_factory.mktemp("programs")
    names = ("first", "second", "client", "game", "Xorg", "nvidia-cuda-mps-server")
    for name in names:
        (folder / name).symlink_to(shutil.which("sh"))
    with ExitStack() as stack:
        pids = {}
        for name in names:
            script = f"exec 3<&0; ./{name} -c 'echo $$; read line' <&3 & wait"
            shell = subprocess.Popen(["sh", "-c", script], stdin=PIPE, stdout=PIPE, cwd=folder)
            pids[name] = int(stack.enter_context(shell).stdout.readline())
        yield pids


@pytest.fixture(params=DRIVERS)
def daemon(request, standin, tmp_path, caplog):
    standin.drivers = itertools.repeat(request.param)
    caplog.set_level(logging.INFO, "dvfsd")
    with stepped_daemon(standin, tmp_path, lambda: caplog.text) as daemon:
        yield daemon


@pytest.mark.parametrize("kind", ["h100", "v100"])
def test_control_caps_each_class_with_and_without_gpm(daemon, standin, kind):
    gpus = {work: standin.add(kind, work) for work in ("compute", "memory", "pcie", "nvlink")}
    daemon.start(CONTROL)
    for work, gpu in gpus.items():
        work_class = work if work in CAPS_MHZ else "communication"
        wait_for_cap(daemon, work_class, gpu)
        assert metric(daemon, gpu, "workload_class", **{"class": work_class}) == 1


def test_a_clock_that_someone_else_sets_is_noticed_exported_and_left(daemon, standin):
    gpu = standin.add("h100", "memory")
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", gpu)
    daemon.run(1)
    gpu.lock_mhz = (1605, 1605)
    daemon.wait_until(lambda: metric(daemon, gpu, "sm_clock_hertz") == 1605e6)
    assert metric(daemon, gpu, "clock_cap_hertz") == CAPS_MHZ["memory"] * 1e6
    daemon.wait_until(lambda: metric(daemon, gpu, "other_owner") and log_lines(daemon, gpu, "something else"))
    assert status(daemon, gpu).reason.startswith("Not capped: something else")
    assert (gpu.lock_mhz, len(gpu.writes())) == ((1605, 1605), 1)


def test_a_lever_that_one_card_refuses_is_shown_and_not_swapped(daemon, standin):
    refusing, memory = standin.add("h100", "memory"), standin.add("h100", "memory")
    unmetered = standin.add("gtx1080ti", "compute")
    refusing.fail(Code.NOT_SUPPORTED, "SetGpuLockedClocks")
    daemon.start(CONTROL)
    daemon.wait_until(lambda: "refused" in status(daemon, refusing).reason)
    wait_for_cap(daemon, "memory", memory)
    assert [write.call for write in refusing.writes()] == ["SetGpuLockedClocks"]
    levers = [info(daemon, gpu)["lever"] for gpu in (refusing, memory, unmetered)]
    assert levers == ["none", "locked_clocks", "power_limit"]
    assert log_lines(daemon, refusing, "refused")


def test_an_empty_gpu_has_no_lock(daemon, standin):
    emptied = standin.add("h100", "memory")
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", emptied)
    emptied.run("empty")
    daemon.wait_until(lambda: emptied.lock_mhz is None)
    daemon.run(1)
    assert [write.call for write in emptied.writes()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]


def test_settings_are_held_not_rewritten_and_counted(daemon, standin):
    gpu, memory = standin.add("h100", "memory"), standin.add("h100", "memory")
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", gpu, memory)
    for work in ["compute", "memory"] * 8:
        gpu.run(work)
        daemon.run(0.3)
    assert len(gpu.writes()) <= 4  # The first cap, and then at most a release, a cap and a release.
    assert len(memory.writes()) == 1
    daemon.wait_until(lambda: metric(daemon, gpu, "clock_changes_total") == len(gpu.writes()))


def test_a_stuck_job_is_not_taken_for_heavy_compute(daemon, standin):
    stuck, coarse_stuck = standin.add("h100", "spin"), standin.add("v100", "spin")
    daemon.start(CONTROL)
    daemon.run(6)
    for gpu in (stuck, coarse_stuck):
        assert status(daemon, gpu).work_class is WorkClass.UNKNOWN
        assert metric(daemon, gpu, "class_seconds_total", **{"class": "compute"}) == 0


def test_without_an_energy_counter_power_is_integrated_and_labelled(daemon, standin):
    gpu, memory = standin.add("gtx1080ti", "compute"), standin.add("h100", "memory")
    daemon.start(CONTROL)
    daemon.run(3)
    assert rate(daemon, gpu, "energy_joules_total") == pytest.approx(gpu.power_w, rel=0.1)
    assert [info(daemon, gpu)["energy_source"] for gpu in (gpu, memory)] == [
        "power",
        "counter",
    ]


def test_an_energy_counter_that_stutters_or_restarts_leaves_no_gap_and_no_jump(daemon, standin):
    gpu = standin.add("h100", "spin")
    gpu.fail(Code.NOT_READY, "Energy", times=2)  # At discovery, and at the first poll.
    daemon.start(CONTROL)
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "counter")
    served_j = metric(daemon, gpu, "energy_joules_total")
    gpu.restart_energy()
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "power")  # It has seen the restart.
    daemon.run(3)
    assert metric(daemon, gpu, "energy_joules_total") - served_j == pytest.approx(gpu.energy_j, rel=0.2)


def test_a_mig_card_is_one_series_and_is_not_controlled(daemon, standin):
    sliced = standin.add("mig", "compute")
    daemon.start(CONTROL)
    daemon.run(6)
    [power] = daemon.metrics("dvfsd_gpu_power_watts", uuid=sliced.uuid)
    assert power.value == pytest.approx(665, abs=1)
    assert "MIG" in status(daemon, sliced).reason
    assert sliced.writes() == []


def test_impossible_or_contradicting_counters_release_the_cap_and_are_logged_once(daemon, standin):
    raving, blind = standin.add("h100", "memory"), standin.add("h100", "memory")
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", raving, blind)
    raving.report_nonsense()
    blind.stick_gpm_at_zero()
    daemon.wait_until(lambda: raving.lock_mhz is None and blind.lock_mhz is None)
    daemon.run(4)
    assert metric(daemon, raving, "power_watts") is None
    for gpu in (raving, blind):
        warnings = [line.partition("GPU")[2] for line in log_lines(daemon, gpu) if line.startswith("WARNING")]
        assert 0 < len(warnings) == len(set(warnings))
        assert gpu.lock_mhz is None


def test_a_failing_or_impossible_process_list_does_not_stop_tuning(daemon, standin):
    unlisted, haunted = standin.add("h100", "memory"), standin.add("h100", "memory")
    unlisted.fail(Code.UNKNOWN, "RunningProcesses")
    haunted.run("memory", pids=[0, 2**32 - 1, 2**22 + 7])
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", unlisted, haunted)
    for gpu in (unlisted, haunted):
        shown = status(daemon, gpu)
        assert (shown.up, shown.work_class, shown.job_ids) == (True, WorkClass.MEMORY, ())
        assert shown.energy_joules > 0


def test_jobs_that_share_a_gpu_sum_to_no_more_than_its_energy(daemon, standin, tenants):
    shared = standin.add("h100")
    shared.run("compute", pids=[tenants["first"], tenants["second"]])
    daemon.start(CONTROL)
    daemon.run(6)
    job_ids = status(daemon, shared).job_ids
    jobs_j = [daemon.metric("dvfsd_job_energy_joules_total", job_id=job_id) for job_id in job_ids]
    gpu_j = metric(daemon, shared, "energy_joules_total")
    assert len(jobs_j) == 2
    assert 0.7 * gpu_j < sum(jobs_j) <= gpu_j + 1e-6  # Sums in another order round otherwise.


def test_an_idle_context_is_capped_and_a_decoding_card_is_not(daemon, standin):
    idle, video = standin.add("h100", "idle"), standin.add("h100", "video")
    daemon.start(CONTROL)
    wait_for_cap(daemon, "idle", idle)
    assert cap_of(video) is None
    idle.run("spin")
    daemon.wait_until(lambda: idle.lock_mhz is None)


def test_a_sites_lock_is_left_alone_and_a_card_above_its_default_clock_is_tuned(daemon, standin):
    locked_h200, locked_a100, boosting = (standin.add(kind, "memory") for kind in ("h200", "a100", "a100"))
    locked_h200.lock_mhz, locked_a100.lock_mhz = (1500, 1500), (210, 1305)
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", boosting)
    for gpu in (locked_h200, locked_a100):
        daemon.wait_until(lambda gpu=gpu: gpu.writes() or metric(daemon, gpu, "other_owner"))
        assert gpu.writes() == []


def test_a_limit_that_a_controller_enforces_is_served_and_leaves_no_stale_figure(daemon, standin):
    gpu = standin.add("rtx2080ti", "compute")
    gpu.limit_from_controller(120)
    daemon.start(CONTROL)
    wait_for_cap(daemon, "compute", gpu)
    assert metric(daemon, gpu, "power_limit_watts") == 120
    gpu.limit_from_controller(None)
    daemon.wait_until(lambda: metric(daemon, gpu, "power_limit_watts") == 250 and len(gpu.writes()) >= 3)
    daemon.run(1)
    assert rate(daemon, gpu, "delay_seconds_total", 2) > 0.1  # 1410 MHz of 2100.
    assert gpu.power_limit_w == 250


def test_a_process_that_only_serves_others_is_no_job(daemon, standin, tenants):
    served, only_served = standin.add("h100"), standin.add("h100")
    mps, xorg, client_pid = (tenants[name] for name in ("nvidia-cuda-mps-server", "Xorg", "client"))
    served.run("memory", pids=[mps], graphics_mib={xorg: 4}, mps_clients=[client_pid])
    only_served.run("idle", pids=[mps], graphics_mib={xorg: 4})
    daemon.start(CONTROL)
    wait_for_cap(daemon, "memory", served)
    daemon.run(IDLE_S + 4)
    [job_id] = status(daemon, served).job_ids
    assert job_id.startswith(f"pid-{client_pid}-")
    assert (status(daemon, only_served).job_ids, only_served.writes()) == ((), [])
    assert metric(daemon, only_served, "energy_saved_joules") == 0


def test_graphics_runs_at_full_speed_unless_the_operator_asks_otherwise(daemon, standin, tenants):
    drawing, drawing_tuned = standin.add("rtx2080ti"), standin.add("rtx2080ti")
    for gpu in (drawing, drawing_tuned):
        gpu.run("memory", pids=[], graphics_mib={tenants["Xorg"]: 300, tenants["game"]: 900})
    daemon.start(CONTROL + "gpus: [{match: {index: 1}, tune_graphics: true}]")
    wait_for_cap(daemon, "memory", drawing_tuned)
    assert drawing.writes() == []
    assert "tune_graphics" in status(daemon, drawing).reason


def test_an_energy_counter_that_disagrees_with_power_is_logged_once_and_not_used(daemon, standin):
    gpu = standin.add("h100", "memory", counter_pct=57)
    daemon.start(CONTROL)
    daemon.wait_until(lambda: log_lines(daemon, gpu, "disagree"))
    assert rate(daemon, gpu, "energy_joules_total") == pytest.approx(gpu.power_w, rel=0.1)
    [line] = log_lines(daemon, gpu, "disagree")
    assert "power reading is used" in line
    assert info(daemon, gpu)["energy_source"] == "power"


def test_blackwells_own_steering_is_shown_and_no_driver_costs_a_reading(daemon, standin):
    steered, memory = standin.add("b200", "memory"), standin.add("h100", "memory")
    steered.steer(profile_bits=[1], smoothing=True)
    steered.add_event_reasons(0x600)
    daemon.start(CONTROL)
    daemon.run(3)
    shown = [info(daemon, gpu) for gpu in (steered, memory)]
    assert [(each["power_profile"], each["power_smoothing"]) for each in shown] == [
        ("max_q", "true"),
        ("", ""),
    ]
    throttles = daemon.metrics("dvfsd_gpu_throttled", uuid=steered.uuid)
    assert [series.labels["reason"] for series in throttles if series.value] == ["board"]
    assert metric(daemon, memory, "temperature_celsius") > 30
