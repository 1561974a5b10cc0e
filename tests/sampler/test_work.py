"""The amounts of work in a window, which must be the same at any clock."""

from itertools import cycle

import pytest
from msgspec.structs import replace

from dvfsd.sampler.records import Amounts
from tests.support.scripted import COARSE, FINE, SPIN, STREAM, TRANSFER, Script, work


def last_window(card, *samples):
    """The polls go through the samples in turn."""
    turns = cycle(samples)
    return [each.work for each in Script(card).run(lambda _t_s: next(turns), 6) if each.work][-1]


def test_fine_counters_give_the_busy_time_bytes_and_operations():
    sample = work(watts=400, busy=80, dram=50, mhz=1500)
    done = last_window(
        FINE, replace(sample, gpm=replace(sample.gpm, graphics_pct=70, fp32_pct=8, tensor_pct=32))
    )
    assert (done.busy_s, done.energy_j) == pytest.approx((0.7, 400))
    assert done.amounts == pytest.approx(Amounts(dram=0.5, tensor=0.24, arithmetic=0.06))


def test_a_pipes_share_is_of_all_cycles_whether_the_card_worked_or_not():
    """A power limit lowers the clock just while the card works."""
    computing, idle = work(watts=700, pipe=50, mhz=1500), work(watts=100, busy=0, pipe=50, mhz=2000)
    done = last_window(FINE, *[computing] * 2, *[replace(idle, gpm=computing.gpm)] * 3)
    assert done.amounts.arithmetic == pytest.approx(0.5 * (2 * 1500 + 3 * 2000) / 5 / 2000)


def test_opaque_work_is_counted_nearer_to_the_clock_of_the_throttled_polls():
    done = last_window(COARSE, *[work(watts=700, mhz=1150)] * 2, *[work(watts=500, mhz=1500)] * 3)
    plain_mean_mhz = (2 * 1150 + 3 * 1500) / 5
    assert 1150 < done.amounts.opaque * COARSE.max_sm_mhz < plain_mean_mhz - 100


def test_without_fine_counters_memory_utilization_is_the_one_amount():
    done = last_window(COARSE, work(watts=400, busy=80, dram=50))
    assert (done.busy_s, done.saturated_share) == pytest.approx((0.8, 0))
    assert done.amounts == done.bytes_only == pytest.approx(Amounts(dram=0.5))
    assert last_window(COARSE, STREAM).saturated_share == 1


def test_a_dip_in_memory_utilization_is_set_apart_from_the_steady_rate():
    done = last_window(COARSE, *[work(watts=400, dram=50)] * 4, work(watts=600, dram=15))
    assert done.steady_rate == pytest.approx(0.5)
    assert done.amounts == pytest.approx(Amounts(dram=0.8 * 0.5, opaque=0.2 * done.busy_cycles))
    assert done.bytes_only == pytest.approx(Amounts(dram=0.43), abs=0.01)


def test_a_brief_burst_of_traffic_does_not_make_dips_of_the_steady_readings():
    done = last_window(COARSE, *[work(watts=600, dram=40)] * 4, work(watts=600, dram=47))
    assert done.amounts == pytest.approx(done.bytes_only)
    assert done.steady_rate == pytest.approx(0.414, abs=0.005)


def test_a_high_reading_is_no_burst_unless_the_others_are_steady():
    done = last_window(COARSE, *(work(watts=600, dram=dram) for dram in (20, 40, 40, 40, 47)))
    assert done.steady_rate == pytest.approx(0.47, abs=0.005)


def test_one_busy_poll_in_a_partly_idle_window_does_not_make_dips_of_the_others():
    done = last_window(COARSE, work(watts=400, busy=90, dram=50), *[work(watts=300, busy=50, dram=20)] * 4)
    assert done.amounts == pytest.approx(done.bytes_only)


@pytest.mark.parametrize("memory_pct", [85, 100])
def test_a_partly_busy_poll_does_not_make_dips_of_those_at_which_the_counter_is_stuck(memory_pct):
    done = last_window(COARSE, *[STREAM] * 4, replace(STREAM, util_gpu_pct=70, util_mem_pct=memory_pct))
    assert done.amounts == pytest.approx(Amounts(dram=done.busy_s / 1.28))


@pytest.mark.parametrize("card", [FINE, COARSE], ids=["with GPM", "without"])
def test_a_kernel_that_only_polls_shows_no_work_and_a_transfer_does(card):
    polling = last_window(card, SPIN)
    assert polling.amounts == polling.bytes_only == Amounts(opaque=polling.busy_cycles)
    assert last_window(card, TRANSFER).amounts.link == pytest.approx(0.9)
