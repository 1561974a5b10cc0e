"""What the daemon tells a service manager that is too busy to listen."""

import socket
from contextlib import suppress

from testbed.daemon import PATIENCE_S, running_daemon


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
