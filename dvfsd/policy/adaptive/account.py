"""The account: busy time earns a delay of `budget` seconds a second, and every cap spends from that.

It is worked out afresh from the last minutes at each review, so that a better model corrects old estimates.
"""

from msgspec import Struct

from dvfsd.policy.adaptive.curve import Curve, hidden_slowdown
from dvfsd.policy.adaptive.evidence import MEMORY_S, Evidence
from dvfsd.policy.adaptive.measure import STANDARD_ERRORS, measure_caps

HORIZON_S = 10.0, 40.0  # A debt or a surplus is worked off in a third of the busy time so far, within these.
SMALL_MARGIN = 0.06  # Of the budget. This much error is let pass, as every doubt is already counted as delay.
# What the counters miss grows with the slowdown. So a larger budget than this lets no more error pass, and
# counts the error up to twice.
USUAL_BUDGET = 0.05
MOST_ALLOWED = 1.5  # Of the budget, however large the surplus.


class Account(Struct, frozen=True):
    work_s: float = 0.0  # The busy time that the work would have taken with no cap.
    delay_s: float = 0.0
    margin_s: float = 0.0  # What the error of the estimates may add to that.

    def balance_s(self, budget: float) -> float:
        passed_s = SMALL_MARGIN * min(budget, USUAL_BUDGET) * self.work_s
        margin_s = self.margin_s * min(max(budget / USUAL_BUDGET, 1.0), 2.0)
        return budget * self.work_s - self.delay_s - max(margin_s - passed_s, 0.0)

    def allowance(self, budget: float, *, shared: bool = False) -> float:
        """The slowdown to aim for now.

        Each GPU of a job keeps its own account. Were they all worked off quickly, their small differences
        would drive the caps apart, and the lowest would set the pace while the others saved nothing.
        """
        horizon_s = min(max(self.work_s / 3, HORIZON_S[0]), HORIZON_S[1])
        if shared:
            horizon_s = max(self.work_s, HORIZON_S[1])
        return min(max(budget + self.balance_s(budget) / horizon_s, 0.0), MOST_ALLOWED * budget)


def account_of(evidence: Evidence, curve: Curve | None) -> Account:
    if curve is None:
        return Account()
    measured = {each.cap_mhz: each for each in measure_caps(curve.model, evidence.capped)}
    work_s = delay_s = margin_s = 0.0
    for spell in evidence.spells:
        slowdown = at_most = curve.model.safe_bound(spell.cap_mhz)
        if each := measured.get(spell.cap_mhz or 0):
            slowdown = min(each.slowdown + hidden_slowdown(curve, each.safe_bound), at_most)
            at_most = min(slowdown + STANDARD_ERRORS * each.error, at_most)
        # Old spells fade out. If they dropped out whole, each debt would come back as a surplus.
        age = (evidence.spells[-1].start_s - spell.start_s) / MEMORY_S
        spell_s = spell.busy_s / (1 + slowdown) * min(2 * (1 - age), 1.0)
        work_s += spell_s
        delay_s += spell_s * slowdown
        margin_s += spell_s * (at_most - slowdown)
    return Account(work_s, delay_s, margin_s)
