import pytest

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.kernels.catalogue import KERNELS
from dvfsd.calibrate.simulated import simulated_rig
from dvfsd.calibrate.sweep.sweeper import Sweeper, sweep_clocks
from dvfsd.gpu.records import Lever


@pytest.fixture
def rig():
    return simulated_rig("h100")


@pytest.fixture
def sweep(rig, runtime_dir):
    gpu = rig.driver.open(0)
    with Actuator(gpu.card, rig.driver.controls(0), Journal(runtime_dir), Lever.LOCKED_CLOCKS) as actuator:
        sweeper = Sweeper(rig, gpu, actuator, sweep_clocks(gpu.card, 5))
        yield lambda name: sweeper.over_kernels(rig.runner(gpu.card), [k for k in KERNELS if k.name == name])


def test_power_is_right_although_the_counter_moves_in_steps(rig, sweep):
    rig.sleep(0.037)
    for row in sweep("stream"):
        assert row.power_w == pytest.approx(rig.driver.cards[0].point.activity.power_w, rel=0.005)


def test_a_power_limited_run_is_filed_under_the_clock_that_it_held(rig, sweep):
    rig.driver.controls(0).set_power_limit(450)
    rows = [(row.sm_mhz, rig.driver.cards[0].point.sm_mhz) for row in sweep("tensor")]
    assert rows[-1][1] < 1700
    assert [filed for filed, _ in rows] == pytest.approx([held for _, held in rows], rel=0.03)


def test_someone_elses_lock_stops_the_sweep_and_survives_it(rig, sweep):
    rig.driver.controls(0).lock_clocks(1200, 1200)
    with pytest.raises(DvfsdError, match="something else holds its clock at 1200 MHz"):
        next(sweep("stream"))
    assert rig.driver.cards[0].lock_mhz == (1200, 1200)


def test_a_newcomer_stops_the_sweep(rig, sweep):
    rows = sweep("stream")
    next(rows)
    rig.driver.cards[0].pids += (4242,)
    with pytest.raises(DvfsdError, match="another process began to use GPU 0"):
        next(rows)
    assert rig.driver.cards[0].pids == ()
