"""A simulated card shows the truth only as NVML would."""

from statistics import fmean, pstdev

import pytest
from msgspec.structs import replace

from dvfsd.gpu.records import Counter, Link, Sample
from dvfsd.sim.jobs import Step, rest
from dvfsd.sim.kernels import KERNELS, SPIN
from dvfsd.sim.specs import GTX_1080_TI, H100, V100
from testbed.cards import GH200
from tests.support.sim import Bench


def running(spec, kernel, seed=0):
    bench = Bench(spec, seed=seed)
    bench.node.start([Step(KERNELS[kernel])])
    bench.read(after_s=2)
    return bench


def test_only_what_is_asked_for_and_present_is_read():
    bench = running(GTX_1080_TI, "stream")
    assert bench.node.open(0).read({Counter.ENERGY, Counter.GPM, Counter.NVLINK}) == Sample()
    assert bench.node.open(0).read({Counter.POWER_LIMIT}) == Sample(power_limit_w=250, requested_limit_w=250)


def test_memory_utilization_is_a_whole_percent_above_the_dram_share():
    sample = running(H100, "decode").read(after_s=5)
    assert isinstance(sample.util_mem_pct, int)
    assert sample.util_mem_pct == pytest.approx(1.28 * sample.gpm.dram_pct, abs=1.5)


def test_gpm_weighs_a_pipe_by_cycles_and_dram_traffic_by_time():
    """The power limit holds Tensor Core work at a lower clock than the rest that follows it."""
    bench = Bench(H100)
    bench.node.start([Step(KERNELS["tensor"], 6), rest(60)])
    working = bench.read(after_s=4)
    both = bench.read(after_s=8)
    busy = both.gpm.graphics_pct / working.gpm.graphics_pct
    cycles = busy * working.sm_mhz / (busy * working.sm_mhz + (1 - busy) * both.sm_mhz)
    assert cycles < 0.92 * busy
    assert both.gpm.tensor_pct == pytest.approx(cycles * working.gpm.tensor_pct, rel=0.04)
    assert both.gpm.dram_pct == pytest.approx(busy * working.gpm.dram_pct, rel=0.02)


def test_a_saturated_memory_counter_hides_a_slowdown():
    bench = running(H100, "stream")
    bench.cap(1155)
    before = bench.node.truth(0)
    sample = bench.read(after_s=10)
    assert (bench.node.truth(0).work_s - before.work_s) / 10 < 0.92
    assert sample.util_mem_pct == 100


@pytest.mark.parametrize("refresh_s", [0.2, 1.0])
def test_utilization_describes_the_last_whole_period(refresh_s):
    bench = Bench(replace(V100, refresh_s=refresh_s))
    bench.node.start([rest(5), Step(KERNELS["fp32"])])
    assert bench.read(after_s=5).util_gpu_pct == 0
    seen = [bench.read(after_s=refresh_s / 20).util_gpu_pct for _ in range(41)]
    assert seen == sorted(seen)
    assert seen[-1] == 100
    assert 0 < seen[19] < 100
    assert len(set(seen)) <= 3


def test_mean_power_trails_instantaneous_power_by_a_second():
    bench = Bench(H100)
    bench.node.start([rest(5), Step(KERNELS["stream"])])
    early, late = bench.read(after_s=5.5), bench.read(after_s=0.7)
    assert early.power_instant_w == pytest.approx(507, rel=0.03)
    assert 250 < early.power_w < 330
    assert late.power_w == pytest.approx(507, rel=0.01)


def test_the_energy_counter_follows_true_energy_from_an_origin_of_its_own():
    bench = running(V100, "training")
    first, truth = bench.read(), bench.node.truth(0)
    last = bench.read(after_s=60)
    assert first.energy_j > 10 * truth.energy_j
    assert last.energy_j - first.energy_j == pytest.approx(bench.node.truth(0).energy_j - truth.energy_j)


def test_noise_is_unbiased_and_as_large_as_in_real_training():
    bench = running(H100, "training")
    watts = [bench.read(after_s=0.2).power_instant_w for _ in range(500)]
    assert fmean(watts) == pytest.approx(bench.node.cards[0].point.activity.power_w, rel=0.01)
    assert 0.04 < pstdev(watts) / fmean(watts) < 0.08


def test_a_seed_fixes_every_reading():
    first, again, other = (running(H100, "training", seed).read(after_s=1) for seed in (1, 1, 2))
    assert first == again != other


def test_gpm_covers_the_time_since_it_was_last_read():
    bench = Bench(H100)
    bench.node.start([Step(KERNELS["stream"], 10), rest()])
    assert bench.read(after_s=40).gpm.dram_pct == pytest.approx(90 / 4, rel=0.01)
    assert bench.read(after_s=1).gpm.dram_pct == pytest.approx(0, abs=1e-6)
    assert bench.read(after_s=0.01).gpm is None


def test_a_copy_engine_is_busy_with_no_graphics_activity():
    sample = running(H100, "host_transfer").read(after_s=1)
    assert (sample.util_gpu_pct, sample.gpm.graphics_pct, sample.gpm.sm_pct) == (100, 0, 0)
    assert sample.pcie.rx_bytes_s == pytest.approx(56.7e9, rel=0.02)


@pytest.mark.parametrize(
    ("spec", "kernel", "link"),
    [(H100, "collective", Link.NVLINK), (GH200, "c2c_transfer", Link.C2C), (H100, "c2c_transfer", Link.PCIE)],
)
def test_traffic_shows_on_the_one_link_that_carries_it(spec, kernel, link):
    links = running(spec, kernel).read(after_s=1).gpm.links
    assert [each for each in links if links[each].rx_bytes_s > 0.01 * spec.links[each]] == [link]


def test_empty_idle_and_spinning_cards_draw_what_an_h100_does():
    bench = Bench(H100)
    empty = bench.read(after_s=2)
    bench.node.start([rest(5), Step(SPIN)])
    idle, spinning = bench.read(after_s=4), bench.read(after_s=4)
    assert [(s.sm_mhz, s.util_gpu_pct, len(s.pids)) for s in (empty, idle, spinning)] == [
        (345, 0, 0),
        (1980, 0, 1),
        (1980, 100, 1),
    ]
    assert [s.power_w for s in (empty, idle, spinning)] == pytest.approx([72, 120, 137], rel=0.02)
    assert bench.node.truth(0).work_s == 0
