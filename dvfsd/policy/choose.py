"""The one choice of a clock: of those that are feasible, the one of least (GPU watts + host watts) x time.

A cap is an upper limit on the SM clock. The curve predicts the work's slowdown and energy under each cap,
with a likeliest and an upper estimate. The terms are the settings in force for the GPU, and `host_w` is its
share of the host's power, which a longer run also costs.

The budget is the slowdown that the operator permits, as a share of either busy time or run time: that is its
measure. The allowance is the slowdown that the caller permits for this choice. The overlap is the share of a
cap's extra busy time that adds no run time, because the host works meanwhile.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from msgspec import Struct

from dvfsd.config.records import WorkClass
from dvfsd.estimate.curve import Curve
from dvfsd.estimate.ranges import Ranged
from dvfsd.estimate.regression import STANDARD_ERRORS
from dvfsd.gpu.records import Card
from dvfsd.policy.records import Terms

BUSY_CLASSES = tuple(work_class for work_class in WorkClass if work_class is not WorkClass.IDLE)

# A cap must save this share of the energy, since less is within the noise of the power readings.
MIN_SAVING = 0.005
# The search stops at a cap whose slowdown is this far over the allowance, since no lower one will fit.
WELL_PAST = 0.03
# The first pass of the search takes one clock in this many.
COARSE_STEPS = 4
# On a card that lists no clocks, those that are considered lie this far apart.
NOMINAL_STEP_MHZ = 15


class Feasible(Struct, frozen=True):
    """The clocks that may be chosen. No cap at all is always one of them."""

    lowest_mhz: float
    allowance: float = math.inf  # The most that the upper estimate of the slowdown may be.
    safe_bound: float = math.inf  # The most that a cap may slow work which follows the clock in full.
    # The card's power limit. A cap under which the work would draw more does nothing.
    allotted_w: float = math.inf
    # The job is slowed this much whatever is chosen here, so a cap adds run time only beyond it.
    sunk_slowdown: float = 0.0
    only_lowest: bool = False  # The clock is prescribed, so take the lowest that is feasible.


def choose(curve: Curve, terms: Terms, feasible: Feasible) -> int | None:
    """The feasible cap of least energy, or None if no cap is feasible or saves enough."""
    clocks = _clocks_mhz(terms.card)
    caps = clocks[bisect_left(clocks, feasible.lowest_mhz) : -1]  # The top clock is the same as no cap.
    if feasible.safe_bound < math.inf:
        caps = [mhz for mhz in caps if curve.safe_bound(mhz) <= feasible.safe_bound]
    if feasible.only_lowest:
        return min(caps, default=None)

    def does_nothing(cap_mhz: int) -> bool:
        """Whether the card would stay below this cap anyway, by itself or for its power limit."""
        limited = feasible.allotted_w < math.inf and curve.watts(cap_mhz).busy > feasible.allotted_w
        return limited or curve.safe_bound(cap_mhz) <= 0

    # Keep the caps below the first that does nothing, and put the highest first.
    caps = caps[: bisect_left(caps, True, key=does_nothing)][::-1]
    # The curve is smooth, so a coarse pass from the top finds where to look closely.
    costs = {}
    for cap_mhz in (*caps[::COARSE_STEPS], *caps[-1:]):
        costs[cap_mhz] = cost(curve, terms, feasible, cap_mhz)
        if likely_slowdown(curve, cap_mhz) > feasible.allowance + WELL_PAST:
            break
    if not costs:
        return None
    middle = caps.index(min(costs, key=costs.__getitem__))
    near = caps[max(middle - COARSE_STEPS + 1, 0) : middle + COARSE_STEPS]
    least, best_mhz = min((cost(curve, terms, feasible, mhz), mhz) for mhz in near)
    return best_mhz if least < 1 - MIN_SAVING else None


def cost(curve: Curve, terms: Terms, feasible: Feasible, cap_mhz: int | None) -> float:
    """The energy under this cap over that with none, or infinity if it does not fit the allowance."""
    if upper_slowdown(curve, cap_mhz) > feasible.allowance:
        return math.inf
    # The job may wait for a slower GPU anyway. With no cap, this one is taken to draw its mean power during
    # that wait. So the uncapped energy grows by the part of the cap's slowdown that fits in the wait.
    sunk = min(likely_slowdown(curve, cap_mhz), feasible.sunk_slowdown) if feasible.sunk_slowdown else 0.0
    return curve.energy_ratio(cap_mhz, terms.host_w) / (1 + sunk)


def likely_slowdown(curve: Curve, cap_mhz: int | None) -> float:
    """The likeliest slowdown under a cap, as a share of busy time or of run time, as the budget is."""
    impact = curve.at(cap_mhz)
    return impact.slowdown * (1 - impact.overlap) * curve.busy_share_of_measure


def lower_slowdown(curve: Curve, cap_mhz: int | None) -> float:
    """The lower estimate of a cap's slowdown, as a share of busy time or of run time, as the budget is."""
    impact = curve.at(cap_mhz)
    # A probe is a short trial of a cap, and a noisy one may show more slowdown than the cap can cause. Only
    # caps with a low enough lower estimate are probed, so this is held to the worst case.
    lowest = min(impact.slowdown - STANDARD_ERRORS * impact.error, impact.worst)
    return lowest * (1 - impact.most_overlap) * curve.busy_share_of_measure


def upper_slowdown(curve: Curve, cap_mhz: int | None) -> float:
    """The upper estimate less the tolerance, in the budget's measure. This must fit the allowance."""
    scale = curve.busy_share_of_measure * (1 - curve.at(cap_mhz).least_overlap)
    return curve.upper(cap_mhz, curve.tolerance) * scale


def masked_slowdown(curve: Curve, cap_mhz: int | None) -> float:
    """What a cap may add to its likeliest slowdown with no counter showing it, in the budget's measure."""
    impact = curve.at(cap_mhz)
    masked = min(impact.masked, max(impact.worst - impact.slowdown, 0.0))
    return masked * (1 - impact.overlap) * curve.busy_share_of_measure


def ranged_slowdown(curve: Curve, cap_mhz: int | None) -> Ranged:
    """The slowdown and the range that is reported for it, in the budget's measure."""
    impact, (_, low, high), scale = curve.at(cap_mhz), curve.ranged(cap_mhz), curve.busy_share_of_measure
    return Ranged(
        likely_slowdown(curve, cap_mhz),
        low * (1 - impact.most_overlap) * scale,
        high * (1 - impact.least_overlap) * scale,
    )


def floor_mhz(terms: Terms, classes: Iterable[WorkClass]) -> int:
    """The lowest cap for work of these classes, which is the highest of the profile's minimums for them."""
    return max(terms.profile.min_clocks_mhz[each] for each in classes)


def _clocks_mhz(card: Card) -> Sequence[int]:
    return card.clocks_mhz or range(NOMINAL_STEP_MHZ, (card.max_sm_mhz or 0) + 1, NOMINAL_STEP_MHZ)
