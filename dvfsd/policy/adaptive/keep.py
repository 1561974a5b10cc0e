"""The cap that one GPU keeps between references and probes.

A reference is a moment with no cap, and a probe is a moment at a trial clock. The allowance is the slowdown
that the job's account lets it aim for now. A window is about a second of readings, and a phase is a stretch
of one kind of work.
"""

import math

from msgspec.structs import replace

from dvfsd.estimate.curve import Curve
from dvfsd.policy.adaptive.account import Account
from dvfsd.policy.choose import Feasible, choose, cost, floor_mhz, likely_slowdown
from dvfsd.policy.tracked import Tracked

# Between references, the cap is raised only when its slowdown is this far over the allowance.
HYSTERESIS = 0.015
# Between references, a cap that fits is changed only to save this further share of the energy.
MIN_GAIN = 0.0075
# A window that is slowed this much more than is allowed begins a new phase, and the cap follows at once.
HARD_PHASE = 0.08
# Below this budget, `HARD_PHASE` shrinks in proportion. The caps are shallower, so little would pass it.
SMALL_BUDGET = 0.04
# A window is easy if it is slowed by less than this share of what the cap was chosen for.
EASY_SHARE = 0.25
# This many easy windows in a row begin a new phase too.
EASY_WINDOWS = 2


class Keeper:
    def __init__(self, account: Account) -> None:
        self.account = account
        self.cap_mhz: int | None = None
        self._chosen_for: Curve | None = None  # The curve of the work at the last choice.
        self._easy_windows = 0

    def choice_mhz(
        self, gpu: Tracked, allowance: float, sunk: float, *, bounded: bool, sticky: bool
    ) -> int | None:
        """The cap to keep. `sunk` is the slowdown that the job has anyway, from the GPU that sets its pace.

        A `bounded` GPU may not go below the safe bound, which is the clock at which even work that follows
        the clock in full keeps the budget. A `sticky` one keeps a cap that is good enough.
        """
        curve, terms, budget, kept_mhz = gpu.estimator.curve, gpu.terms, self.account.budget, self.cap_mhz
        if not curve.model.has_work:
            return None
        self._chosen_for = curve
        feasible = Feasible(
            lowest_mhz=floor_mhz(terms, gpu.watch.classes),
            allowance=allowance,
            safe_bound=budget if bounded else math.inf,
            sunk_slowdown=sunk,
            allotted_w=gpu.watch.latest.setting.power_limit_w or math.inf,
        )
        best_mhz = choose(curve, terms, feasible)
        if not sticky or kept_mhz is None:
            return best_mhz
        permitted = kept_mhz >= feasible.lowest_mhz and curve.safe_bound(kept_mhz) <= feasible.safe_bound
        lenient = replace(feasible, allowance=allowance + min(HYSTERESIS, allowance))
        loss = cost(curve, terms, lenient, kept_mhz) - cost(curve, terms, lenient, best_mhz)
        return kept_mhz if permitted and loss <= MIN_GAIN else best_mhz

    def sees_new_phase(self, gpu: Tracked, allowance: float) -> bool:
        """Whether the window that just ended is quite unlike the work that the cap was chosen for."""
        curves, budget = (gpu.window_curve, self._chosen_for or gpu.estimator.curve), self.account.budget
        latest, usual = (likely_slowdown(each, self.cap_mhz) for each in curves)
        # A counter at its maximum can hide a slowdown, so the most that could be masked is counted too.
        masked, usual_masked = (each.at(self.cap_mhz).masked for each in curves)
        easy = latest + masked < EASY_SHARE * (usual + usual_masked) and usual > EASY_SHARE * budget
        self._easy_windows = self._easy_windows + 1 if easy else 0
        # An easy phase gets a low cap, which costs a second of delay when harder work returns. A job that
        # is deep in debt cannot afford that.
        eased = self._easy_windows >= EASY_WINDOWS and not self.account.is_deep_in_debt
        return eased or latest > allowance + HARD_PHASE * min(budget / SMALL_BUDGET, 1.0)
