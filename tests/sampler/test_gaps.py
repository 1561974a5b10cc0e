import pytest
from msgspec.structs import replace

from dvfsd.gpu.records import FULL_SPEED, Counter
from dvfsd.sampler.records import Gap
from dvfsd.sampler.sampler import POLL_S, Sampler
from tests.support.scripted import FINE, IDLE, Script, identify, work


def across_a_gap(script, counter_after_j):
    """A card that idles at 50 W until the moment at which polling resumes, 40 s on."""
    before = script.run(lambda t_s: replace(IDLE, power_w=50, power_instant_w=50, energy_j=1000 + 50 * t_s))
    script.polls += round(40 / POLL_S) - 1
    return before, script.run(lambda t_s: work(watts=500, dram=90, energy_j=counter_after_j(t_s)), 30)


def test_a_gap_is_no_window_and_its_energy_is_what_the_counter_says():
    before, after = across_a_gap(Script(), lambda t_s: 1000 + 50 * 44 + 500 * (t_s - 44))
    first = after[0]
    assert first.start_s == first.end_s == pytest.approx(before[-1].end_s + 40)
    assert (first.gap.seconds, first.gap.energy_j, first.energy_j) == pytest.approx((40, 50 * 40, 0))
    assert [(each.gap, each.energy_j) for each in after[1:]] == [(None, pytest.approx(100))] * 149


@pytest.mark.parametrize(
    ("counters", "counter_after_j"),
    [
        (FINE.counters - {Counter.ENERGY}, lambda t_s: None),
        (FINE.counters, lambda t_s: 1 + 500 * (t_s - 44)),
        (FINE.counters, lambda t_s: 1e7 + 500 * t_s),
        (FINE.counters, lambda t_s: None if t_s < 46 else 1000 + 50 * 44 + 500 * (t_s - 44)),
    ],
    ids=["no counter", "restarted", "leapt", "not ready"],
)
def test_with_no_counter_to_believe_a_gap_has_no_energy(counters, counter_after_j):
    _, after = across_a_gap(Script(replace(FINE, counters=counters)), counter_after_j)
    assert after[0].gap == Gap(pytest.approx(40), 0)
    assert sum(each.energy_j for each in after) == pytest.approx(500 * 29.8)


def test_a_suspend_is_a_gap_though_the_monotonic_clock_skips_it():
    sampler = Sampler(Script(), identify)
    sampler.poll(1.0, FULL_SPEED)
    woken = sampler.poll(1.2, FULL_SPEED, suspended_s=40)
    assert (woken.start_s, woken.gap.seconds) == (1.2, pytest.approx(40.2))


def test_a_coarse_log_is_not_all_gaps():
    script = Script(poll_s=10)
    assert [each.window_s for each in script.run(IDLE, 100)[2:]] == [10] * 8
    script.polls += 6
    assert script.run(IDLE, 10)[0].gap.seconds == 70
