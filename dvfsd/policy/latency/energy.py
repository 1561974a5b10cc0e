"""What a cap does to a server's energy: the clock at which that is least, and the saving to expect.

A cap is an upper limit on the GPU's clock. A curve predicts the work's slowdown and power under each cap,
from a model that is fitted to the GPU's readings. A profile has such curves from a calibration of the card.
The terms are the settings in force for the GPU.
"""

import math
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from dvfsd.config.curves import top_clock_mhz
from dvfsd.config.records import Profile
from dvfsd.estimate.curve import Curve, Impact, Watts
from dvfsd.estimate.records import Traffic
from dvfsd.estimate.traffic import busy_share_at
from dvfsd.policy.choose import BUSY_CLASSES, Feasible, choose, floor_mhz
from dvfsd.policy.latency.floor import LOWEST_LEVEL
from dvfsd.policy.records import Terms

# A slower card both serves a request later and keeps it waiting longer, so the forecast takes latency to
# grow with this power of the work's time.
ELASTICITY = 2.0
# A cap may lie this share below the lowest clock whose power is known. It is then measured in its turn, so
# the search goes on down for as long as each step saves energy.
UNTRIED_SHARE = 0.2


class _ServerCurve(Curve):
    """What each cap does to a server's time and energy, with no margin for doubt about its slowdown.

    A server's latency is measured, so such doubt rules out no clock.
    """

    def __init__(self, curve: Curve, traffic: Traffic, profile: Profile) -> None:
        super().__init__(curve.model, curve.amounts, curve.slowdown_of, curve.heat)
        self.traffic = traffic
        profiled_mhz = max(profile.curves[each][0].sm_mhz for each in BUSY_CLASSES)
        measured_mhz = min(curve.model.measured_mhz, default=profiled_mhz)
        self.known_mhz = min(measured_mhz, profiled_mhz)  # The lowest clock that is measured or profiled.
        # Below this clock, `watts` assumes that power goes on falling, so that lower clocks get tried.
        # Clients that wait for replies lose throughput in each trial, so for them the fit is trusted down to
        # the lowest clock that is measured or profiled.
        self._edge_mhz = measured_mhz if traffic.keeps_pace else self.known_mhz
        self._choices: dict[tuple[Feasible, float], int | None] = {}

    def at(self, cap_mhz: int | None) -> Impact:
        return replace(super().at(cap_mhz), margin=0.0, masked=0.0)

    def watts(self, cap_mhz: int | None) -> Watts:
        """Below the clocks that were measured, the power of work falls at least in step with the clock.

        The fit is rough there. If it wrongly promised nothing, no lower clock would be tried to correct it.
        """
        fitted = super().watts(cap_mhz)
        if cap_mhz is None or cap_mhz >= self._edge_mhz:
            return fitted
        busy_w, idle_w = super().watts(self._edge_mhz)
        in_step_w = idle_w + (busy_w - idle_w) * cap_mhz / self._edge_mhz
        return Watts(min(fitted.busy, in_step_w), min(fitted.idle, idle_w))

    def energy_ratio(self, cap_mhz: int | None, host_w: float = 0.0) -> float:
        """The energy under a cap, over that with none.

        If requests arrive whatever the server's speed, they take no longer over all. The ratio is then that
        of the GPU's mean power, and the host costs nothing more.
        """
        if not self.traffic.keeps_pace:
            return super().energy_ratio(cap_mhz, host_w)
        return self._mean_w(cap_mhz) / self._mean_w(self.baseline_mhz)

    def best_mhz(self, terms: Terms, feasible: Feasible) -> int | None:
        key = feasible, terms.host_w
        if key not in self._choices:
            self._choices[key] = choose(self, terms, feasible)
        return self._choices[key]

    def _mean_w(self, cap_mhz: int | None) -> float:
        """The GPU's mean power under a cap, over both its busy and its idle time."""
        # Both busy shares may be too high, so take the lower. The curve's leaves out long pauses, and the
        # model's includes the busy time that caps added.
        uncapped = min(self.busy_share, self.model.busy_share or 1.0)
        busy = busy_share_at(uncapped, 1 + self.at(cap_mhz).slowdown, self.traffic)
        busy_w, idle_w = self.watts(cap_mhz)
        return busy * busy_w + (1 - busy) * idle_w


# Each cached curve lasts until the model is next fitted.
_CURVES: WeakKeyDictionary[Curve, _ServerCurve] = WeakKeyDictionary()


def least_energy_mhz(curve: Curve, terms: Terms) -> int | None:
    """The cap at which the server uses the least energy, or None if no cap saves anything."""
    served = _for_server(curve, terms)
    return served.best_mhz(terms, Feasible(_lowest_mhz(served, terms)))


def forecast_saving(curve: Curve, terms: Terms, used: float) -> float:
    """The share of its energy that tuning to its targets would save a server.

    `used` is its latency at full speed, as a share of its tightest target.
    """
    allowance = math.pow(used, -1 / ELASTICITY) - 1  # The slowdown that would use up that target.
    safe_bound = terms.slowdown_budget if terms.latency_sensitive else math.inf
    served = _for_server(curve, terms)
    cap_mhz = served.best_mhz(terms, Feasible(_lowest_mhz(served, terms), allowance, safe_bound))
    return 1 - served.energy_ratio(cap_mhz)


def _lowest_mhz(curve: _ServerCurve, terms: Terms) -> float:
    lowest_level_mhz = LOWEST_LEVEL * (top_clock_mhz(terms.card) or 0)
    return max(floor_mhz(terms, BUSY_CLASSES), lowest_level_mhz, (1 - UNTRIED_SHARE) * curve.known_mhz)


def _for_server(curve: Curve, terms: Terms) -> _ServerCurve:
    traffic = terms.serving.traffic if terms.serving else Traffic.CLOSED_LOOP
    if curve not in _CURVES or _CURVES[curve].traffic is not traffic:
        _CURVES[curve] = _ServerCurve(curve, traffic, terms.profile)
    return _CURVES[curve]
