"""Deep idle in a real daemon, on the stand-in library."""

from testbed.daemon import running_daemon
from testbed.standin import Code


def test_cards_sleep_wake_and_are_restored_each_as_it_must(standin, tmp_path):
    asked, hung, crashed, display, refusing = (standin.add("l40s", "idle") for _ in range(5))
    hopper = standin.add("h100", "idle")
    display.plug_in_display()
    refusing.fail(Code.NOT_SUPPORTED, "MemoryLockedClocks")
    found = standin.settings()
    with running_daemon(tmp_path, "mode: control\npolicy: fixed\ndeep_idle_after: 10s\n") as daemon:
        daemon.wait_until(lambda: all(gpu.memory_lock_mhz == 405 for gpu in (asked, hung, crashed)))
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_memory_clock_cap_hertz", gpu="0") == 405e6)
        daemon.wait_until(lambda: daemon.status().gpus[refusing.index].memory_lock_refused)
        assert daemon.status().problems == ()
        assert "the driver refused" in daemon.cli("doctor").stdout

        asked.run("compute")
        daemon.wait_until(lambda: (asked.lock_mhz, asked.memory_lock_mhz) == (None, None))
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_delay_seconds_total", gpu="0") > 0)

        hung.hang("GetUtilizationRates")
        daemon.wait_until(lambda: (hung.lock_mhz, hung.memory_lock_mhz) == (None, None))
        assert hung.hung_calls == 1
        hung.recover()

        daemon.kill()
        assert crashed.memory_lock_mhz == 405
        assert daemon.cli("restore").returncode == 0
    assert standin.settings() == found
    assert display.writes() == []
    assert not any("Memory" in write.call for write in hopper.writes())
