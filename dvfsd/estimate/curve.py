"""What each cap would do to one mix of work. Every policy, the prediction and the ledger read this curve.

The mix is given as amounts: the bytes and cycles that the counters show. Busy time that no counter explains
is opaque. A cap's stretch is the uncapped clock over the capped one, less 1. In this file, "masked" means
slowdown that no counter shows, and "overlap" means delay that the host's own work covers.

The baseline is the same work with no cap from dvfsd. The profile holds the curves expected of the card's
model, and is the prior. A reference is a measurement with no cap. `slowdown_of` says whether the slowdown
budget is a share of the GPU's busy time or of the job's run time.
"""

import math
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.clock_gap import MAX_GAP
from dvfsd.estimate.model import Model
from dvfsd.estimate.ranges import TOLERANCE, Ranged
from dvfsd.estimate.records import BaselineSource
from dvfsd.estimate.regression import STANDARD_ERRORS
from dvfsd.estimate.throttles import Heat
from dvfsd.sampler.records import Amounts

# Work can slow by this share while utilization.memory stays at 100. That counter reads 100 from about 78% of
# peak bandwidth, while streaming kernels reach 92%.
MASKED_SLOWDOWN = 92 / 78 - 1
# The slowdown that a saturated counter masks grows with this power of the stretch, up to the lowest cap that
# still reads 100. It is an assumption: a roofline loses nothing until its knee, a mix of kernels loses in a
# line (a power of 1), and streaming programs lie between.
KNEE_POWER = 3.0
# The reported range allows for a softer knee. Only work at full bandwidth can have all of that slowdown
# masked, and such work loses nothing to the first small stretch, so its power is at least this.
SOFTEST_KNEE_POWER = 2.0
# Work whose amounts add up to less than this share of its time spends most of that where no counter looks.
FULL_LOAD = 0.5
# The safe bound is the slowdown of work that follows the clock in full. It may be this much too low, since it
# rests on the reported clock.
CLOCK_DOUBT = 0.01
# Work of which more than this share is opaque shows nothing of its progress.
OPAQUE_SHARE = 0.9


class Watts(NamedTuple):
    busy: float
    idle: float


class Impact(Struct, frozen=True):
    """What one cap does to the work's time, against no cap."""

    worst: float = 0.0  # The slowdown if the work follows the true clock in full, less any slack that it has.
    slowdown: float = 0.0  # The likeliest extra busy time, as a share of the uncapped busy time.
    error: float = 0.0  # The part of its standard error that more time under the cap would shrink.
    margin: float = 0.0  # How far the upper estimate of what the counters show lies above `slowdown`.
    masked: float = 0.0  # The most slowdown beyond `slowdown` that could pass with no counter showing it.
    assumed: float = 0.0  # The part of `slowdown` that comes from taking opaque time to follow the clock.
    overlap: float = 0.0  # The share of the extra busy time that adds no run time.
    overlap_error: float = 0.0  # The standard error of `overlap`.

    @property
    def least_overlap(self) -> float:
        return max(self.overlap - STANDARD_ERRORS * self.overlap_error, 0.0)

    @property
    def most_overlap(self) -> float:
        return min(self.overlap + STANDARD_ERRORS * self.overlap_error, 1.0)


class Curve:
    """A model's predictions of time, power and energy for one mix of work, cached for each cap."""

    def __init__(
        self, model: Model, amounts: Amounts, slowdown_of: SlowdownOf, heat: Heat | None = None
    ) -> None:
        self.model, self.amounts, self.slowdown_of = model, amounts, slowdown_of
        self.heat = heat
        self._impacts: dict[int | None, Impact] = {}
        self._watts: dict[int | None, Watts] = {}

    @cached_property
    def baseline_mhz(self) -> int | None:
        """The cap that heat would impose if dvfsd did not, or None if heat would impose none.

        The baseline is taken at this clock. A card cools under a cap, and so when the cap is lifted for a
        moment it runs faster than it could keep up.
        """
        if self.heat and self.watts(None).busy > self.heat.power_w:
            return self.heat.sm_mhz
        return None

    @cached_property
    def busy_share(self) -> float:
        """The share of the run time in which the GPU is busy with no cap.

        For a budget in busy time, the host and the GPU are assumed to take turns. Otherwise it is fitted.
        """
        if self.slowdown_of is SlowdownOf.BUSY_TIME:
            return self.model.progress.busy_share_in_turn
        return min(max(self.model.progress.busy_share, 0.01), 1.0)

    @property
    def busy_share_of_measure(self) -> float:
        """The uncapped busy time, as a share of the time that the budget is of."""
        return self.busy_share if self.slowdown_of is SlowdownOf.RUN_TIME else 1.0

    @property
    def tolerance(self) -> float:
        """`TOLERANCE`, which is in the budget's measure, as a share of busy time."""
        return TOLERANCE / self.busy_share_of_measure

    @cached_property
    def shares(self) -> Amounts:
        """The share of the uncapped time that goes to each amount."""
        return self.model.time.shares(self.amounts)

    @property
    def is_opaque(self) -> bool:
        return self.shares.opaque > OPAQUE_SHARE

    @cached_property
    def saturated_share(self) -> float:
        """The share of this work's time in which utilization.memory is stuck at 100 with no cap."""
        return self.model.saturated_shares.get(None, 0.0) * self.shares.dram

    @cached_property
    def saturated_until(self) -> float:
        """The largest stretch at which utilization.memory has been seen to stay at 100."""
        shares = self.model.saturated_shares
        # The counter is still stuck under a cap if it reads 100 at least half as much as with none.
        stuck = (cap_mhz for cap_mhz, share in shares.items() if share >= shares.get(None, 0.0) / 2)
        return max(map(self.model.stretch, stuck), default=0.0)

    @property
    def source(self) -> BaselineSource:
        """Whether the curve rests on measurements both with and without a cap, or only on the profile."""
        measured = self.model.has_reference and self.model.measured_mhz
        return BaselineSource.REFERENCE if measured else BaselineSource.PROFILE

    def safe_bound(self, cap_mhz: int | None) -> float:
        """The most that a cap can slow any work, against the baseline."""
        return (1 + self.model.expected.safe_bound(cap_mhz)) / (1 + self.model.stretch(self.baseline_mhz)) - 1

    def at(self, cap_mhz: int | None) -> Impact:
        if cap_mhz not in self._impacts:
            self._impacts[cap_mhz] = self._impact(cap_mhz)
        return self._impacts[cap_mhz]

    def upper(self, cap_mhz: int | None, tolerance: float = 0.0) -> float:
        """The upper estimate of a cap's slowdown, with `tolerance` taken off its margin.

        Uncertainty may raise it at most `CLOCK_DOUBT` above the worst case. A measured slowdown may lie
        further above.
        """
        impact = self.at(cap_mhz)
        extra = max(impact.margin - tolerance, 0.0) + impact.masked
        past_worst = max(CLOCK_DOUBT - tolerance, 0.0)
        return min(impact.slowdown + extra, max(impact.slowdown, impact.worst) + past_worst)

    def ranged(self, cap_mhz: int | None) -> Ranged:
        """A cap's slowdown with the range to report. Noise within the tolerance is left out at each end."""
        impact = self.at(cap_mhz)
        noise = max(STANDARD_ERRORS * impact.error - self.tolerance, 0.0)
        low = max(impact.slowdown - impact.assumed - noise, 0.0)
        high = self.upper(cap_mhz, self.tolerance)
        soft, usual = (self._masked_by_saturation(cap_mhz, each) for each in (SOFTEST_KNEE_POWER, KNEE_POWER))
        return Ranged(impact.slowdown, low, min(high + soft - usual, max(high, impact.worst)))

    def watts(self, cap_mhz: int | None) -> Watts:
        if cap_mhz not in self._watts:
            self._watts[cap_mhz] = Watts(
                self.model.power.busy_w(cap_mhz, self.amounts), self.model.power.idle_w(cap_mhz)
            )
        return self._watts[cap_mhz]

    def energy_ratio(self, cap_mhz: int | None, host_w: float = 0.0) -> float:
        """(GPU watts + host watts) x run time under a cap, over the same with none."""
        impact, busy = self.at(cap_mhz), self.busy_share
        (busy_w, idle_w), (base_w, base_idle_w) = self.watts(cap_mhz), self.watts(self.baseline_mhz)
        # The times are shares of the baseline's run time. Delay that overlaps the host's work replaces idle
        # time, and the rest lengthens the run.
        extra = busy * impact.slowdown
        idle = max(1 - busy - impact.overlap * extra, 0.0)
        used = (busy + extra) * (busy_w + host_w) + idle * (idle_w + host_w)
        return used / (busy * base_w + (1 - busy) * base_idle_w + host_w)

    def _impact(self, cap_mhz: int | None) -> Impact:
        model = self.model
        # A cap at or above the baseline's clock is expected to cost nothing.
        if model.stretch(cap_mhz) <= model.stretch(self.baseline_mhz):
            return Impact(max(self.safe_bound(cap_mhz), 0.0))
        slowdown, error, margin, worst_gap = model.time.slowdown(self.baseline_mhz, cap_mhz, self.amounts)
        bound = self.safe_bound(cap_mhz)
        masked = self._masked_by_saturation(cap_mhz, KNEE_POWER)
        masked += self._unseen_share * max(bound - slowdown, 0.0)
        # A GPU that waits for its peers has slack, and can slow down without slowing the job. Slack is judged
        # by bytes, and peers may run other kernels, so it counts only once a cap this low has been tried.
        tried = (cap_mhz or 0) >= min(model.measured_mhz, default=math.inf)
        # The worst case is work that follows the true clock in full. `load_ratio` is below 1 if this GPU has
        # slack, and `worst_gap` is the slowdown that a clock gap may still add.
        slowest = (model.expected.load_ratio if tried else 1.0) * (1 + bound) - 1 + worst_gap
        # No work slows more than the true clock does, and that is at most `MAX_GAP` below the reported one.
        likeliest = min(max(slowdown, 0.0), (1 + bound) / (1 - MAX_GAP) - 1)
        assumed = min(self.shares.opaque * max(bound, 0.0), likeliest)
        impact = Impact(slowest, likeliest, error, margin, masked, assumed)
        if self.slowdown_of is SlowdownOf.BUSY_TIME or slowdown <= 0:
            return impact
        overlap, error = model.progress.overlap(cap_mhz)
        most = min((1 / self.busy_share - 1) / slowdown, 1.0)  # The overlap cannot exceed the idle time.
        return replace(impact, overlap=min(max(overlap, 0.0), most), overlap_error=min(error, most))

    @cached_property
    def _unseen_share(self) -> float:
        """The share of the time in which light work may slow with no counter showing it.

        The load is the counted amounts, in seconds at the peak rate, over the time that they take. The share
        grows from 0 at `FULL_LOAD` to all of the time that is not opaque at a load of 0.
        """
        counted = self.amounts._replace(opaque=0.0)
        time_s = self.model.time.response.value(None, counted)
        if not self.model.expected.has_gpm or time_s <= 0:
            return 0.0
        return (1 - self.shares.opaque) * max(1 - sum(counted) / time_s / FULL_LOAD, 0.0)

    def _masked_by_saturation(self, cap_mhz: int | None, power: float) -> float:
        """The slowdown that may pass unseen under this cap because utilization.memory is stuck at 100.

        It is largest at the lowest cap at which the counter still reads 100, and shrinks above that cap.
        """
        if not self.saturated_share:
            return 0.0
        edge = self.saturated_until
        nearness = min(self.model.stretch(cap_mhz) / edge, 1.0) if edge else 1.0
        return float(self.saturated_share * MASKED_SLOWDOWN * nearness**power)
