"""Field cases that concern the daemon's start, its stop and the driver under it."""

import inspect
import json
import os

import pytest

from dvfsd.actuator.journal import Journal
from testbed.daemon import running_daemon
from testbed.field import (
    CONTROL,
    capping,
    energy_ratio,
    let_run,
    metric,
    wait_for_age,
    wait_for_cap,
)
from testbed.standin import Code, Standin
from tests.support import no_host_files

STEPPED_CLOCK = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text())
"""


def journalled(daemon):
    return {entry.uuid for entry in Journal(daemon.runtime_dir).entries()}


def add_one_card_of_each_lever(standin):
    """Two of them with settings of the site's own."""
    cards = [standin.add(kind, "memory") for kind in ("h100", "v100", "p100", "gtx1080ti")]
    cards[0].power_limit_w = 600
    cards[3].power_limit_w = 230
    return cards


def test_sigterm_leaves_every_card_as_it_was_found(standin, tmp_path):
    cards = add_one_card_of_each_lever(standin)
    found = standin.settings()
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_until(lambda: all(gpu.settings() != found[gpu.index] for gpu in cards))
        levers = [gpu.writes()[0].call for gpu in cards[1:]]
        assert levers == ["SetGpuLockedClocks", "SetApplicationsClocks", "SetPowerManagementLimit"]
        assert daemon.stop() == 0
    assert (standin.settings(), journalled(daemon)) == (found, set())


def test_observe_makes_no_write_at_all(standin, tmp_path):
    add_one_card_of_each_lever(standin)
    config = CONTROL.replace("mode: control\n", "gpu_power_budget_watts: 700\n")
    with running_daemon(tmp_path, config) as daemon:
        wait_for_age(daemon, 6)  # Twice as long as `control` takes to cap.
        assert all(gpu.up for gpu in daemon.status().gpus)
        assert [daemon.cli(command).returncode for command in ("hold", "resume", "doctor")] == [0, 0, 0]
        assert daemon.stop() == 0
    assert daemon.cli("restore").returncode == 0
    assert standin.writes() == []


@pytest.mark.parametrize("undoer", ["restore", "next start"])
def test_a_lock_left_by_a_killed_daemon_is_undone(standin, tmp_path, undoer):
    """ExecStopPost runs `restore`; tests/system has that under a real systemd."""
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        daemon.kill()
    assert gpu.lock_mhz
    if undoer == "restore":
        assert daemon.cli("restore").returncode == 0
    else:
        with running_daemon(tmp_path, "mode: observe\n"):
            pass
    assert (gpu.lock_mhz, journalled(daemon)) == (None, set())


def test_an_undo_that_fails_on_one_gpu_is_kept_counted_and_retried(standin, tmp_path):
    stubborn, other = standin.add("h100", "memory"), standin.add("h100", "memory")
    with capping(tmp_path, stubborn, other) as daemon:
        stubborn.fail(Code.TIMEOUT, "Reset")
        assert daemon.stop() == 1
    assert "dvfsd restore" in daemon.log()
    assert (other.lock_mhz, journalled(daemon)) == (None, {stubborn.uuid})
    with running_daemon(tmp_path, "mode: observe\n") as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_pending_restores") == 1)
        stubborn.recover()
        daemon.wait_until(lambda: daemon.metric("dvfsd_pending_restores") == 0)
    assert (stubborn.lock_mhz, journalled(daemon)) == (None, set())


def test_detaching_lets_go_of_the_driver_and_resuming_enumerates_again(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        assert daemon.cli("hold", "--detach").returncode == 0
        assert (gpu.lock_mhz, standin.open_sessions) == (None, 0)
        added = standin.add("v100", "memory")
        assert daemon.cli("resume").returncode == 0
        wait_for_cap(daemon, "memory", gpu, added)


def test_a_journal_outlives_a_driver_upgrade_and_is_applied_once_nvml_opens(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        standin.fail_init(Code.LIB_RM_VERSION_MISMATCH)
        daemon.kill()
    restore = daemon.cli("restore")
    assert restore.returncode == 1
    assert "Reload the module" in restore.stdout + restore.stderr
    with running_daemon(tmp_path, "mode: observe\n") as daemon:
        assert journalled(daemon) == {gpu.uuid}
        standin.fail_init(None)
        daemon.wait_until(lambda: gpu.lock_mhz is None and not journalled(daemon))


def test_a_daemon_stopped_during_a_driver_upgrade_restores_by_itself(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        standin.fail_init(Code.LIB_RM_VERSION_MISMATCH)
        assert daemon.stop() == 0
    assert gpu.lock_mhz is None


def test_a_power_limit_that_an_administrator_lowers_is_not_raised_again(standin, tmp_path):
    gpu = standin.add("gtx1080ti", "compute")
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_until(lambda: gpu.power_limit_w < 250)
        let_run(daemon, 0.4)
        assert gpu.power_limit_w > 125
        gpu.power_limit_w = 125
        let_run(daemon, 1)
        assert daemon.stop() == 0
    assert gpu.power_limit_w == 125


def test_with_no_driver_at_boot_the_daemon_waits_and_says_so(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    standin.fail_init(Code.DRIVER_NOT_LOADED)
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_loop_cycles_total") > 12)  # It has tried again.
        assert daemon.metric("dvfsd_driver_up") == 0
        assert daemon.log().count("driver is not loaded") == 1
        assert "driver is not loaded" in daemon.status().problems[0]
        standin.fail_init(None)
        wait_for_cap(daemon, "memory", gpu)
        daemon.wait_until(lambda: daemon.metric("dvfsd_driver_up") == 1)


def test_device_nodes_that_a_unit_hides_are_named_by_the_log_and_by_doctor(standin, tmp_path):
    standin.add("h100")
    sandbox = Standin.create(tmp_path / "sandbox", standin.library_dir)
    sandbox.fail_init(Code.UNKNOWN)  # What NVML answers when a device policy denies its nodes.
    with running_daemon(tmp_path, env=sandbox.env) as daemon:
        daemon.wait_for_log("DeviceAllow")
        daemon.env.update(standin.env)  # The operator's shell is outside the sandbox.
        doctor = daemon.cli("doctor", "--json")
    report = json.loads(doctor.stdout)
    assert (doctor.returncode, report["gpus"][0]["up"]) == (1, True)
    assert "device nodes are hidden" in report["daemon_problems"][0]


def test_steps_of_the_wall_clock_disturb_neither_sampling_nor_dwell_nor_energy(standin, tmp_path):
    steady, changing, adaptive = (standin.add("h100", "memory") for _ in range(3))
    (tmp_path / "sitecustomize.py").write_text(inspect.getsource(no_host_files) + STEPPED_CLOCK)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}

    def step_to(offset_s):
        (tmp_path / "next").write_text(str(offset_s))
        (tmp_path / "next").replace(tmp_path / "offset")

    def step_back_and_forward():
        step_to(-86400)
        changing.run("compute")
        wait_for_cap(daemon, "compute", changing)
        step_to(86400)
        let_run(daemon, 1)

    step_to(0)
    config = "gpus: [{match: {index: 2}, policy: adaptive}]\n"
    with capping(tmp_path, steady, changing, config=config, env=env) as daemon:
        assert energy_ratio(daemon, adaptive, step_back_and_forward) == pytest.approx(1, abs=0.2)
        assert metric(daemon, adaptive, "busy_seconds_total") < 3600
        assert all(gpu.up for gpu in daemon.status().gpus)
        assert len(steady.writes()) == 1
