"""The account: busy time earns a delay of `budget` seconds a second, and every cap spends from that.

It is worked out afresh from the last minutes at each review, so that a better model corrects old estimates.
"""

from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.evidence import MEMORY_S, Evidence
from dvfsd.policy.adaptive.measure import STANDARD_ERRORS, measure_caps

HORIZON_S = 30.0  # A debt or a surplus is worked off in this much busy time.
# Each node of a job has its own account. Working their differences off quickly would drive their caps apart.
SHARED_HORIZON_S = 200.0
SMALL_MARGIN = 0.003  # This much error is let pass, as every doubt is already counted as delay.
MOST_ALLOWED = 1.5  # Of the budget, however large the surplus.


def allowance_of(evidence: Evidence, curve: Curve, budget: float) -> float:
    """The slowdown to aim for now."""
    measured = {each.cap_mhz: each for each in measure_caps(curve.model, evidence.capped)}
    work_s = delay_s = margin_s = 0.0  # The first is the busy time with no cap.
    for spell in evidence.spells:
        slowdown = at_most = curve.model.safe_bound(spell.cap_mhz)
        if each := measured.get(spell.cap_mhz or 0):
            limit = max(each.safe_bound, each.slowdown.value)
            slowdown = min(each.slowdown.value + curve.hidden_slowdown(each.safe_bound), limit)
            at_most = min(slowdown + STANDARD_ERRORS * each.slowdown.error, limit)
        # Old spells fade out. If they dropped out whole, each debt would come back as a surplus.
        age = (evidence.spells[-1].start_s - spell.start_s) / MEMORY_S
        spell_s = spell.busy_s / (1 + slowdown) * min(2 * (1 - age), 1.0)
        work_s += spell_s
        delay_s += spell_s * slowdown
        margin_s += spell_s * (at_most - slowdown)
    passed_s = min(SMALL_MARGIN, budget / 10) * work_s
    balance_s = budget * work_s - delay_s - max(margin_s - passed_s, 0.0)
    horizon_s = SHARED_HORIZON_S if curve.shared else HORIZON_S
    return min(max(budget + balance_s / horizon_s, 0.0), MOST_ALLOWED * budget)
