"""The bytes that a job moves for each cycle of its pipes, which shows the clock gap where its mix varies.

The pipes are the Tensor Cores and the other arithmetic units. Each kind of kernel keeps them busy in its own
proportion, so together they tell the mix of kernels, and with it the bytes to expect. That holds at any
clock. If fewer bytes come under a cap, the cycles were overcounted.

    bytes = (w1 x Tensor Core cycles + w2 x other cycles) x (1 - the clock gap)

The clock gap is the share by which the clock that runs lies below the one that is reported. The fit
shows it only at the moments when bytes move. So it shows little of a gap that opens under matrix products
which move few bytes, in a job whose other kernels stream.
"""

import math
from collections.abc import Sequence

from dvfsd.estimate.clock_gap import WIDE_SD, Measurement
from dvfsd.estimate.prior import Expected
from dvfsd.estimate.regression import MARGIN_ERRORS, Normal
from dvfsd.estimate.response import Point, Regressor, Response
from dvfsd.estimate.rows import Row

# The relative noise in one second's bytes, until the rows show otherwise.
ASSUMED_SCATTER = 0.015
# Either pipe may account for this many times the job's bytes, or for as much less than none. The kernels'
# proportions are often alike, and it then takes a difference of large terms to tell them apart.
WEIGHT_SD = 3.0


class BytesByPipes:
    def __init__(self, rows: Sequence[Row], mix: Row, expected: Expected) -> None:
        """`mix` is the sum of the rows. It must have bytes, and cycles in both pipes."""
        self._cycles, moved = _cycles(mix), mix.amounts.dram
        per_cycle = moved / sum(self._cycles)
        # Both are left in one group, so they share their bends and have no tilt.
        regressors = [
            Regressor(Normal(per_cycle, WEIGHT_SD * moved / each), lambda _cap_mhz: 1.0)
            for each in self._cycles
        ]
        points = [Point(row.cap_mhz, _cycles(row), row.amounts.dram) for row in rows]
        scatter = ASSUMED_SCATTER * math.sqrt(per_cycle * moved / mix.busy_s)
        self._response = Response(regressors, expected, points, scatter, WIDE_SD)
        # A gap that opens under Tensor Core work may leave the other pipe's cycles as they are. It then shows
        # only in the share of the bytes that the fit puts down to the Tensor Cores.
        tensor = [mix.amounts.tensor, 0.0]
        least = self._response.value(None, tensor) - MARGIN_ERRORS * self._response.error(None, tensor)
        self._least_part = min(max(least / moved, 0.0), 1.0)

    def measured_gap(self, from_mhz: int | None, to_mhz: int | None) -> Measurement:
        """The share by which the bytes for the same cycles fall from one cap to another."""
        growth = self._response.growth(from_mhz, to_mhz, self._cycles)
        return Measurement(-growth.mean, growth.sd, self._least_part)


def _cycles(row: Row) -> list[float]:
    return [row.amounts.tensor, row.amounts.arithmetic]
