"""A job's account of delay, which is a token bucket.

Work earns the budget times its own time, and each cap is charged the upper estimate of its delay. Recent work
is open: it is estimated afresh at each review, so that a better model corrects what was charged before. Older
work is settled, and its balance no longer changes.

Where other nodes may have caused some of the delay, a charge is known only to lie between two figures. The
account then has a balance for each, and acts only on a surplus or a debt that both show.
"""

import math
from collections.abc import Callable
from operator import add

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.curve import Curve
from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.rows import MEMORY_S, Spent
from dvfsd.policy.choose import likely_slowdown, upper_slowdown

# A debt or a surplus is worked off in this much time, which is the horizon.
HORIZON_S = 40.0
# The horizon is at least this share of the open work's time. A small change in the model moves the balance in
# proportion to that time, and would otherwise swing an old job's cap from one end to the other.
HORIZON_OPEN_SHARE = 0.1
# A debt is deep if repaying it within the usual horizon would take this share of the budget.
DEEP_DEBT = 0.5
# However large the surplus, the allowance is at most this many times the budget.
MAX_ALLOWANCE = 1.5
# Settled work carries over at most what this much time earns, so an easy hour does not pay for a slow one.
DEPTH_S = 400.0
# The account holds back what this much time earns, so that a job which ends at any moment has kept its
# budget.
RESERVE_S = 12.0
# Open work is forgotten once less than this much of it is left under a cap.
NEGLIGIBLE_S = 0.01
# This stands in for an infinite budget, so that the balance stays a number.
UNLIMITED = 100.0

# The least and the most slowdown that work with this curve is charged for under a cap.
Charges = Callable[[Curve, int | None], tuple[float, float]]


def charges_on_one_node(by_others: float, curve: Curve, cap_mhz: int | None) -> tuple[float, float]:
    """The least and the most slowdown to count against a job's budget for a cap, if it runs on one node.

    The two differ only when unseen caps on other nodes may have slowed the job, so here they are the same.
    `by_others` is the slowdown that the job's other GPUs cause, as a share of busy time. A GPU that
    works alone has none, and pays its upper estimate.
    """
    with_others = likely_slowdown(curve, cap_mhz) + by_others * curve.busy_share_of_measure
    charge = max(upper_slowdown(curve, cap_mhz), with_others)
    return charge, charge


class Account:
    def __init__(self, budget: float, estimator: Estimator) -> None:
        self.budget, self.slowdown_of = budget, estimator.subject.slowdown_of
        # The two balances of the work that is no longer estimated afresh.
        self._settled_s = [-budget * RESERVE_S] * 2
        self.is_deep_in_debt = False  # As of the last review.
        self._open: dict[int | None, Spent] = {}
        self._reviewed_s = [0.0, 0.0]  # The open work's two balances, as of the last review.
        self._unreviewed: dict[int | None, Spent] = {}
        self._estimator, self._changes, self._missed_s = estimator, estimator.changes, estimator.missed_s

    def spend(self, cap_mhz: int | None, spent: Spent, weight: float = 1.0) -> None:
        """Record time under a cap, which the next review will charge for."""
        self._unreviewed[cap_mhz] = self._unreviewed.get(cap_mhz, Spent()).plus(spent, weight)

    def allowance(self, estimator: Estimator, horizon_s: float, charges: Charges, headroom: float) -> float:
        """Review the account, and give the slowdown that would work its balance off within the horizon.

        `headroom` is added to that, for a job that will spend part of the horizon well under its budget.
        """
        self._settle(estimator)
        self._reviewed_s = [0.0, 0.0]
        for cap_mhz, spent in self._open.items():
            curve = estimator.curve_for(spent.amounts if any(spent.amounts) else estimator.latest)
            work_s = spent.busy_s / (1 + curve.at(cap_mhz).slowdown)
            for which, charge in enumerate(charges(curve, cap_mhz)):
                delay_s = work_s * charge / curve.busy_share_of_measure
                earning_s = spent.seconds - delay_s if self.slowdown_of is SlowdownOf.RUN_TIME else work_s
                self._reviewed_s[which] += self.budget * earning_s - delay_s
        best_s, worst_s = map(add, self._settled_s, self._reviewed_s)
        # Of the balances from the worst to the best, this is the one nearest to 0.
        balance_s = min(max(worst_s, 0.0), best_s)
        open_s = sum(spent.seconds for spent in self._open.values())
        least_horizon_s = max(HORIZON_S, HORIZON_OPEN_SHARE * open_s)
        self.is_deep_in_debt = -balance_s >= DEEP_DEBT * self.budget * least_horizon_s
        horizon_s = max(horizon_s, least_horizon_s)
        return min(max(self.budget + headroom + balance_s / horizon_s, 0.0), MAX_ALLOWANCE * self.budget)

    def _settle(self, estimator: Estimator) -> None:
        """Move a part of the open work's balance into the settled one, and open the work that is new.

        Work is settled as fast as the model forgets it, and all at once after a change in the work. A job's
        next process has an estimator of its own, which is such a change.
        """
        is_same = estimator is self._estimator
        kept = math.exp(-sum(spent.seconds for spent in self._unreviewed.values()) / MEMORY_S)
        if not is_same or estimator.changes != self._changes:
            kept = 0.0
        # Delay that came to light only when the work changed is charged here, once.
        missed_s = estimator.missed_s - (self._missed_s if is_same else 0.0)
        self._settled_s = [
            min(settled_s + (1 - kept) * reviewed_s - missed_s, self.budget * DEPTH_S)
            for settled_s, reviewed_s in zip(self._settled_s, self._reviewed_s, strict=True)
        ]
        self._estimator, self._changes, self._missed_s = estimator, estimator.changes, estimator.missed_s
        for cap_mhz, old in self._open.items():
            if kept * old.seconds > NEGLIGIBLE_S:
                self.spend(cap_mhz, old, kept)
        self._open, self._unreviewed = self._unreviewed, {}
