"""What the daemon tells a service manager: its readiness, and whether to start it again."""

import os
import socket
import subprocess
from contextlib import suppress

import pytest

from testbed.daemon import CHECKOUT, DVFSD, PATIENCE_S, running_daemon


def test_readiness_is_sent_again_once_a_full_queue_has_room(tmp_path, runtime_dir):
    address = str(runtime_dir / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address)
        with suppress(BlockingIOError):
            while True:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other_service:
                    other_service.sendto(b"noise", socket.MSG_DONTWAIT, address)
        with running_daemon(tmp_path, args=["--simulate", "h100"], env={"NOTIFY_SOCKET": address}) as daemon:
            cycles = daemon.metric("dvfsd_loop_cycles_total")
            daemon.wait_until(lambda: daemon.metric("dvfsd_loop_cycles_total") > cycles + 1)
            manager.settimeout(PATIENCE_S)
            heard = []
            while heard.count("WATCHDOG=1") < 2:
                heard.append(manager.recv(1000).decode())
    assert heard.count("READY=1") == 1
    assert sum(message.startswith("STATUS=") for message in heard) == 1


@pytest.mark.parametrize(
    ("config", "manager", "exit_status"),
    [
        pytest.param(None, True, 1, id="late configuration"),
        pytest.param("gpus: [{match: {index: 0}, profile: ours}]", True, 1, id="late profile"),
        pytest.param("mode: wrong", True, 2, id="bad configuration"),
        pytest.param(None, False, 2, id="a person's wrong path"),
    ],
)
def test_a_start_is_worth_retrying_while_a_file_has_yet_to_come(tmp_path, config, manager, exit_status):
    file = tmp_path / "config.yaml"
    if config:
        file.write_text(config)
    env = os.environ | ({"NOTIFY_SOCKET": str(tmp_path / "notify")} if manager else {})
    done = subprocess.run([*DVFSD, "run", "--config", file], env=env, cwd=CHECKOUT, capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (exit_status, 1)
