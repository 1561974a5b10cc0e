"""The memory lock, through the real pynvml on the stand-in library."""

import itertools
import json

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.actuator.restore import restore_journal
from dvfsd.base.errors import GpuError
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting
from dvfsd.sampler.sampler import POLL_S, Sampler
from testbed.standin import Code
from tests.support.actuator import actuator_for, strand

ASLEEP = Setting(cap_mhz=210, memory_mhz=405)


@pytest.fixture
def gpu(standin):
    return standin.add("l40s", "idle")


@pytest.fixture
def actuator(gpu):
    with actuator_for(gpu) as actuator:
        yield actuator
        gpu.recover()


@pytest.fixture
def keep_asking(gpu, actuator):
    """Polls for some seconds, under a loop that has stalled with deep idle as its last order."""
    driver, polls = NvmlDriver(), itertools.count()
    driver.connect()
    sampler = Sampler(driver.open(gpu.index), lambda pid: None)

    def run(seconds):
        for _ in range(round(seconds / POLL_S)):
            actuator.watch(sampler.poll(next(polls) * POLL_S, actuator.setting))
            actuator.apply(ASLEEP)

    return run


def calls(gpu):
    return [write.call for write in gpu.writes()]


@pytest.mark.parametrize(("kind", "lockable"), [("l40s", (405, 9001)), ("h100", None), ("rtx2080ti", None)])
def test_only_a_card_that_should_take_the_lock_offers_it(standin, kind, lockable):
    standin.add(kind)
    driver = NvmlDriver()
    driver.connect()
    assert driver.open(0).card.memory_range_mhz == lockable


def test_the_memory_is_locked_last_and_reset_first(gpu, actuator, runtime_dir):
    actuator.apply(ASLEEP)
    assert (actuator.setting, gpu.lock_mhz, gpu.memory_lock_mhz) == (ASLEEP, (210, 210), 405)
    actuator.apply(ASLEEP)
    actuator.apply(FULL_SPEED)
    assert calls(gpu) == [
        "SetGpuLockedClocks",
        "SetMemoryLockedClocks",
        "ResetMemoryLockedClocks",
        "ResetGpuLockedClocks",
    ]
    assert Journal(runtime_dir).entries() == []


@pytest.mark.parametrize("news", ["work", "video", "nonsense"])
def test_one_reading_that_is_not_idle_wakes_the_card_against_its_orders(gpu, keep_asking, news):
    keep_asking(2)
    assert gpu.memory_lock_mhz == 405
    if news == "nonsense":
        gpu.report_nonsense()
    else:
        gpu.run({"work": "compute"}.get(news, news))
    keep_asking(5 if news == "video" else POLL_S)  # The video engines are read only that often.
    assert (gpu.lock_mhz, gpu.memory_lock_mhz) == (None, None)


def test_a_pause_in_the_work_does_not_bring_back_an_old_order(gpu, keep_asking):
    keep_asking(2)
    gpu.run("compute")
    keep_asking(POLL_S)
    gpu.run("idle")
    keep_asking(4)
    assert calls(gpu).count("SetMemoryLockedClocks") == 1


def test_a_reset_that_fails_frees_the_other_lock_and_is_tried_again(gpu, actuator, keep_asking):
    keep_asking(1)
    gpu.fail(Code.UNKNOWN, "ResetMemoryLockedClocks", times=1)
    gpu.run("compute")
    with pytest.raises(GpuError):
        keep_asking(POLL_S)
    assert (gpu.lock_mhz, gpu.memory_lock_mhz, actuator.must_wake) == (None, 405, True)
    keep_asking(POLL_S)
    assert (gpu.memory_lock_mhz, actuator.must_wake) == (None, False)


def test_a_lock_whose_write_failed_is_reset_in_case_it_landed(gpu, actuator):
    gpu.fail(Code.TIMEOUT, "SetMemoryLockedClocks")
    with pytest.raises(GpuError):
        actuator.apply(ASLEEP)
    assert calls(gpu)[-1] == "ResetMemoryLockedClocks"


def test_a_refusal_is_no_failure_and_is_not_asked_for_twice(gpu, actuator, runtime_dir):
    gpu.fail(Code.NOT_SUPPORTED, "MemoryLockedClocks")
    actuator.apply(ASLEEP)
    actuator.apply(ASLEEP)
    assert (set(actuator.refusals), actuator.write_failures) == ({Lever.MEMORY_LOCK}, 0)
    assert calls(gpu) == ["SetGpuLockedClocks", "SetMemoryLockedClocks"]
    assert [entry.lever for entry in Journal(runtime_dir).entries()] == [Lever.LOCKED_CLOCKS]


@pytest.mark.parametrize("theirs_mhz", [405, 810, 5001])
def test_a_lock_that_was_there_first_is_left_alone(gpu, actuator, theirs_mhz):
    gpu.memory_lock_mhz = theirs_mhz
    actuator.apply(ASLEEP)
    actuator.close()
    assert gpu.memory_lock_mhz == theirs_mhz
    assert not any("Memory" in call for call in calls(gpu))


def test_a_card_under_somebody_elses_sm_lock_does_not_sleep(gpu, keep_asking):
    gpu.lock_mhz = (1500, 1500)
    keep_asking(8)
    assert gpu.writes() == []


def test_a_lock_that_replaces_ours_is_left_alone(gpu, actuator, keep_asking):
    keep_asking(2)
    gpu.memory_lock_mhz = 5001
    keep_asking(8)
    actuator.close()
    assert (gpu.lock_mhz, gpu.memory_lock_mhz) == (None, 5001)


def test_a_clock_that_a_display_has_raised_is_not_taken_for_another_lock(gpu, keep_asking):
    keep_asking(5.4)  # The display has just been looked for, so it is found as late as it can be.
    gpu.plug_in_display()
    gpu.memory_lock_mhz = 810
    keep_asking(8)
    assert gpu.memory_lock_mhz is None


def test_a_clock_that_the_driver_chose_for_our_lock_is_not_taken_for_another(gpu, actuator, keep_asking):
    keep_asking(POLL_S)
    gpu.memory_lock_mhz = 810
    keep_asking(10)
    actuator.close()
    assert gpu.memory_lock_mhz is None


def test_waking_from_outside_keeps_the_power_limit(gpu, actuator):
    asleep = Setting(210, 200, 405)
    actuator.apply(asleep)
    actuator.wake()
    actuator.apply(asleep)
    assert (gpu.lock_mhz, gpu.memory_lock_mhz, gpu.power_limit_w) == (None, None, 200)


def test_only_a_memory_lock_needs_a_release_that_reads_format_2(standin, gpu, runtime_dir):
    found, journal = standin.settings(), Journal(runtime_dir)
    strand([gpu], Setting(210, 200, 405))
    formats = {
        path.stem.split("@")[1]: json.loads(path.read_text())["format"] for path in journal.folder.iterdir()
    }
    assert formats == {"locked_clocks": 1, "power_limit": 1, "memory_lock": 2}
    assert restore_journal(NvmlDriver(), journal).restored == (gpu.uuid,)
    assert standin.settings() == found


def test_the_lowest_cap_is_reset_even_if_the_driver_shows_a_floor_above_it(standin):
    gpu = standin.add("l40s", "idle", driver=580, shows_lock=True)
    with actuator_for(gpu) as actuator:
        actuator.apply(ASLEEP)
        gpu.lock_mhz = (420, 2520)
    assert gpu.lock_mhz is None
