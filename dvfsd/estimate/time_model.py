"""The busy time that a job's work takes under each cap.

The main fit is on all of the amounts. It is precise, but trusts both the reported clock and the DRAM's
traffic, so noisier fits check it: the bytes check the clock, and floating-point operations check the bytes.

    slowdown = the main fit's growth + the cycles' share of the time x the clock gap + the operations' excess

The amounts are the kinds of work that the counters show: bytes to DRAM and over links, and cycles. The clock
gap is the difference between the reported clock and the one that runs.

A row sums a second or two of readings under one cap. Opaque work is busy time that no counter explains. GPM
is NVML's set of fine counters, and a card without it shows only utilization.memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from operator import mul
from typing import NamedTuple

from dvfsd.estimate.clock_gap import NARROW_SD, SEEN_GAP, WIDE_SD, Cycles, Gap, clock_gap, gap_in_totals
from dvfsd.estimate.pipes import BytesByPipes
from dvfsd.estimate.prior import Expected
from dvfsd.estimate.regression import MARGIN_ERRORS, Normal
from dvfsd.estimate.response import BYTES, CYCLES, Point, Regressor, Response
from dvfsd.estimate.rows import Row, total
from dvfsd.sampler.records import Amounts

GROUPS = (BYTES, BYTES, CYCLES, CYCLES, CYCLES)  # Each field of Amounts counts either bytes or cycles.

# The relative noise in one second's busy time, until the rows show otherwise.
ASSUMED_SCATTER = 0.015
# How much the time for a unit of one amount may differ from that for a unit of another, as a share.
WEIGHT_SD = 0.4
# utilization.memory is not quite in proportion to the bytes, and misses a slowdown by about this share of it.
UTILIZATION_SD = 0.09
# Floating-point operations check the main fit if they keep their pipes busy for this share of the time.
MIN_FLOPS_SHARE = 0.005
# The rate of floating-point operations must stay within this factor of its mean in every row. Otherwise the
# job has phases without them, and they are no check.
FLOPS_RANGE = 1.6
# Floating-point operations add only the slowdown that they show by more than this many standard errors.
FLOPS_ERRORS = 2.0
# The bytes are fitted to the pipes only if each is active for this share of the time.
MIN_PIPE_SHARE = 0.001


class Slowdown(NamedTuple):
    mean: float
    # The main fit's standard error, which is the doubt that more rows under the cap would shrink.
    error: float
    margin: float  # How far the upper estimate lies above the mean. It covers the counters' own faults too.
    worst_gap: float  # What a clock gap may add to the safe bound, which rests on the reported clock.


class TimeModel:
    def __init__(self, rows: Sequence[Row], expected: Expected) -> None:
        self._expected = expected
        # A row is attributable unless the cap of another of the job's GPUs may have set its pace.
        self._rows = [row for row in rows if row.is_busy and row.attributable]
        self.mix = total(self._rows or [row for row in rows if row.is_busy])
        self.measured_mhz = {
            row.cap_mhz for row in self._rows if row.cap_mhz and expected.stretch(row.cap_mhz)
        }
        self.response = self._fit(lambda row: row.amounts, NARROW_SD)
        self._seconds_per_unit = [max(weight, 0.0) for weight in self.response.weights]
        # The checks need rows both with a cap and with none.
        self._can_check = bool(self.measured_mhz) and any(row.is_reference for row in self._rows)
        self._gap, self._excess = cache(self._clock_gap), cache(self._flops_excess)
        self.slowdown, self.shares = lru_cache(self._slowdown), lru_cache(self._shares)
        self._by_all = cache(partial(self.response.growth, amounts=self.mix.amounts))

    def _slowdown(self, from_mhz: int | None, to_mhz: int | None, amounts: Amounts) -> Slowdown:
        """The extra busy time that this work takes under one cap, as a share of its time under another."""
        growth, gap = self.response.growth(from_mhz, to_mhz, amounts), self._gap(from_mhz, to_mhz)
        cycles_share = self.shares(amounts).cycles
        unresolved = cycles_share * gap.unresolved
        # The error of the counters of bytes. It bears on the share of the time that does not go to cycles.
        counter_sd = self.mix.rounding_s / (self.mix.busy_s or 1.0)
        if not self._expected.has_gpm:
            counter_sd = math.hypot(counter_sd, UTILIZATION_SD * growth.mean)
        whole_sd = math.hypot(growth.sd, cycles_share * gap.sd, (1 - cycles_share) * counter_sd)
        return Slowdown(
            mean=growth.mean + cycles_share * gap.mean + self._excess(from_mhz, to_mhz),
            error=growth.sd,
            margin=max(MARGIN_ERRORS * whole_sd, unresolved),
            worst_gap=unresolved if self._expected.has_gpm else (1 - cycles_share) * self._gap_without_gpm,
        )

    @cached_property
    def _gap_without_gpm(self) -> float:
        """The largest plausible clock gap in work that is measured by its bytes, on a card without GPM.

        No counter shows the Tensor Cores there. So work that meets the power limit is taken to use them,
        unless it saturates the DRAM, as a stream does. Opaque work gets no gap, and so keeps the safe bound.
        """
        if not self._can_check:
            return 0.0
        return SEEN_GAP * self._expected.clocks.throttled_share * (1 - self.mix.saturated_s / self.mix.busy_s)

    def mix_growth(self, cap_mhz: int | None) -> float:
        """The main fit's slowdown of the job's mean work."""
        return self._by_all(None, cap_mhz).mean

    def _shares(self, amounts: Amounts) -> Amounts:
        """The share of the uncapped time that goes to each amount."""
        times_s = list(map(mul, self._seconds_per_unit, amounts))
        total_s = sum(times_s)
        return Amounts._make([each / total_s for each in times_s]) if total_s else Amounts(opaque=1.0)

    def work_s(self, row: Row) -> float:
        """The busy time that a row's work would have taken with no cap."""
        return self.response.value(None, row.amounts) if row.cap_mhz else row.busy_s

    @cached_property
    def scatter(self) -> float:
        """The relative noise in one busy second."""
        if not self.mix.busy_s:
            return 0.0
        return self.response.fit.scatter * math.sqrt(self.point(self.mix).size / self.mix.busy_s)

    @staticmethod
    def point(row: Row) -> Point:
        return _point(row, row.amounts)

    def _fit(self, amounts_of: Callable[[Row], Amounts], step_sd: float) -> Response:
        """Regress the rows' busy time on these amounts.

        Amounts are seconds at the card's peak rate, so the prior gives the same weight to all that a counter
        shows. `step_sd` is the share by which the time may jump as soon as a cap binds.
        """
        expected, mix, busy_s = self._expected, amounts_of(self.mix), self.mix.busy_s
        # Opaque work is counted in cycles at the top clock, so `per_cycle` is its prior weight. The other
        # amounts share the rest of the busy time.
        per_cycle, counted = expected.per_cycle, sum(mix) - mix.opaque
        # A weight of 1 means work at the peak rate. One near 0 would make the work free, hence the floor.
        per_unit = max((busy_s - per_cycle * mix.opaque) / counted, 1 / 2) if counted else 1.0
        weights = [*[Normal(per_unit, WEIGHT_SD * per_unit)] * (len(mix) - 1), Normal(per_cycle, per_cycle)]
        regressors = list(map(Regressor, weights, expected.time_shapes(mix, busy_s), GROUPS))
        points = [_point(row, amounts_of(row)) for row in self._rows]
        scatter = ASSUMED_SCATTER * math.sqrt(busy_s / sum(mix) if any(mix) else 1.0)
        return Response(regressors, expected, points, scatter, step_sd)

    def _clock_gap(self, from_mhz: int | None, to_mhz: int | None) -> Gap:
        # `bytes_only` is a copy of the amounts if the work moved too few bytes to measure it by.
        expected, has_bytes = self._expected, self.mix.bytes_only != self.mix.amounts
        if expected.stretch(to_mhz) == expected.stretch(from_mhz):
            return Gap()
        # There is no estimate until the fits can be compared. Without GPM, work that shows no bytes needs
        # none: it is opaque, and so is already taken to follow the clock in full.
        if not (self._can_check and (has_bytes or expected.has_gpm)):
            return Gap(sd=NARROW_SD)
        if self._cycles.share < NARROW_SD:  # So little is counted in cycles that a gap would not matter.
            return Gap()
        in_totals = in_pipes = None
        if has_bytes:
            by_bytes = self._by_bytes.growth(from_mhz, to_mhz, self.mix.bytes_only)
            in_totals = gap_in_totals(self._by_all(from_mhz, to_mhz), by_bytes, self._cycles)
            if in_totals.sd > NARROW_SD and self._by_pipes:  # Steady work needs no more than its totals.
                in_pipes = self._by_pipes.measured_gap(from_mhz, to_mhz)
        return clock_gap(in_totals, in_pipes, self._cycles)

    @cached_property
    def _cycles(self) -> Cycles:
        """How much of the job's work is counted in cycles, and how much may be on the Tensor Cores.

        Without GPM, Tensor Core work shows only as opaque time, so any of that may be such work.
        """
        shares = self.shares(self.mix.amounts)
        if not self._expected.has_gpm:
            return Cycles(shares.cycles, 1.0, shares.opaque)
        active_s = self.mix.amounts.tensor * self._expected.per_cycle
        return Cycles(
            shares.cycles, shares.tensor / (shares.cycles or 1.0), active_s / (self.mix.busy_s or 1.0)
        )

    @cached_property
    def _by_bytes(self) -> Response:
        return self._fit(lambda row: row.bytes_only, WIDE_SD)

    @cached_property
    def _by_pipes(self) -> BytesByPipes | None:
        amounts = self.mix.amounts
        has_all = amounts.dram and min(amounts.tensor, amounts.arithmetic) > MIN_PIPE_SHARE * self.mix.busy_s
        return BytesByPipes(self._rows, self.mix, self._expected) if has_all else None

    def _flops_excess(self, from_mhz: int | None, to_mhz: int | None) -> float:
        """The slowdown that floating-point operations clearly show beyond the main fit's.

        A slower L2 cache can change the traffic to DRAM, while the operations stay the same.
        """
        if not self._by_flops:
            return 0.0
        by_flops = self._by_flops.growth(from_mhz, to_mhz, [1.0])
        by_all = self._by_all(from_mhz, to_mhz)
        return max(by_flops.mean - FLOPS_ERRORS * by_flops.sd - by_all.mean, 0.0)

    @cached_property
    def _by_flops(self) -> Response | None:
        # Beside Tensor Core work, other operations are incidental, and come and go with the mix. The Tensor
        # Cores' own cycles are no check either, since the clock gap makes them err more often than bytes do.
        least = max(MIN_FLOPS_SHARE * self.mix.busy_s, self.mix.amounts.tensor)
        if not (self._can_check and self.mix.flops > least):
            return None
        per_flop = self.mix.busy_s / self.mix.flops
        if not all(1 / FLOPS_RANGE < per_flop * row.flops / row.busy_s < FLOPS_RANGE for row in self._rows):
            return None
        flops = Regressor(Normal(per_flop, per_flop), lambda cap_mhz: 1 + self.mix_growth(cap_mhz))
        points = [Point(row.cap_mhz, [row.flops], row.busy_s) for row in self._rows]
        return Response([flops], self._expected, points, ASSUMED_SCATTER * math.sqrt(per_flop))


def _point(row: Row, amounts: Amounts) -> Point:
    """A row as a measurement of busy time.

    The counters err by about as much in a second that is partly idle as in a busy one. So the row's noise
    grows with all of its time, and a brief burst of work says little.
    """
    idle_s = max(row.seconds - row.busy_s, 0.0)
    return Point(row.cap_mhz, amounts, row.busy_s, blur=sum(amounts) * idle_s / row.busy_s)
