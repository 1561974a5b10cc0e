"""The gap between the reported clock and the one that runs, as a slowdown of the time that goes to cycles.

Under Tensor Core work an H100 runs up to 12% below the clock that it reports, by an amount that changes with
the load. Cycles are then overcounted, and the slowdown that they give is too low. Bytes need no clock, so a
fall in the bytes for each cycle measures the gap.

    likeliest gap = that fall, shrunk towards 0 by a prior that is a mixture of two normal distributions
    largest gap   = the gap that such a load has been seen to open, or less if the bytes rule that out

The totals of bytes and cycles show all of that fall, but also every chance difference in the mix of work. A
fit on the pipes (`pipes.py`) allows for the mix, but may show only a part of the gap. It therefore gives a
range, to which the totals' estimate is held.

A cap limits the clock, by a clock lock or a power limit. GPU counters show work in two ways: as bytes moved,
and as the share of cycles in which a pipe is active. A slowdown is the extra busy time under a cap, as a
share of the time with none.
"""

import math
from typing import NamedTuple

from dvfsd.estimate.regression import MARGIN_ERRORS, Normal

# A clock may run this share below the reported one, which is twice the most that has been seen.
MAX_GAP = 0.24
# A cap that leaves the gap about the same changes it with this standard deviation.
NARROW_SD = 0.01
# A cap that really moves the gap changes it with this standard deviation.
WIDE_SD = 0.06
# This is the prior probability that a cap moves the gap by the wide amount.
WIDE_CHANCE = 0.2
# Power limits on an H100 and an H200 moved the gap by up to this much. Nobody knows whether a lock does.
SEEN_GAP = 0.09
# They did so on jobs whose Tensor Cores were active for this share of the time or more. A lighter load is
# assumed to move it less, in proportion.
SEEN_GAP_LOAD = 0.43


class Cycles(NamedTuple):
    """The part of a job's work that is counted in cycles."""

    share: float  # Its share of the busy time.
    tensor_part: float  # The part of that share which may be Tensor Core work.
    tensor_load: float  # The share of the busy time in which the Tensor Cores may be active.


class Measurement(NamedTuple):
    """One measurement of a cap's change to the gap."""

    mean: float
    sd: float
    least_part: float = 1.0  # It shows at least this share of the change.


class Gap(NamedTuple):
    """The change that a cap makes to the gap."""

    mean: float = 0.0
    sd: float = 0.0
    unresolved: float = 0.0  # How far the largest change that is still plausible lies above the mean.


def gap_in_totals(by_all: Normal, by_bytes: Normal, cycles: Cycles) -> Measurement:
    """The gap that explains the difference between the slowdown by all counters, and that by bytes."""
    # As in Hausman's test, this is the variance of the difference between a noisy and an efficient estimate.
    # Both are themselves estimated, so a floor keeps their difference from vanishing by chance.
    variance = max(by_bytes.sd**2 - by_all.sd**2, (by_all.sd / 2) ** 2, 1e-12)
    # Only the time in cycles is miscounted.
    return Measurement((by_bytes.mean - by_all.mean) / cycles.share, math.sqrt(variance) / cycles.share)


def clock_gap(in_totals: Measurement | None, in_pipes: Measurement | None, cycles: Cycles) -> Gap:
    """Estimate a cap's change to the gap.

    `in_totals` is None if the job moves too few bytes, which then rule nothing out.
    """
    plausible = SEEN_GAP * min(cycles.tensor_load / SEEN_GAP_LOAD, 1.0) * cycles.tensor_part
    if in_totals is None:
        return Gap(0.0, NARROW_SD, plausible)
    (mean, sd), largest = _posterior(in_totals), in_totals.mean + MARGIN_ERRORS * in_totals.sd
    if in_pipes and in_pipes.sd < in_totals.sd:
        # The change is at least what the pipes show, and at most the largest that could show so little.
        if in_pipes.least_part:
            most = (max(in_pipes.mean, 0.0) + MARGIN_ERRORS * in_pipes.sd) / in_pipes.least_part
            mean, largest = min(mean, most), min(largest, most)
            sd = min(sd, in_pipes.sd / in_pipes.least_part)
        mean = max(mean, min(_posterior(in_pipes).mean, plausible))
    # A negative estimate is limited, since a copy that runs beside the work moves its bytes at the same rate
    # under any cap, and so makes the bytes show too little slowdown.
    mean = max(mean, -NARROW_SD * cycles.tensor_part)
    # A gap has been seen only under Tensor Core work, so the error of other work is cut to the narrow one.
    sd -= max(sd - NARROW_SD, 0.0) * (1 - cycles.tensor_part)
    return Gap(mean, sd, max(min(largest, plausible) - mean, 0.0))


def _posterior(seen: Measurement) -> Normal:
    """What was seen, shrunk towards 0. It is shrunk less the likelier it makes the wide prior."""
    narrow, wide, noise = NARROW_SD**2, WIDE_SD**2, seen.sd**2
    log_odds = math.log(WIDE_CHANCE / (1 - WIDE_CHANCE))
    log_odds += _log_density(seen.mean, wide + noise) - _log_density(seen.mean, narrow + noise)
    chance = (1 + math.tanh(log_odds / 2)) / 2  # The logistic function, in a form that cannot overflow.
    gain = (1 - chance) * narrow / (narrow + noise) + chance * wide / (wide + noise)
    return Normal(gain * seen.mean, math.sqrt(gain) * seen.sd)


def _log_density(value: float, variance: float) -> float:
    return -(value**2 / variance + math.log(variance)) / 2
