"""The power that a job draws under each cap.

Energy is regressed on the idle time and on the busy time that goes to each amount. An amount is one kind of
work that the counters show, such as DRAM traffic or Tensor Core cycles.

A row sums a second or two of readings under one cap. The regression has a weight for each amount, which is
its power with no cap, and a shape, which is the factor that the card's profile expects a cap to put on that.
"""

from collections.abc import Sequence

from dvfsd.estimate.prior import Expected
from dvfsd.estimate.regression import Normal
from dvfsd.estimate.response import Point, Regressor, Response
from dvfsd.estimate.rows import Row
from dvfsd.estimate.time_model import GROUPS, TimeModel
from dvfsd.sampler.records import Amounts

# The relative noise in one second's energy, until the rows show otherwise.
ASSUMED_SCATTER = 0.015
# The power and the counters are read over times that differ by about this much. When work starts or stops,
# that puts some of a window's energy into its neighbour.
SKEW_S = 0.1
# How much the power in one amount's time may differ from the job's mean, as a share.
WEIGHT_SD = 0.3
# How much the power may jump as soon as a cap binds, since a card then leaves its power limit.
STEP_SD = 0.06
# The power of an idle context as a share of the card's limit, until it has been seen.
IDLE_POWER = Normal(0.18, 0.05)


class PowerModel:
    def __init__(self, rows: Sequence[Row], expected: Expected, time: TimeModel) -> None:
        self._time, mix = time, time.mix
        limit_w = expected.card.default_power_limit_w or max(
            (r.energy_j / r.seconds for r in rows), default=1.0
        )
        idle = Normal(IDLE_POWER.mean * limit_w, IDLE_POWER.sd * limit_w)
        busy_w = max((mix.energy_j - idle.mean * (mix.seconds - mix.busy_s)) / (mix.busy_s or 1.0), idle.mean)
        shapes = expected.power_shapes(mix.amounts, mix.busy_s)
        # The weights are powers with no cap, while most rows were measured under one. So the prior is the
        # mean busy power, divided by the mean factor that the rows' caps are expected to have put on it.
        shaped = list(zip(time.shares(mix.amounts), shapes, strict=True))
        ratios = {
            mhz: sum(share * shape(mhz) for share, shape in shaped) for mhz in {r.cap_mhz for r in rows}
        }
        shaped_s = sum(row.busy_s * ratios[row.cap_mhz] for row in rows)
        uncapped_w = busy_w * sum(row.busy_s for row in rows) / shaped_s if shaped_s else busy_w
        weights = [Normal(uncapped_w, WEIGHT_SD * uncapped_w)] * len(GROUPS)
        regressors = [
            *map(Regressor, weights, shapes, GROUPS),
            Regressor(idle, expected.idle_power, group=max(GROUPS) + 1),
        ]
        self._scatter_j = ASSUMED_SCATTER * busy_w
        self._rise_w = busy_w - idle.mean  # How far the power moves when work starts or stops.
        points = [self.point(row) for row in rows if row.shows_power]
        self.response = Response(regressors, expected, points, self._scatter_j, STEP_SD)

    def busy_w(self, cap_mhz: int | None, amounts: Amounts) -> float:
        return max(self.response.value(cap_mhz, [*self._time.shares(amounts), 0.0]), 1.0)

    def idle_w(self, cap_mhz: int | None) -> float:
        return max(self.response.value(cap_mhz, [*Amounts(), 1.0]), 1.0)

    def point(self, row: Row) -> Point:
        """A row as a measurement of energy. One that is partly busy counts as noisier."""
        busy_s = [row.busy_s * share for share in self._time.shares(row.amounts)]
        idle_s = max(row.seconds - row.busy_s, 0.0)
        blur = blur_s(row.busy_s, idle_s, self._rise_w, self._scatter_j)
        return Point(row.cap_mhz, [*busy_s, idle_s], row.energy_j, blur)


def blur_s(busy_s: float, idle_s: float, rise_w: float, scatter_j: float) -> float:
    """The seconds of usual noise that have the variance which starts and stops add to a measured energy.

    Each misplaces about `rise_w * SKEW_S` joules. The power readings must not decide this: polls that
    missed every pause would look steadiest, and so their high power would count most.
    """
    return min(busy_s, idle_s) * (rise_w * SKEW_S / scatter_j) ** 2
