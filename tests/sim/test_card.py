"""Levers, limits and heat."""

from statistics import fmean

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import Fault, GpuError
from dvfsd.sim.card import POWER_CAP, SLOWDOWN_C, THERMAL_SLOWDOWN
from dvfsd.sim.jobs import Step, rest
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import GTX_1080_TI, H100, V100
from testbed.cards import P100
from testbed.outsiders import limit_from_controller
from tests.support.sim import Bench


def test_a_lock_takes_effect_after_a_delay_and_outlives_the_driver():
    bench = Bench(V100)
    bench.node.start([Step(KERNELS["fp32"])])
    bench.node.controls(0).lock_clocks(135, 1003)
    assert bench.read(after_s=0.01).sm_mhz == 1530
    assert bench.read(after_s=0.05).sm_mhz == 997
    bench.node.close()
    assert bench.node.connect() == 1
    assert bench.read(after_s=1).sm_mhz == 997
    bench.node.controls(0).unlock_clocks()
    assert bench.read(after_s=0.05).sm_mhz == 1530


def test_application_clocks_set_the_clock_and_can_be_read_back():
    bench = Bench(P100)
    bench.node.start([Step(KERNELS["stream"])])
    bench.node.controls(0).set_application_clocks(715, 1078)
    assert bench.node.controls(0).application_clocks_mhz() == (715, 1078)
    assert bench.read(after_s=1).sm_mhz == 1078


def test_a_power_limit_slows_a_card_that_has_no_other_lever():
    bench = Bench(GTX_1080_TI)
    bench.node.start([Step(KERNELS["fp32"])])
    free = bench.read(after_s=1)
    bench.node.controls(0).set_power_limit(130)
    limited = bench.read(after_s=1)
    assert (free.event_reasons, limited.event_reasons) == (0, POWER_CAP)
    assert free.sm_mhz < bench.node.cards[0].card.max_sm_mhz
    assert limited.sm_mhz < 0.9 * free.sm_mhz
    assert limited.power_w == pytest.approx(130, rel=0.03)


@pytest.mark.parametrize(
    ("spec", "write", "fault"),
    [
        (GTX_1080_TI, lambda controls: controls.lock_clocks(139, 1000), Fault.NOT_SUPPORTED),
        (V100, lambda controls: controls.lock_clocks(1200, 1000), Fault.OTHER),
        (V100, lambda controls: controls.set_application_clocks(877, 1001), Fault.OTHER),
        (V100, lambda controls: controls.set_power_limit(50), Fault.OTHER),
    ],
)
def test_a_refused_setting_changes_nothing(spec, write, fault):
    bench = Bench(spec)
    bench.node.start([Step(KERNELS["stream"])])
    with pytest.raises(GpuError) as refusal:
        write(bench.node.controls(0))
    sample = bench.read(after_s=1)
    assert refusal.value.fault is fault
    assert (sample.sm_mhz, sample.power_limit_w) == (spec.boost_mhz, spec.limit_w)


def test_tensor_work_hunts_around_the_clock_that_an_h100s_limit_allows():
    bench = Bench(H100)
    bench.node.start([Step(KERNELS["tensor"])])
    samples = [bench.read(after_s=0.2) for _ in range(200)]
    assert {sample.event_reasons for sample in samples} == {POWER_CAP}
    assert len({sample.sm_mhz for sample in samples}) > 5
    assert fmean(sample.sm_mhz for sample in samples) == pytest.approx(
        bench.node.cards[0].point.sm_mhz, abs=8
    )
    assert 680 < bench.node.truth(0).energy_j / 40 <= 700
    bench.cap(1200)
    capped = bench.read()
    assert (capped.sm_mhz, capped.event_reasons) == (1200, 0)


def test_a_poorly_cooled_card_throttles_once_hot_and_recovers_once_cool():
    bench = Bench(replace(V100, full_load_rise_c=100))
    bench.node.start([Step(KERNELS["fp32"], 100), rest(100), Step(KERNELS["fp32"])])
    cool, hot = bench.read(after_s=5), bench.read(after_s=85)
    assert (cool.event_reasons, hot.event_reasons) == (0, THERMAL_SLOWDOWN)
    assert hot.temp_c == pytest.approx(SLOWDOWN_C, abs=1)
    assert hot.power_w < 0.85 * cool.power_w
    again = bench.read(after_s=128)
    assert (again.util_gpu_pct, again.event_reasons) == (100, 0)


def test_a_cap_lowers_an_idle_contexts_power_but_raises_an_empty_cards():
    bench = Bench(H100, H100)
    bench.node.start([rest()], [0])
    bench.cap(1110, index=0)
    bench.cap(1800, index=1)
    assert bench.read(after_s=1, index=0).power_w == pytest.approx(75, rel=0.03)
    assert bench.read(index=1).power_w > 100


def test_a_management_controller_enforces_a_limit_below_the_requested_one():
    bench = Bench(V100)
    bench.node.start([Step(KERNELS["fp32"])])
    limit_from_controller(bench.node, 0, 120)
    held = bench.read(after_s=2)
    assert (held.power_limit_w, held.requested_limit_w, held.event_reasons) == (120, V100.limit_w, POWER_CAP)
    assert bench.node.controls(0).power_limit_w() == V100.limit_w
    limit_from_controller(bench.node, 0)
    free = bench.read(after_s=2)
    assert (free.power_limit_w, free.sm_mhz) == (V100.limit_w, 1530)
