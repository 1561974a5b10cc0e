"""How simulated jobs advance, alone and together."""

from statistics import fmean

import pytest

from dvfsd.jobs.records import Job, JobKind
from dvfsd.sim.jobs import Serving, Step, rest
from dvfsd.sim.kernels import IDLE, KERNELS, SPIN, ladder
from dvfsd.sim.specs import H100, V100
from dvfsd.sim.work import Activity
from tests.support.sim import Bench


class ClockBound:
    def at(self, spec, sm_mhz):
        return Activity(speed=sm_mhz / spec.boost_mhz, power_w=sm_mhz / 10, busy=1.0, dram=0.2)


WORK = ClockBound()


def test_a_job_ends_when_its_work_is_done_whatever_clocks_it_met():
    bench = Bench(V100)
    job = Job("7", JobKind.SLURM)
    run = bench.node.start([Step(WORK, 20), rest(5)], job=job)
    (pid,) = bench.read(after_s=9.97).pids
    bench.cap(765)
    assert bench.node.identify(pid) == job
    assert bench.node.remaining_s(run) == pytest.approx(19.03)
    assert bench.node.finish_s(run) is None
    bench.now_s = 1035.5
    truth = bench.node.truth(0)
    assert bench.node.finish_s(run) == pytest.approx(1035)
    assert (truth.work_s, truth.busy_s) == pytest.approx((20, 30))
    assert truth.energy_j == pytest.approx(10 * 153 + 20 * 76.5 + 5.5 * V100.power.empty_w)
    assert (bench.read().pids, bench.node.identify(pid)) == ((), None)


def test_a_card_takes_a_new_job_only_once_the_last_has_stopped():
    bench = Bench(V100)
    run = bench.node.start([Step(WORK, 10)])
    with pytest.raises(ValueError, match="one job at a time"):
        bench.node.start([rest()])
    bench.node.stop(run)
    bench.node.start([rest()])
    assert len(bench.read(after_s=20).pids) == 1


@pytest.mark.parametrize(("waiting", "busy_s"), [(IDLE, 50), (SPIN, 100)])
@pytest.mark.parametrize("iterations", [1, 40])
def test_a_card_with_less_to_do_waits_for_the_slowest(waiting, busy_s, iterations):
    bench = Bench(V100, V100)
    step = Step(WORK, 100 / iterations, (1.0, 0.5), waiting, one_iteration=iterations > 1)
    run = bench.node.start([step] * iterations, [0, 1])
    bench.now_s += 200
    assert bench.node.finish_s(run) == pytest.approx(1100)
    assert (bench.node.truth(1).work_s, bench.node.truth(1).busy_s) == pytest.approx((50, busy_s))


def test_only_long_iterations_show_their_waits():
    for one_iteration, expected in ((False, [50, 50]), (True, [100, 0])):
        bench = Bench(V100, V100)
        bench.node.start([Step(WORK, 4, (1.0, 0.5), one_iteration=one_iteration)], [0, 1])
        assert [bench.read(after_s=1.5, index=1).util_gpu_pct for _ in range(2)] == expected


@pytest.mark.parametrize(("cap_mhz", "time_s"), [(765, 100), (510, 150)])
def test_a_cap_on_one_node_costs_the_job_only_what_exceeds_that_cards_slack(cap_mhz, time_s):
    bench = Bench(V100)
    world = bench.node.world
    other = world.add_node([V100])
    other.controls(0).lock_clocks(0, cap_mhz)
    bench.now_s += 1
    with world.present() as start_s:
        run = world.start([Step(WORK, 100, (1.0, 0.5))], [*bench.node.cards, *other.cards])
    bench.now_s += 500
    assert other.finish_s(run) - start_s == pytest.approx(time_s)


def test_a_slower_server_does_the_same_work_with_longer_latencies():
    def serve(cap_mhz):
        bench, server = Bench(V100), Serving([Step(WORK, 0.5)], load=0.4, duration_s=2000, seed=3)
        bench.cap(cap_mhz)
        bench.node.start(server.steps(lambda: bench.node.world.now_s))
        bench.now_s += 3000
        return bench.node.truth(0), server.latencies_s

    (fast, fast_s), (slow, slow_s) = serve(1530), serve(765)
    assert fast.busy_s == pytest.approx(0.4 * 2000, rel=0.08)
    assert (slow.work_s, slow.busy_s) == pytest.approx((fast.work_s, 2 * fast.busy_s))
    # The Pollaczek-Khinchine formula, for service times spread evenly from 0.25 to 0.75 s.
    assert fmean(fast_s) == pytest.approx(0.5 + 0.5 * 0.4 / 0.6 * (1 + 1 / 12) / 2, rel=0.08)
    assert fmean(slow_s) > 3 * fmean(fast_s)


@pytest.mark.parametrize("name", KERNELS)
def test_no_kernel_slows_by_more_than_its_clock_or_draws_more_under_a_cap(name):
    points = [(mhz, KERNELS[name].at(H100, mhz)) for mhz in H100.clocks_mhz]
    watts = [activity.power_w for _, activity in points]
    assert all(mhz / H100.boost_mhz <= activity.speed / points[-1][1].speed <= 1 for mhz, activity in points)
    assert watts == sorted(watts)


def test_the_ladder_climbs_from_memory_bound_to_compute_bound():
    low, high = ladder(H100, 1), ladder(H100, 256)
    assert low.at(H100, 1500).speed > 0.98
    assert high.at(H100, 1500).speed == pytest.approx(1500 / 1980)
    assert [kernel.flop_s(H100) / kernel.bytes_s(H100) for kernel in (low, high)] == pytest.approx([1, 256])
