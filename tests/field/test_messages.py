"""Each common mistake gets one message that names its cause and its fix, and no traceback."""

import socket
import subprocess

import pytest

from testbed.daemon import DVFSD, PATIENCE_S, DaemonProcess, running_daemon
from testbed.field import CONTROL, let_run
from testbed.standin import Code


def assert_one_message(output, cause, fix):
    [message] = [line for line in output.splitlines() if cause in line]
    assert fix in message
    assert "Traceback" not in output


def failed_start(folder, config):
    daemon = DaemonProcess(folder, config)
    try:
        return daemon.process.wait(PATIENCE_S), daemon.log()
    finally:
        daemon.kill()


def test_no_driver(tmp_path):
    with running_daemon(tmp_path) as daemon:
        assert daemon.stop() == 0
    assert_one_message(daemon.log(), "no NVIDIA driver is installed", "--simulate")


def test_no_permission_to_read(standin, tmp_path):
    standin.fail_init(Code.NO_PERMISSION)
    with running_daemon(tmp_path) as daemon:
        assert daemon.stop() == 0
    assert_one_message(daemon.log(), "no permission", "root")


def test_no_permission_to_set_clocks(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    gpu.fail(Code.NO_PERMISSION, "Set")
    with running_daemon(tmp_path, CONTROL) as daemon:
        daemon.wait_until(gpu.writes)
        let_run(daemon, 3)
        assert daemon.stop() == 0
    assert_one_message(daemon.log(), "cannot lock the clocks of GPU 0: no permission", "root")


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        exit_status, log = failed_start(tmp_path, f"listen: {address}\n")
    assert exit_status == 1
    assert_one_message(log, address, "listen")


@pytest.mark.parametrize(
    ("config", "cause", "fix"),
    [
        ("slowdown_budget: 5\n", "ambiguous", "5%"),
        ("slowdown_buget: 5%\n", "slowdown_buget", "slowdown_budget"),
    ],
)
def test_a_bad_configuration(tmp_path, config, cause, fix):
    exit_status, log = failed_start(tmp_path, config)
    assert (exit_status, len(log.splitlines())) == (2, 1)
    assert "config.yaml" in log
    assert_one_message(log, cause, fix)


def test_a_bad_trace(tmp_path):
    (tmp_path / "trace.csv").write_text("t_s,util_gpu_pct\n0.0,100\n0.2,busy\n")
    replay = subprocess.run([*DVFSD, "replay", tmp_path / "trace.csv"], capture_output=True, text=True)
    assert replay.returncode == 2
    assert_one_message(replay.stderr, "row 3", "leave it empty")
