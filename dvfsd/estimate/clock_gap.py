"""The gap between the reported clock and the one that runs, as a slowdown of the time that goes to cycles.

Under Tensor Core work an H100 runs up to 12% below the clock that it reports, by an amount that changes with
the load. Cycles are then overcounted, and the slowdown that they give is too low. Bytes need no clock, so the
difference between the two slowdowns measures the gap. Its prior is a mixture of two normal distributions.
"""

import math

from dvfsd.estimate.regression import Normal
from dvfsd.sampler.records import Amounts

# A clock may run this share below the reported one, which is twice the most that has been seen.
MAX_GAP = 0.24
# A cap that leaves the gap about the same changes it with this standard deviation.
NARROW_SD = 0.01
# A cap that really moves the gap changes it with this standard deviation. Power limits on an H100 and an H200
# moved it by up to 9%.
WIDE_SD = 0.06
# This is the prior probability that a cap moves the gap by the wide amount.
WIDE_CHANCE = 0.2


def clock_gap(by_all: Normal, by_bytes: Normal | None, shares: Amounts, stretch: float) -> Normal:
    """The posterior mean and standard deviation of the change that a cap makes to the gap.

    `by_all` is the slowdown that all of the counters give, and `by_bytes` is that which bytes alone give, if
    it is known. `shares` are the shares of the time that go to each kind of work. `stretch` is the share by
    which the cap lengthens a cycle.
    """
    cycles_share = shares.cycles
    if not stretch or cycles_share < NARROW_SD:
        return Normal(0.0, 0.0)
    if by_bytes is None:
        return Normal(0.0, NARROW_SD)
    seen = (by_bytes.mean - by_all.mean) / cycles_share
    # As in Hausman's test, this is the variance of the difference between a noisy and an efficient estimate.
    noise = max(by_bytes.sd**2 - by_all.sd**2, (by_all.sd / 2) ** 2, 1e-12) / cycles_share**2
    narrow, wide = NARROW_SD**2, WIDE_SD**2
    log_odds = math.log(WIDE_CHANCE / (1 - WIDE_CHANCE))
    log_odds += _log_density(seen, wide + noise) - _log_density(seen, narrow + noise)
    chance = (1 + math.tanh(log_odds / 2)) / 2
    narrow_gain, wide_gain = narrow / (narrow + noise), wide / (wide + noise)
    gain = narrow_gain + chance * (wide_gain - narrow_gain)
    error = math.sqrt(gain * noise + chance * (1 - chance) * (seen * (wide_gain - narrow_gain)) ** 2)
    # A gap has been seen only under Tensor Core work, so the error of other work is cut to the narrow one.
    tensor_part = shares.tensor / cycles_share
    error -= max(error - NARROW_SD, 0.0) * (1 - tensor_part)
    # Bytes that show more slowdown are believed in full. Bytes that show less are hardly believed, since a
    # copy that runs beside the work keeps its pace under any cap.
    return Normal(max(gain * seen, -NARROW_SD * tensor_part), error)


def _log_density(value: float, variance: float) -> float:
    return -(value**2 / variance + math.log(variance)) / 2
