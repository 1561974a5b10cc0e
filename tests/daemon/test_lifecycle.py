"""The real daemon from start to stop, through the real pynvml on the stand-in NVML."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import sys

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.admin.install import render_unit
from dvfsd.daemon.control.protocol import Done, ResumeRequest
from testbed import daemon as support
from testbed.daemon import PATIENCE_S, DaemonProcess, running_daemon
from testbed.standin import LIBRARY_NAME, Code

CONTROL = "mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005, compute: 1305, idle: 600}\n"


def wait_for_caps(daemon, *gpus):
    daemon.wait_until(lambda: all(gpu.lock_mhz for gpu in gpus))


def refusal(daemon, exit_status):
    """The one message of a start that fails."""
    assert daemon.process.wait(PATIENCE_S) == exit_status, daemon.log()
    assert "Traceback" not in daemon.log()
    [message] = [line for line in daemon.log().splitlines() if line.startswith("dvfsd: ")]
    return message


def test_control_caps_each_class_and_a_stop_leaves_every_card_as_found(standin, tmp_path):
    memory, compute, empty = (standin.add("h100", work) for work in ("memory", "compute", "empty"))
    old = standin.add("p100", "memory", power_limit_w=200)
    found = standin.settings()
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_until(lambda: memory.sm_mhz == 1005 and compute.sm_mhz == 1305 and old.writes())
        assert daemon.stop() == 0
    assert standin.settings() == found
    assert empty.writes() == []
    assert Journal(daemon.runtime_dir).entries() == []
    with sqlite3.connect(daemon.state_dir / "history.sqlite") as history:
        assert any(memory.uuid in statement for statement in history.iterdump())


def test_ctrl_z_stops_the_daemon_rather_than_suspend_it_with_its_caps(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_caps(daemon, gpu)
        daemon.process.send_signal(signal.SIGTSTP)
        assert (daemon.process.wait(PATIENCE_S), gpu.lock_mhz) == (0, None)


def test_reloads_change_mode_and_address_and_a_bad_one_changes_nothing(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path) as daemon, socket.create_server(("127.0.0.1", 0)) as taken:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_workload_class", **{"class": "memory"}))
        assert standin.writes() == []
        [observing] = daemon.metrics("dvfsd_config_info")

        daemon.reload(CONTROL + "gpus: [{match: {name: H100}, mode: observe}]\n")
        daemon.wait_for_log('write name: "*H100*"')
        wait_for_caps(daemon, gpu)
        daemon.wait_until(lambda: daemon.metrics("dvfsd_config_info")[0].labels != observing.labels)
        [controlling] = daemon.metrics("dvfsd_config_info")

        busy_port = f"listen: 127.0.0.1:{taken.getsockname()[1]}\n"
        for bad, cause in [("mdoe: observe\n", "mdoe"), (busy_port, "already in use")]:
            daemon.reload(bad)
            daemon.wait_for_log(cause)
            assert "keeping the old configuration" in daemon.log().partition(cause)[0].splitlines()[-1]
            daemon.wait_until(lambda: daemon.metric("dvfsd_config_valid") == 0)
            daemon.wait_until(lambda cause=cause: cause in daemon.status().problems[0])
            assert daemon.metrics("dvfsd_config_info") == [controlling]
            assert gpu.lock_mhz

        taken.close()
        daemon.reload(busy_port)
        daemon.wait_until(lambda: gpu.lock_mhz is None)
        daemon.wait_until(lambda: daemon.address == busy_port.split()[1])
        daemon.wait_until(lambda: daemon.metric("dvfsd_config_valid") == 1)
        assert daemon.status().problems == ()


def test_signals_during_a_slow_reload_share_one_more_and_do_not_pile_up(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path) as daemon:
        observing = daemon.config_path.read_text()
        daemon.config_path.unlink()
        os.mkfifo(daemon.config_path)  # Reading it waits, as on a mount that hangs.
        daemon.process.send_signal(signal.SIGHUP)
        with daemon.config_path.open("w") as slow_file:
            daemon.config_path.unlink()
            daemon.configure(CONTROL)
            for _ in range(50):
                daemon.process.send_signal(signal.SIGHUP)
                daemon.request(ResumeRequest(), Done)  # The loop answers this, so it has seen the signal.
            slow_file.write(observing)
        wait_for_caps(daemon, gpu)
        assert daemon.cli("reload").returncode == 0
        daemon.stop()
        # The slow one, the command's, and one for the signals, or two if the loop saw the last one late.
        assert daemon.log().count("reloaded the configuration") in (3, 4)


@pytest.mark.parametrize("place", ["services.load_profiles", "engine.resolve_terms"])
def test_the_units_reload_fails_when_it_is_refused_and_none_ends_the_daemon(
    standin, tmp_path, monkeypatch, place
):
    gpu = standin.add("h100", "memory")
    [command] = re.findall(r"^ExecReload=dvfsd (.*)", render_unit(["dvfsd"]), re.MULTILINE)
    program = f"""
from dvfsd.cli.main import main
from dvfsd.daemon import services
from dvfsd.engine import engine
def with_a_bug(*arguments, real={place}):
    return 1 / 0 if any(getattr(each, "currency", "") == "bug" for each in arguments) else real(*arguments)
{place} = with_a_bug
main()
"""
    monkeypatch.setattr(support, "DVFSD", (sys.executable, "-c", program))
    with running_daemon(tmp_path) as daemon:
        for config, exit_status, words in [
            ('currency: "\\ud83d"\n', 2, "currency"),
            ("currency: bug\n", 1, "ZeroDivisionError"),
            (CONTROL + 'currency: "\\ud83d\\udcb6"\n', 0, ""),
        ]:
            daemon.configure(config)
            done = daemon.cli(command)
            assert (done.returncode, words in done.stderr) == (exit_status, True), done.stderr
        wait_for_caps(daemon, gpu)
        assert "Traceback" not in daemon.log()


def test_a_start_that_fails_still_undoes_a_killed_run_and_a_second_instance_undoes_nothing(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_caps(daemon, gpu)
        assert "already running" in refusal(DaemonProcess(tmp_path, CONTROL), 1)
    assert gpu.lock_mhz
    assert "slowdown_budget" in refusal(DaemonProcess(tmp_path, "slowdown_budget: 5\n"), 2)
    assert gpu.lock_mhz is None


def test_a_port_in_use_and_an_impossible_power_budget_are_refused(standin, tmp_path):
    standin.add("h100")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = DaemonProcess(tmp_path, f"listen: 127.0.0.1:{taken.getsockname()[1]}\n")
        assert "`listen`" in refusal(daemon, 1)
    assert "50 W" in refusal(DaemonProcess(tmp_path, "mode: control\ngpu_power_budget_watts: 50\n"), 2)
    assert standin.writes() == []


def test_it_waits_for_a_driver_and_then_undoes_the_last_run_even_while_observing(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_caps(daemon, gpu)
    standin.fail_init(Code.DRIVER_NOT_LOADED)
    with running_daemon(tmp_path) as daemon:
        assert daemon.metric("dvfsd_driver_up") == 0
        daemon.wait_until(lambda: daemon.metric("dvfsd_pending_restores") == 1)
        daemon.wait_until(lambda: daemon.metric("dvfsd_loop_cycles_total") > 12)
        standin.fail_init(None)
        daemon.wait_until(lambda: gpu.lock_mhz is None and daemon.metric("dvfsd_gpu_up"))
        daemon.wait_until(lambda: daemon.metric("dvfsd_pending_restores") == 0)
        assert daemon.log().count("Waiting for the driver") == 1


def test_a_replaced_driver_library_is_loaded_by_starting_again_in_place(standin, tmp_path):
    standin.add("h100")
    library = shutil.copytree(standin.library_dir, tmp_path / "lib") / LIBRARY_NAME
    standin.fail_init(Code.LIB_RM_VERSION_MISMATCH)
    with running_daemon(tmp_path, env={"LD_LIBRARY_PATH": str(library.parent)}) as daemon:
        shutil.copy(library, tmp_path / "upgrade").replace(library)
        daemon.wait_until(lambda: daemon.log().count("serving metrics") == 2)
        standin.fail_init(None)
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up"))
        assert daemon.log().count("starting again") == 1


def test_systemd_hears_of_each_stage(standin, tmp_path, runtime_dir):
    standin.add("h100")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(runtime_dir / "notify"))
        manager.settimeout(PATIENCE_S)

        def heard_until(message):
            return list(iter(lambda: manager.recv(1000).decode(), message))

        with running_daemon(tmp_path, env={"NOTIFY_SOCKET": manager.getsockname()}) as daemon:
            assert "STATUS=GPUs: 0 controlled, 1 observed, 0 down" in heard_until("READY=1")
            heard_until("WATCHDOG=1")
            daemon.reload("not: valid\n")
            assert "RELOADING=1" in heard_until("READY=1")
            assert daemon.stop() == 0
            assert "READY=1" not in heard_until("STOPPING=1")


def test_a_reload_that_a_slow_loop_adopts_late_is_not_reported_as_refused(standin, tmp_path, monkeypatch):
    standin.add("h100")
    program = """
import time
from dvfsd.cli.main import main
from dvfsd.daemon import loop
from dvfsd.daemon import services
def start_reload(self, real=services.Services.start_reload):
    real(self)
    time.sleep(loop.ASK_TIMEOUT_S + 1)
services.Services.start_reload = start_reload
main()
"""
    monkeypatch.setattr(support, "DVFSD", (sys.executable, "-c", program))
    with running_daemon(tmp_path) as daemon:
        daemon.reload(CONTROL)
        daemon.wait_until(lambda: "configuration" in daemon.log())
        assert "reloaded the configuration" in daemon.log()


def test_the_status_waits_for_a_slow_loop_that_a_scrape_would_not_wait_for(standin, tmp_path, monkeypatch):
    standin.add("h100", "memory")
    program = """
import time
from dvfsd.cli.main import main
from dvfsd.daemon import loop
def publish(self, real=loop.Loop.publish):
    if self._snapshot.health.cycles != self._cycles:
        time.sleep(2 * loop.SCRAPE_PATIENCE_S)
    return real(self)
loop.Loop.publish = publish
main()
"""
    monkeypatch.setattr(support, "DVFSD", (sys.executable, "-c", program))
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_caps(daemon, *standin.gpus)
        assert daemon.status().gpus[0].reason.startswith("Capped")


@pytest.mark.parametrize("fault", ["raise RuntimeError('a bug')", "time.sleep(600)"])
def test_a_loop_that_crashes_or_stalls_leaves_no_cap(standin, tmp_path, monkeypatch, fault):
    gpu, trigger = standin.add("h100", "memory"), tmp_path / "trigger"
    program = f"""
import os, time
from dvfsd.cli.main import main
from dvfsd.engine.engine import Engine
def cycle(*args, real=Engine.cycle):
    if os.path.exists({str(trigger)!r}):
        {fault}
    return real(*args)
Engine.cycle = cycle
main()
"""
    monkeypatch.setattr(support, "DVFSD", (sys.executable, "-c", program))
    with running_daemon(tmp_path, CONTROL + "gpu_power_budget_watts: 600\n") as daemon:
        wait_for_caps(daemon, gpu)
        trigger.touch()
        daemon.wait_until(lambda: gpu.lock_mhz is None)
        if "raise" in fault:
            assert daemon.process.wait(PATIENCE_S) == 1
            assert gpu.power_limit_w == 700
        else:
            assert gpu.power_limit_w == 600  # The daemon still runs, so its budget stands.
            assert daemon.metric("dvfsd_gpu_up") == 0
            assert daemon.metric("dvfsd_loop_lag_seconds") > 3


def test_a_stop_restores_a_card_that_hangs_only_in_reads_and_names_one_that_hangs_in_all(standin, tmp_path):
    gpus = [standin.add("h100", "memory") for _ in range(3)]
    _, hung, unreadable = gpus
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_caps(daemon, *gpus)
        hung.hang()
        unreadable.hang("GetUtilizationRates")
        daemon.wait_until(lambda: hung.hung_calls and unreadable.hung_calls)
        assert daemon.stop() == 1
    assert [gpu for gpu in gpus if gpu.lock_mhz] == [hung]
    assert f"could not restore {hung.uuid}." in daemon.log()


def test_a_refused_lever_is_reported_once_and_not_tried_again_until_a_reload(standin, tmp_path):
    gpus = [standin.add("h100", "memory") for _ in range(2)]
    for gpu in gpus:
        gpu.fail(Code.NO_PERMISSION, "SetGpuLockedClocks", times=1)
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_for_log("was refused")
        cycles = daemon.metric("dvfsd_loop_cycles_total")
        daemon.wait_until(lambda: daemon.metric("dvfsd_loop_cycles_total") > cycles + 12)
        assert len(daemon.metrics("dvfsd_gpu_info", lever="none")) == len(standin.writes()) == 2
        [problem] = daemon.status().problems
        assert problem.startswith("GPU 0, 1: ") and "no permission" in problem
        assert daemon.log().count("was refused") == 1
        daemon.reload(CONTROL)
        wait_for_caps(daemon, *gpus)
