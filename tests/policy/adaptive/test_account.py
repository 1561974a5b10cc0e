"""The account of delay, under charges that are made to order."""

import pytest

from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.rows import Spent
from dvfsd.policy.adaptive.account import HORIZON_S, MAX_ALLOWANCE, Account
from dvfsd.sampler.records import Amounts
from dvfsd.sim.specs import H100
from testbed.scenarios.slowed import terms_for
from tests.support.policy import BUDGET


def allowance_after(least, most, headroom=0.0):
    """After ten minutes of work that is charged between these multiples of the budget."""
    estimator = Estimator(terms_for(H100))
    account = Account(BUDGET, estimator)
    account.spend(None, Spent(600.0, 600.0, Amounts(dram=300.0)))
    return account.allowance(estimator, 200.0, lambda *_: (least * BUDGET, most * BUDGET), headroom)


def test_a_surplus_or_a_debt_that_is_in_doubt_leaves_the_allowance_at_the_budget():
    assert allowance_after(0.5, 1.5) == BUDGET


def test_only_the_sure_part_of_a_surplus_is_spent():
    assert BUDGET < allowance_after(0.1, 0.9) == allowance_after(0.9, 0.9)


def test_only_the_sure_part_of_a_debt_is_repaid():
    assert BUDGET > allowance_after(1.1, 3.0) == allowance_after(1.1, 1.1)


def test_a_small_change_in_what_old_work_cost_does_not_swing_the_allowance():
    estimator = Estimator(terms_for(H100))
    account = Account(BUDGET, estimator)
    account.spend(None, Spent(1500.0, 1500.0, Amounts(dram=750.0)))
    allowance = account.allowance(estimator, HORIZON_S, lambda *_: (1.02 * BUDGET,) * 2, 0.0)
    assert BUDGET / 2 < allowance < BUDGET


def test_no_surplus_raises_the_allowance_without_limit():
    assert allowance_after(0.0, 0.0) == pytest.approx(MAX_ALLOWANCE * BUDGET)


def test_headroom_is_spent_without_a_surplus_but_within_the_same_limit():
    assert allowance_after(0.5, 1.5, headroom=BUDGET / 10) == pytest.approx(1.1 * BUDGET)
    assert allowance_after(0.5, 1.5, headroom=BUDGET) == pytest.approx(MAX_ALLOWANCE * BUDGET)
