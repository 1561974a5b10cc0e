"""A daemon that is stopped for a while, as by a debugger or a cgroup's freezer."""

import signal
import time

import pytest

from dvfsd.daemon.workers.worker import SILENCE_S
from testbed.daemon import running_daemon
from testbed.field import energies_j, let_run, metric

STOP_S = SILENCE_S + 2


def busy_s(daemon, gpu):
    return metric(daemon, gpu, "busy_seconds_total")


def test_a_stop_invents_no_energy_and_no_busy_time_and_no_gpu_is_called_hung(standin, tmp_path):
    gpu = standin.add("h100", "idle")
    with running_daemon(tmp_path) as daemon:
        let_run(daemon, 1)
        served_before_j, used_before_j = energies_j(daemon, gpu)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(STOP_S)
        gpu.run("compute")
        resumed_s = time.monotonic()
        daemon.process.send_signal(signal.SIGCONT)
        daemon.wait_until(lambda: busy_s(daemon, gpu))
        gpu.run("idle")
        assert busy_s(daemon, gpu) <= time.monotonic() - resumed_s
        let_run(daemon, 1)
        served_j, used_j = energies_j(daemon, gpu)
        # The margin is a second of the busy card.
        assert served_j - served_before_j == pytest.approx(used_j - used_before_j, abs=500)
        assert metric(daemon, gpu, "gap_seconds_total") >= STOP_S
        daemon.wait_for_log("no readings")
        assert "hung" not in daemon.log()
