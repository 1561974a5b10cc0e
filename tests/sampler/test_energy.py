import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dvfsd.gpu.records import Counter
from dvfsd.sampler.energy import EnergyMeter
from tests.support.scripted import FINE, Script, work


def total_j(observations):
    return sum(each.energy_j for each in observations)


def test_the_counter_corrects_biased_power_without_a_jump():
    observations = Script().run(lambda t_s: work(watts=380, energy_j=5e6 + 400 * t_s), 300)
    assert total_j(observations) == pytest.approx(400 * 299.8, rel=0.003)
    assert max(each.energy_j / each.window_s for each in observations[1:]) < 500
    assert all(each.energy_from_counter for each in observations)


@pytest.mark.parametrize(
    "counter_j",
    [
        lambda t_s: None if 9 < t_s < 13 else 5e6 + 400 * t_s,
        lambda t_s: 5e6 + 400 * t_s if t_s < 15 else 400 * (t_s - 15),
        lambda t_s: 0 if 9 < t_s < 11 else 5e6 + 400 * t_s,
        lambda t_s: 400 * t_s + (5e6 if t_s > 15 else 1),
        lambda t_s: 5e6 + 400 * t_s - (400 * min(t_s, 20.2)),
    ],
    ids=["not ready", "restart", "zero once", "leap", "stuck for a while"],
)
def test_a_faulty_counter_leaves_no_gap_and_no_jump_and_is_used_again(counter_j):
    observations = Script().run(lambda t_s: work(watts=400, energy_j=counter_j(t_s)), 60)
    assert [each.energy_j for each in observations[1:]] == pytest.approx([80] * 299)
    assert observations[-1].energy_from_counter


@pytest.mark.parametrize("ratio", [0.57, 1.6])
def test_a_counter_that_disagrees_with_power_is_set_aside_until_it_agrees(ratio):
    def card(t_s):
        return work(watts=400, energy_j=5e6 + 400 * (ratio * min(t_s, 60) + max(t_s - 60, 0)))

    script = Script()
    observations = script.run(card, 60)
    assert [each.energy_j for each in observations[1:]] == pytest.approx([80] * 299)
    assert observations[-1].counter_ratio == pytest.approx(ratio)
    assert not observations[-1].energy_from_counter
    later = script.run(card, 180)[-1]
    assert (later.counter_ratio, later.energy_from_counter) == (None, True)


def test_a_card_with_no_counter_has_its_power_integrated_and_says_so():
    observations = Script(replace(FINE, counters=FINE.counters - {Counter.ENERGY})).run(work(watts=200), 10.2)
    assert total_j(observations) == pytest.approx(2000)
    assert not any(each.energy_from_counter for each in observations)


def test_the_mean_makes_up_for_instantaneous_readings_that_always_hit_a_trough():
    script = Script(replace(FINE, counters=FINE.counters - {Counter.ENERGY}))
    assert total_j(script.run(work(watts=260, power_instant_w=125), 300)) == pytest.approx(
        260 * 300, rel=0.01
    )


def test_a_step_in_power_is_booked_when_it_happens_though_the_mean_lags():
    def step(t_s):
        mean_w = 100 + 600 * min(max(t_s - 3, 0), 1)
        return work(watts=mean_w, power_instant_w=700 if t_s > 3.1 else 100)

    assert [each.energy_j for each in Script().run(step, 6)[1:]] == pytest.approx([20] * 14 + [140] * 15)


def test_a_card_with_no_power_reading_goes_by_its_counter():
    observations = Script().run(lambda t_s: work(watts=None, energy_j=1 + 400 * t_s), 300)
    assert total_j(observations) == pytest.approx(400 * 299.8, rel=0.01)


def test_with_neither_the_energy_is_absent():
    assert {each.energy_j for each in Script().run(work(watts=None))} == {None}


def test_a_stall_is_filled_from_the_counter():
    meter = EnergyMeter(ceiling_w=1400)
    meter.add(0, 100, 1000)
    assert meter.add(60, 100, 1000 + 30_000) == pytest.approx(30_000)


@given(st.lists(st.tuples(st.floats(0, 30), st.none() | st.floats(1, 1400), st.none() | st.floats(0, 1e6))))
def test_energy_is_never_negative(polls):
    meter = EnergyMeter(ceiling_w=1400)
    assert all((meter.add(*poll) or 0) >= 0 for poll in polls)
