"""One bad card among eight costs only itself. benchmarks/faults.py times the same faults."""

import pytest

from dvfsd.daemon.workers.worker import SILENCE_S
from testbed.daemon import running_daemon
from testbed.field import (
    CONTROL,
    FAULTS,
    capping,
    log_lines,
    metric,
    status,
    wait_for_age,
    wait_for_cap,
    wait_for_up,
)
from testbed.standin import Code
from testbed.standin.state import DRIVERS


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rest_are_tuned_and_restored_and_the_bad_card_rejoins(standin, tmp_path, fault):
    bad, *others = (standin.add("h100", "memory") for _ in range(8))
    with capping(tmp_path, bad, *others) as daemon:
        FAULTS[fault](bad)
        for gpu in others:
            gpu.run("compute")
        daemon.wait_until(lambda: metric(daemon, bad, "up") == 0)
        wait_for_cap(daemon, "compute", *others)
        assert [series.value for series in daemon.metrics("dvfsd_gpu_up")] == [0] + [1] * 7
        assert metric(daemon, bad, "power_watts") is None
        assert bad.hung_calls == (fault == "hung")  # Neither polls nor scrapes pile up behind it.

        bad.run("compute")
        bad.recover()
        wait_for_cap(daemon, "compute", bad)
        wait_for_up(daemon, *[1] * 8)

        FAULTS[fault](bad)
        daemon.stop()
    assert [gpu.lock_mhz for gpu in others] == [None] * 7
    assert "Traceback" not in daemon.log()
    bad.recover()
    assert daemon.cli("restore").returncode == 0
    assert bad.lock_mhz is None


def test_a_handle_that_fails_from_the_start_is_down_until_it_returns(standin, tmp_path):
    lost, hung, good = (standin.add("h100", "memory") for _ in range(3))
    lost.fail(Code.UNKNOWN)
    hung.hang()
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_cap(daemon, "memory", good)
        wait_for_up(daemon, 0, 0, 1)
        lost.recover()
        hung.recover()
        wait_for_cap(daemon, "memory", lost, hung)
        wait_for_up(daemon, 1, 1, 1)


def test_a_setter_that_hangs_stops_no_other_card_and_is_undone(standin, tmp_path):
    hung, good = standin.add("h100", "memory"), standin.add("h100", "memory")
    hung.hang("SetGpuLockedClocks")
    with capping(tmp_path, good) as daemon:
        daemon.wait_until(lambda: hung.hung_calls and metric(daemon, hung, "up") == 0)
        assert daemon.stop() == 1  # Its write may yet land, so the journal keeps it.
    assert good.lock_mhz is None
    hung.recover()
    assert daemon.cli("restore").returncode == 0
    assert [write.call for write in hung.writes()] == ["ResetGpuLockedClocks"]


def test_access_that_is_revoked_while_running_is_named(standin, tmp_path):
    gpus = [standin.add("h100", "memory") for _ in DRIVERS]
    with capping(tmp_path, *gpus) as daemon:
        for gpu in gpus:
            gpu.fail(Code.UNKNOWN)
        for gpu in gpus:
            line, *_ = daemon.wait_until(lambda gpu=gpu: log_lines(daemon, gpu, "down: "))
            assert "device nodes are hidden" in line
            assert "DeviceAllow" in status(daemon, gpu).reason


def test_a_mig_card_is_not_down_for_lack_of_utilization(standin, tmp_path):
    for _ in DRIVERS:
        standin.add("mig", "compute")
    with running_daemon(tmp_path, CONTROL) as daemon:
        wait_for_age(daemon, 2 * SILENCE_S)
        assert [series.value for series in daemon.metrics("dvfsd_gpu_up")] == [1] * len(DRIVERS)
