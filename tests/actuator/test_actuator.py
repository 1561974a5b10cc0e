"""The actuator through the real pynvml, on the stand-in library."""

import shutil
import threading

import pytest

from dvfsd.actuator.journal import CardBusy, Journal, JournalError
from dvfsd.base.errors import DvfsdError, GpuError
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import FULL_SPEED, Lever, Setting
from dvfsd.sampler.sampler import POLL_S, Sampler
from testbed.daemon import wait_until
from testbed.standin import Code
from tests.support.actuator import actuator_for, strand

CAP = Setting(cap_mhz=1005)


@pytest.fixture
def journal(runtime_dir):
    return Journal(runtime_dir)


@pytest.fixture
def gpu(standin):
    return standin.add("h100", work="memory")


@pytest.fixture
def actuator(gpu):
    with actuator_for(gpu) as actuator:
        yield actuator
        gpu.recover()


def break_journal(journal):
    """In a way that stops root too."""
    shutil.rmtree(journal.folder, ignore_errors=True)
    journal.folder.touch()


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("h100", CAP),
        ("p100", Setting(cap_mhz=900)),
        ("gtx1080ti", Setting(power_limit_w=150)),
        ("v100", Setting(1005, 200)),
    ],
)
def test_each_lever_is_journalled_written_once_and_undone(standin, journal, kind, setting):
    gpu = standin.add(kind)
    found = gpu.settings()
    actuator = actuator_for(gpu)
    actuator.apply(setting)
    assert gpu.settings() != found
    assert len(gpu.writes()) == len(journal.entries())

    actuator.apply(setting)
    assert len(gpu.writes()) == len(journal.entries())

    actuator.apply(FULL_SPEED)
    assert (gpu.settings(), journal.entries(), actuator.setting) == (found, [], FULL_SPEED)
    assert actuator.clock_changes == (2 if setting.cap_mhz else 0)


def test_full_speed_on_an_untouched_card_writes_nothing(gpu, actuator, runtime_dir):
    actuator.apply(FULL_SPEED)
    actuator.close()
    assert gpu.writes() == []
    assert list(runtime_dir.iterdir()) == []


@pytest.mark.parametrize(("asked_mhz", "cap_mhz"), [(1019, 1005), (1, 345), (9000, 1980)])
def test_a_cap_is_a_ceiling_on_a_supported_clock(gpu, actuator, asked_mhz, cap_mhz):
    actuator.apply(Setting(asked_mhz))
    assert gpu.lock_mhz == (345, cap_mhz)
    assert actuator.setting == Setting(cap_mhz)


def test_a_cap_is_never_the_default_application_clock_which_would_let_the_card_boost(standin):
    gpu = standin.add("v100", default_mhz=1305)
    mem_mhz, default_mhz = gpu.application_mhz
    gpu.application_mhz = (mem_mhz, 1530)
    with actuator_for(gpu, Lever.APPLICATION_CLOCKS) as actuator:
        actuator.apply(Setting(default_mhz))
        assert default_mhz - 30 < gpu.application_mhz[1] < default_mhz


def test_a_cap_on_a_card_with_no_clock_lever_is_an_error(standin):
    gpu = standin.add("gtx1080ti")
    with pytest.raises(DvfsdError, match="no lever"):
        actuator_for(gpu).apply(CAP)
    assert gpu.writes() == []


def test_a_limit_stays_between_the_cards_minimum_and_the_limit_as_found(gpu, actuator):
    gpu.power_limit_w = 500
    for asked_w, limit_w in [(600, 500), (10, 200), (350.9, 350), (600, 500)]:
        actuator.apply(Setting(power_limit_w=asked_w))
        assert gpu.power_limit_w == limit_w
    assert actuator.setting == FULL_SPEED


@pytest.mark.parametrize("theirs_w", [250, 400, 650])
@pytest.mark.parametrize("later_w", [[], [300], [220, 690]])
def test_an_administrators_limit_becomes_the_limit_as_found(gpu, actuator, theirs_w, later_w):
    actuator.apply(Setting(power_limit_w=400))
    actuator.apply(Setting(power_limit_w=300))
    gpu.power_limit_w = theirs_w
    for asked_w in later_w:
        actuator.apply(Setting(power_limit_w=asked_w))
        assert gpu.power_limit_w == min(asked_w, theirs_w)
    actuator.close()
    assert gpu.power_limit_w == theirs_w


def test_a_sites_application_clocks_are_never_raised_and_come_back(standin):
    gpu = standin.add("p100")
    with actuator_for(gpu) as actuator:
        actuator.apply(Setting(1000))
    site_mhz = gpu.application_mhz = gpu.writes()[0].args
    with actuator_for(gpu) as actuator:
        actuator.apply(Setting(1100))
        assert gpu.application_mhz == site_mhz
        actuator.apply(Setting(800))
        assert gpu.application_mhz[1] <= 800
    assert gpu.application_mhz == site_mhz


def test_nothing_is_set_if_the_journal_cannot_be_written(gpu, actuator, journal):
    break_journal(journal)
    with pytest.raises(JournalError, match="cannot write the journal"):
        actuator.apply(Setting(1005, 300))
    assert gpu.writes() == []


def test_a_journal_that_breaks_later_ends_in_full_speed(gpu, actuator, journal):
    actuator.apply(CAP)
    break_journal(journal)
    with pytest.raises(JournalError):
        actuator.apply(Setting(1500))
    assert gpu.lock_mhz is None
    assert actuator.setting == FULL_SPEED


@pytest.mark.parametrize("code", [Code.NOT_SUPPORTED, Code.NO_PERMISSION])
def test_a_refused_lever_is_reported_and_no_other_is_tried(gpu, actuator, journal, code):
    gpu.fail(code, "LockedClocks")
    for _ in range(3):
        with pytest.raises(DvfsdError):
            actuator.apply(CAP)
    assert [write.call for write in gpu.writes()] == ["SetGpuLockedClocks"]
    assert list(actuator.refusals) == [Lever.LOCKED_CLOCKS]
    assert journal.entries() == []

    actuator.apply(Setting(power_limit_w=300))
    assert gpu.power_limit_w == 300


def test_a_cap_that_fails_gives_way_to_full_speed_and_is_tried_again(gpu, actuator):
    actuator.apply(CAP)
    gpu.fail(Code.UNKNOWN, "SetGpuLockedClocks", times=1)
    with pytest.raises(GpuError):
        actuator.apply(Setting(1500))
    assert (gpu.lock_mhz, actuator.write_failures) == (None, 1)
    actuator.apply(Setting(1500))
    assert gpu.lock_mhz == (345, 1500)


def test_a_limit_that_fails_keeps_the_last_one(gpu, actuator):
    actuator.apply(Setting(power_limit_w=400))
    gpu.fail(Code.UNKNOWN, "SetPowerManagementLimit", times=1)
    with pytest.raises(GpuError):
        actuator.apply(Setting(1005, 300))
    assert actuator.setting == Setting(1005, 400)
    actuator.close()
    assert gpu.power_limit_w == 700


def test_a_failed_undo_stays_journalled_and_is_retried(gpu, actuator, journal):
    actuator.apply(Setting(1005, 300))
    gpu.fail(Code.UNKNOWN, "ResetGpuLockedClocks", times=1)
    with pytest.raises(GpuError):
        actuator.apply(FULL_SPEED)
    assert actuator.undo_pending
    assert [entry.lever for entry in journal.entries()] == [Lever.LOCKED_CLOCKS]
    assert actuator.setting == CAP

    actuator.apply(FULL_SPEED)
    assert (gpu.lock_mhz, actuator.undo_pending, journal.entries()) == (None, False, [])


def test_an_undo_that_fails_at_close_is_left_to_the_journal(gpu, actuator, journal):
    actuator.apply(CAP)
    assert journal.orphans() == set()
    gpu.fail(Code.GPU_IS_LOST)
    with pytest.raises(GpuError):
        actuator.close()
    assert journal.orphans() == {gpu.uuid}


def test_a_write_that_returns_after_close_undoes_itself(gpu, actuator, journal):
    gpu.hang("SetGpuLockedClocks")
    worker = threading.Thread(target=actuator.apply, args=(CAP,))
    worker.start()
    wait_until(lambda: gpu.hung_calls)
    actuator.close()
    assert [entry.pending for entry in journal.entries()] == [(345, 1005)]
    assert journal.orphans() == set()

    gpu.recover()
    worker.join()
    actuator.apply(CAP)
    assert [write.call for write in gpu.writes()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]
    assert journal.entries() == []


def test_a_hung_card_does_not_hold_up_another(standin, gpu, actuator):
    other = standin.add("h100")
    gpu.hang("SetGpuLockedClocks")
    worker = threading.Thread(target=actuator.apply, args=(CAP,))
    worker.start()
    wait_until(lambda: gpu.hung_calls)
    with actuator_for(other) as second:
        second.apply(CAP)
        assert other.lock_mhz == (345, 1005)
    gpu.recover()
    worker.join()


def test_two_actuators_cannot_hold_one_card(gpu, actuator):
    actuator.apply(CAP)
    with actuator_for(gpu) as second:
        with pytest.raises(CardBusy):
            second.apply(Setting(600))
        assert gpu.lock_mhz == (345, 1005)
        actuator.apply(FULL_SPEED)
        second.apply(Setting(600))
        assert gpu.lock_mhz == (345, 600)


def test_a_limit_left_by_a_crash_is_not_taken_for_the_limit_as_found(gpu):
    strand([gpu], Setting(power_limit_w=300))
    with actuator_for(gpu) as actuator:
        actuator.apply(Setting(power_limit_w=250))
    assert gpu.power_limit_w == 700


@pytest.fixture
def work(gpu, actuator):
    """A worker's loop, with time passed in."""
    driver = NvmlDriver()
    driver.connect()
    sampler = Sampler(driver.open(gpu.index), lambda pid: None)
    now_s = 0.0

    def work(setting, for_s=8):
        nonlocal now_s
        for _ in range(round(for_s / POLL_S)):
            now_s += POLL_S
            actuator.watch(sampler.poll(now_s, actuator.setting))
            actuator.apply(setting)

    return work


def test_a_lock_that_was_there_first_is_never_touched(gpu, actuator, work):
    gpu.lock_mhz = (1200, 1200)
    work(CAP)
    assert "1200 MHz" in actuator.other_owner
    assert gpu.writes() == []

    gpu.lock_mhz = None
    work(CAP)
    assert (actuator.other_owner, gpu.lock_mhz) == ("", (345, 1005))


def test_a_lock_that_replaces_ours_is_left_for_good(gpu, actuator, journal, work):
    work(CAP)
    gpu.lock_mhz = (1500, 1500)
    work(CAP)
    assert actuator.other_owner
    assert (actuator.setting, journal.entries()) == (FULL_SPEED, [])
    actuator.close()
    assert gpu.lock_mhz == (1500, 1500)


def test_a_lower_lock_is_left_while_ours_stays_journalled(gpu, actuator, journal, work):
    work(CAP)
    gpu.lock_mhz = (600, 600)
    work(CAP)
    work(FULL_SPEED)
    assert actuator.other_owner
    assert gpu.lock_mhz == (600, 600)
    assert journal.entries()
    actuator.close()
    assert gpu.lock_mhz is None


def test_a_cap_that_the_card_ignores_is_reset(gpu, actuator, work):
    gpu.ignore_settings()
    work(CAP, for_s=30)
    assert actuator.other_owner
    assert [write.call for write in gpu.writes()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]
