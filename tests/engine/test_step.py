"""Orders carried out through the real pynvml, on the stand-in NVML."""

import shutil
from functools import partial

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.engine.engine import Condition
from dvfsd.engine.orders import HANDS_OFF, Orders
from dvfsd.engine.step import BORROWED, GpuStep
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import Lever, Setting
from testbed.standin import Code

BOTH = Setting(1005, 200)


@pytest.fixture
def gpu(standin):
    return standin.add("v100", "memory")


@pytest.fixture
def step(gpu, runtime_dir):
    driver = NvmlDriver()
    driver.connect()
    found = gpu.settings()
    controls = partial(driver.controls, 0)
    step = GpuStep(driver.open(0), lambda pid: None, controls, Journal(runtime_dir), lambda: 0, Condition())
    yield step
    step.obey(HANDS_OFF, 0)
    assert (gpu.settings(), Journal(runtime_dir).entries()) == (found, [])


def test_a_change_of_lever_moves_the_cap_and_never_lifts_the_power_limit(step, gpu):
    step.obey(Orders(Lever.LOCKED_CLOCKS, BOTH), 0)
    step.obey(Orders(Lever.APPLICATION_CLOCKS, BOTH), 0)
    assert (gpu.lock_mhz, gpu.application_mhz[1], step.setting) == (None, 1005, BOTH)
    step.obey(Orders(Lever.NONE, Setting(None, 200)), 0)
    assert gpu.application_mhz[1] > 1005
    assert [write.args for write in gpu.writes() if "Power" in write.call] == [(200_000,)]


@pytest.mark.parametrize(("budgeted", "left"), [(True, Setting(None, 200)), (False, Setting())])
def test_unwatched_orders_keep_only_a_budgets_limit(step, budgeted, left):
    orders = Orders(Lever.LOCKED_CLOCKS, BOTH, budgeted)
    step.obey(orders, 0)
    step.obey(orders.unwatched(), 0)
    assert step.setting == left
    assert HANDS_OFF.unwatched() == HANDS_OFF


def test_a_card_that_another_command_keeps_is_left_to_it(step, gpu, runtime_dir):
    orders = Orders(Lever.LOCKED_CLOCKS, BOTH)
    with Journal(runtime_dir).keeping(gpu.uuid):
        for now_s in (0, 10, 20):
            step.obey(orders, now_s)
            assert (gpu.writes(), step.condition.other_owner) == ([], BORROWED)
    step.obey(orders, 30)
    assert (step.setting, step.condition.other_owner) == (BOTH, "")


@pytest.mark.parametrize("deleted", [".", "journal", "claims"])
def test_what_is_deleted_from_the_journal_is_put_back(step, gpu, runtime_dir, deleted):
    orders, journal = Orders(Lever.LOCKED_CLOCKS, BOTH), Journal(runtime_dir)
    step.obey(orders, 0)
    entries, writes = journal.entries(), gpu.writes()
    shutil.rmtree(runtime_dir / deleted)
    step.clear_leftovers(bool(journal.orphans()), 10)
    step.obey(orders, 10)
    assert (journal.entries(), journal.orphans(), gpu.writes()) == (entries, set(), writes)


def test_an_undo_of_leftovers_stays_pending_until_it_succeeds(step, gpu, runtime_dir):
    step.obey(Orders(Lever.LOCKED_CLOCKS, BOTH), 0)
    gpu.fail(Code.TIMEOUT, "Reset")
    step.close()
    step.clear_leftovers(True, 0)
    # While that attempt held the claim, a look at the journal would have found no orphan.
    step.clear_leftovers(False, 1)
    assert step.undo_pending
    gpu.recover()
    step.clear_leftovers(False, 10)
    assert (step.undo_pending, gpu.lock_mhz) == (False, None)


def test_settings_whose_journal_cannot_be_put_back_are_lifted(step, gpu, runtime_dir):
    found, orders = gpu.settings(), Orders(Lever.LOCKED_CLOCKS, BOTH)
    step.obey(orders, 0)
    shutil.rmtree(runtime_dir / "journal")
    (runtime_dir / "journal").touch()
    step.obey(orders, 10)
    assert (gpu.settings(), step.setting) == (found, Setting())
    assert "cannot write the journal" in step.condition.write_problem


def test_a_refused_lever_stays_off_until_a_reload(step, gpu):
    gpu.fail(Code.NO_PERMISSION, "SetGpuLockedClocks", times=1)
    for orders in (Orders(Lever.LOCKED_CLOCKS, BOTH), Orders(Lever.NONE), Orders(Lever.LOCKED_CLOCKS, BOTH)):
        step.obey(orders, 0)
        assert (gpu.lock_mhz, step.condition.refused) == (None, {Lever.LOCKED_CLOCKS})
    step.obey(Orders(Lever.NONE, reloads=1), 0)
    assert step.condition == Condition(write_failures=2)


def test_work_ends_deep_idle_at_the_poll_that_sees_it_though_the_orders_stand(standin, runtime_dir):
    gpu, driver = standin.add("l40s", "idle"), NvmlDriver()
    driver.connect()
    controls = partial(driver.controls, 0)
    step = GpuStep(driver.open(0), lambda pid: None, controls, Journal(runtime_dir), lambda: 0, Condition())
    orders = Orders(Lever.LOCKED_CLOCKS, Setting(cap_mhz=210, memory_mhz=405))
    step.obey(orders, 0)
    assert gpu.memory_lock_mhz == 405
    gpu.run("compute")
    step.poll(0.2)
    step.obey(orders, 0.2)
    assert (gpu.lock_mhz, gpu.memory_lock_mhz) == (None, None)
    step.close()
