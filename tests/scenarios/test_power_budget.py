"""What a power budget costs a job must show in its figures."""

import pytest

from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import H100, V100
from testbed.harness import control, held, steady, tuned


@pytest.mark.parametrize("slowdown_budget", [0.0, 0.05])
@pytest.mark.parametrize(("spec", "watts"), [(H100, 350.0), (V100, 160.0)], ids=["H100", "V100"])
def test_a_job_that_the_power_budget_slows_is_reported_as_slowed(spec, watts, slowdown_budget):
    script = steady(KERNELS["fp32"], 40)
    config = control(gpu_power_budget_watts=watts, slowdown_budget=slowdown_budget)
    run = tuned([spec], script, config, "limited")
    slowdown = run.slowdown(held([spec], script))
    assert slowdown > 0.15
    assert run.cards[0].reported.slowdown == pytest.approx(slowdown, rel=0.4)


def test_a_power_budget_with_room_to_spare_costs_nothing():
    run = tuned(
        [H100],
        steady(KERNELS["decode"], 20),
        control(gpu_power_budget_watts=650.0, slowdown_budget=0.0),
        "roomy",
    )
    assert run.cards[0].reported.slowdown == 0
