"""How much work a window's counters show, in amounts that are the same at any clock."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dvfsd.records import Amounts, Gpm, WorkClass, WorkDone
from dvfsd.sampler.energy import MEAN_POWER_S
from dvfsd.sampler.windows import Reading, mean, pipes_pct

# Below these shares of the busy time, activity may be that of a kernel which only polls.
WEAKEST = 0.05
WEAKEST_MEMORY = 0.2  # Here, one count of utilization.memory is a whole 5% budget.
STRONG = 0.25  # Work that loads the card less spends part of its time where no counter looks.
OVERLAP = 0.2  # Of a link's capacity. Less cannot fill a usable share of the memory's bandwidth.
ROUNDING_PCT = 0.4  # The standard error of the difference between two rounded readings.
DIP = 0.12  # Steady work stays within this of its highest rate.
OTHER_WORK_RATE = 0.5  # Compute-bound work moves up to about this share of what memory-bound work does.
MEMORY_DISCOUNT = 0.8  # Memory-bound work does some arithmetic too.


def work_done(
    seconds: float,
    readings: Sequence[Reading],
    gpm: Gpm | None,
    link_share: float,
    mean_power_w: float | None,
    work_class: WorkClass,
) -> WorkDone | None:
    """Sum up a window that lies wholly under one setting. None if it lacks a basic counter."""
    settled = [each for each in readings if each.settled and each.util_gpu_pct is not None]
    working = [each for each in readings if each.util_gpu_pct] or readings
    clocks_mhz = tuple(each.sm_mhz for each in working if each.sm_mhz)
    # Instantaneous power swings by a tenth on steady work, so the card's own mean is much the better.
    power_w = mean_power_w if abs(seconds - MEAN_POWER_S) < MEAN_POWER_S / 4 else None
    power_w = power_w or mean(each.power_w for each in readings)
    if not (settled and clocks_mhz and power_w):
        return None
    busy = (mean(each.util_gpu_pct for each in settled) or 0.0) / 100
    # A transfer that overlaps other work keeps its pace, however slow that work gets.
    link = link_share if work_class is WorkClass.COMMUNICATION else 0.0
    work = WorkDone(
        seconds=seconds,
        busy_s=busy * seconds,
        energy_j=power_w * seconds,
        clocks_mhz=clocks_mhz,
        throttles=frozenset().union(*(each.throttles or () for each in readings)),
        amounts=None,
        steady_amounts=None,
    )
    if gpm and gpm.graphics_pct is not None:
        if not link:  # A copy engine alone shows no graphics activity.
            work = replace(work, busy_s=min(gpm.graphics_pct / 100, 1.0) * seconds)
        cycles = _arithmetic_clock_share(working) / 100
        tensor = (gpm.tensor_pct or 0.0) * cycles
        rates = Amounts(0.0, (gpm.dram_pct or 0.0) / 100, tensor, sum(pipes_pct(gpm)) * cycles - tensor, link)
        return _with_rates(work, rates)
    memory = (mean(each.util_mem_pct for each in settled) or 0.0) / 100
    overlaps = link_share >= OVERLAP and work_class not in (WorkClass.MEMORY, WorkClass.COMMUNICATION)
    if overlaps or not busy or memory < WEAKEST_MEMORY * busy:
        return _with_rates(work, Amounts(link=link))
    polls = [(each.util_gpu_pct, each.util_mem_pct or 0.0) for each in settled if each.util_gpu_pct]
    steady_rate, dip_share = _dips(polls)
    if not steady_rate:  # All of the traffic fell between the busy polls, so it says nothing of them.
        return _with_rates(work, Amounts(link=link))
    saturated_share = sum(memory_pct == 100 for _, memory_pct in polls) / len(polls)
    return replace(
        _with_rates(work, Amounts(memory, link=link)),
        steady_amounts=Amounts(steady_rate * work.busy_s, link=link * seconds),
        dip_share=dip_share,
        rounding=(1 - saturated_share) * ROUNDING_PCT / 100 / (memory + link),
        saturated_share=saturated_share,
    )


def _with_rates(work: WorkDone, rates: Amounts) -> WorkDone:
    if not sum(rates) * work.seconds > WEAKEST * work.busy_s > 0:
        return work
    amounts = Amounts(*(rate * work.seconds for rate in rates))
    signal_share = min(sum(amounts) / (STRONG * work.busy_s), 1.0)
    return replace(work, amounts=amounts, steady_amounts=amounts, signal_share=signal_share)


def _arithmetic_clock_share(readings: Sequence[Reading]) -> float:
    """The clock at which the arithmetic was done, as a share of the top one.

    A power limit lowers the clock just when arithmetic is heavy, so polls count less when memory is busy.
    """
    known = [each for each in readings if each.clock_share]
    weights = [
        max((each.util_gpu_pct or 0) - MEMORY_DISCOUNT * (each.util_mem_pct or 0), 1) for each in known
    ]
    total = sum((each.clock_share or 0.0) * weight for each, weight in zip(known, weights, strict=True))
    return total / (sum(weights) or 1)


def _dips(polls: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """From each poll's two utilizations: the rate outside the dips, and the dips' share of the time."""
    # A poll that is only partly busy shows more than one at which the counter is stuck, but of the same work.
    most = max((memory / busy for busy, memory in polls if memory == 100), default=math.inf)
    polls = [(busy, min(memory, most * busy)) for busy, memory in polls]
    busiest = max(busy for busy, _ in polls)
    top = max(memory / busy for busy, memory in polls if busy >= busiest / 2)
    steady = [(busy, memory) for busy, memory in polls if memory >= (1 - DIP) * top * busy]
    dips = [(busy, memory) for busy, memory in polls if memory < (1 - DIP) * top * busy]
    dipped = sum(min(busy, (busy - memory / top) / (1 - OTHER_WORK_RATE)) for busy, memory in dips)
    rate = sum(memory for _, memory in steady) / sum(busy for busy, _ in steady)
    return rate, dipped / sum(busy for busy, _ in polls)
