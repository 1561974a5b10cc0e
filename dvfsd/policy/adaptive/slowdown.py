"""How much one cap slowed a phase.

The same work moves the same bytes and does the same arithmetic at any clock. So the slowdown is a signal's
rate in the reference over its rate under the cap.
"""

import math

from msgspec import Struct

from dvfsd.policy.adaptive.measurement import POLLS_PER_SECOND, Measurement, is_busy
from dvfsd.policy.adaptive.phase import Phase
from dvfsd.policy.clocks import stretch
from dvfsd.records import Observation, Signal, WorkClass

# Below these rates a signal may come from a polling kernel, or one count is a whole 5% budget.
WEAKEST_PCT = {Signal.MEMORY: 20.0, Signal.DRAM: 3.0, Signal.ARITHMETIC: 5.0, Signal.LINK: 3.0}
OVERLAP_PCT = 20.0  # Of a link's capacity. Less cannot fill a usable share of the memory's bandwidth.
ROUNDING_PCT = 0.29  # The standard error of rounding to whole percents. Averaging a steady value keeps it.
LEAST_NOISE = 0.003  # Of one reading: two that happen to agree do not prove a noiseless signal.
STANDARD_ERRORS = 1.0  # Added to each estimate. The account corrects the rest over the following minutes.

# utilization.memory reads 100 from about 78% of peak bandwidth, while streaming kernels reach 92%.
HIDDEN_SLOWDOWN = 92 / 78 - 1
# An assumption. A roofline loses nothing until its knee, and a mix of kernels loses in a straight line (a
# power of 1). Streaming programs lie between the two.
KNEE_POWER = 2.5
LIKELY_SHARE = 1 / 3  # Of what may be hidden. Most work that saturates the counter is wholly memory-bound.
SATURATED_SHARE = 0.25  # With fewer polls than this at 100, clipping hardly moves the mean.


class Slowdown(Struct, frozen=True):
    likely: float
    at_most: float  # With its uncertainty. This is what must fit the budget.


def _tells(signal: Signal, rate_pct: float, work_class: WorkClass) -> bool:
    # A transfer that overlaps other work keeps its pace however slow that work gets.
    fits = signal is not Signal.LINK or work_class is WorkClass.COMMUNICATION
    return fits and rate_pct >= WEAKEST_PCT[signal]


def shows_progress(observation: Observation) -> bool:
    return any(
        is_busy(entry) and _tells(entry.signal, entry.rate_pct / entry.busy_share, observation.work_class)
        for entry in observation.progress
    )


def usable_signals(phase: Phase) -> list[Signal]:
    rates = phase.reference.rates_pct
    strong = [key for key, rate in rates.items() if _tells(key, rate.mean, phase.work_class)]
    # The memory traffic of compute-bound work may be that of a transfer which it overlaps.
    overlaps = Signal.LINK in rates and Signal.LINK not in strong and rates[Signal.LINK].mean >= OVERLAP_PCT
    if overlaps and phase.work_class is not WorkClass.MEMORY and Signal.ARITHMETIC not in strong:
        return []
    coarse = Signal.MEMORY if Signal.DRAM in rates else None  # GPM counts the same traffic more finely.
    return [signal for signal in strong if signal is not coarse]


def is_saturated(phase: Phase) -> bool:
    """Whether the phase is judged by a memory counter that is stuck at its top."""
    return Signal.MEMORY in usable_signals(phase) and phase.reference.saturated_share > SATURATED_SHARE


def is_measured(phase: Phase) -> bool:
    """Whether a cap's cost to this phase can be seen, and not merely bounded."""
    return bool(usable_signals(phase)) and not is_saturated(phase)


def still_saturated(phase: Phase, cap_mhz: int) -> bool:
    return phase.capped[cap_mhz].saturated_share > 1 - SATURATED_SHARE


def _relative_error(signal: Signal, window: Measurement) -> float:
    rate = window.rates_pct[signal]
    if signal is Signal.MEMORY:
        return math.hypot(rate.error, ROUNDING_PCT) / rate.mean
    # A window holds only a reading or two of the slow signals, so the fast one shows how the work ripples.
    fast = window.rates_pct.get(Signal.MEMORY)
    ripple = (
        fast.error * math.sqrt(fast.count) / fast.mean
        if fast and fast.mean >= WEAKEST_PCT[Signal.MEMORY]
        else 0.0
    )
    noise = max(ripple / math.sqrt(POLLS_PER_SECOND), LEAST_NOISE)
    return max(rate.error / rate.mean, noise / math.sqrt(rate.count))


def _by_signal(signal: Signal, reference: Measurement, capped: Measurement) -> Slowdown:
    before, after = reference.rates_pct[signal], capped.rates_pct.get(signal)
    if after is None or after.mean <= 0:
        return Slowdown(math.inf, math.inf)
    ratio = before.mean / after.mean
    error = math.hypot(_relative_error(signal, reference), _relative_error(signal, capped))
    return Slowdown(ratio - 1, ratio * (1 + STANDARD_ERRORS * error) - 1)


def _hidden_slowdown(phase: Phase) -> float:
    """The most that the work can have slowed by the time that the counter leaves 100.

    Run time is convex in the stretch. So where two caps read below 100, the slope between them is also the
    steepest that it can have had above them.
    """
    below = sorted((cap for cap in phase.capped if not still_saturated(phase, cap)), reverse=True)
    rates = [phase.capped[cap].rates_pct.get(Signal.MEMORY) for cap in below]
    if len(below) < 2 or not rates[0] or not rates[-1] or not rates[-1].mean:
        return HIDDEN_SLOWDOWN
    first, last = stretch(phase.reference_mhz, below[0]), stretch(phase.reference_mhz, below[-1])
    slope = ((rates[0].mean + 2 * ROUNDING_PCT) / rates[-1].mean - 1) / max(last - first, LEAST_NOISE)
    kept = 1 - first * max(slope, 0.0)  # Of the uncapped speed, at the first of the two caps.
    true_pct = rates[0].mean / kept if kept > 0 else math.inf
    return min(max(true_pct / phase.reference.rates_pct[Signal.MEMORY].mean - 1, 0.0), HIDDEN_SLOWDOWN)


def _behind_saturation(phase: Phase, cap_mhz: int) -> Slowdown:
    """Bound what a counter stuck at 100 hides, from the lowest cap at which it still reads 100.

    There the work may have lost all of the hidden bandwidth. Above that cap the loss shrinks quickly.
    """
    hidden = _hidden_slowdown(phase)
    if not still_saturated(phase, cap_mhz):
        shown = _by_signal(Signal.MEMORY, phase.reference, phase.capped[cap_mhz])
        return Slowdown(
            (1 + shown.likely) * (1 + hidden * LIKELY_SHARE) - 1, (1 + shown.at_most) * (1 + hidden) - 1
        )
    last_full = stretch(phase.reference_mhz, min(cap for cap in phase.capped if still_saturated(phase, cap)))
    at_most = hidden * (stretch(phase.reference_mhz, cap_mhz) / last_full) ** KNEE_POWER if last_full else 0.0
    return Slowdown(at_most * LIKELY_SHARE, at_most)


def shown_slowdown(phase: Phase, cap_mhz: int) -> float:
    """The slowdown that the memory counter shows, whatever it may hide."""
    return _by_signal(Signal.MEMORY, phase.reference, phase.capped[cap_mhz]).likely


def busy_slowdown(phase: Phase, cap_mhz: int) -> Slowdown:
    """The extra busy time at a cap that was measured. With several signals, the worst is believed."""
    estimates = [
        _behind_saturation(phase, cap_mhz)
        if signal is Signal.MEMORY and is_saturated(phase)
        else _by_signal(signal, phase.reference, phase.capped[cap_mhz])
        for signal in usable_signals(phase)
    ]
    most = stretch(phase.reference_mhz, cap_mhz)
    worst = max(estimates, key=lambda estimate: estimate.at_most, default=Slowdown(most, most))
    return Slowdown(min(max(worst.likely, 0.0), most), min(max(worst.at_most, 0.0), most))


def run_time_ratio(phase: Phase, cap_mhz: int, busy_slowdown: float) -> float:
    """Run time grows less than busy time, when the extra busy time fills what was waiting."""
    filled = phase.capped[cap_mhz].busy_share.mean / phase.reference.busy_share.mean
    return max((1 + busy_slowdown) / max(filled, 1.0), 1.0)
