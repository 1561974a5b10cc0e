"""How much work a window's counters show, in amounts that are the same at any clock.

A window is about a second of readings. Its amounts are bytes and cycles, in seconds at the card's peak rate,
and busy time that no counter explains is opaque. Cards with GPM (NVML's fine counters) show each pipe and the
DRAM. Other cards show only utilization.memory.

A poll is one reading within the window. A kernel that only polls is one that spins while it waits, and so
looks busy but does no work. A dip is a poll in which utilization.memory falls well below its usual level,
because other work broke in.
"""

import math
from collections.abc import Sequence
from operator import mul
from statistics import median_high

from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Gpm
from dvfsd.sampler.energy import MEAN_POWER_S
from dvfsd.sampler.records import UTILIZATION_PER_BANDWIDTH, Amounts, WorkDone
from dvfsd.sampler.windows import Reading, mean

# DRAM traffic below this share of the peak may be that of a kernel which only polls, or of a copy beside it.
MIN_DRAM_SHARE = 0.02
# utilization.memory is used only from this share of the busy time. Below it, one whole percent of the counter
# is 5% of its reading, which is as much as the default slowdown budget.
MIN_MEMORY_SHARE = 0.2
# `MIN_MEMORY_SHARE` falls with the clock, down to this share of its value. Otherwise work that is just above
# it would drop below it whenever a cap slowed the work, and only the windows with little slowdown would stay.
KEPT_SHARE = 0.8
# Work whose amounts add up to less than this share of its busy time may be a kernel that only polls.
MIN_SIGNAL_SHARE = 0.05
# A link that is this busy moves enough bytes for utilization.memory to show the transfer, and not the work.
BUSY_LINK_SHARE = 0.2
# This is the standard error of the difference between two readings in whole percents.
ROUNDING_PCT = 0.4
# Steady work keeps utilization.memory within this share of its highest rate. A lower reading is a dip.
DIP_DEPTH = 0.12
# One high reading among steady ones is a brief burst of traffic, such as an optimizer's step, if the others
# are lower by at most this share. It takes this many others to show that they are steady.
BURST_HEIGHT, STEADY_POLLS = 0.25, 3
# The two utilizations are sampled apart, so their ratio shows dips only if at least half of the polls that
# have work are this busy.
STEADY_BUSY_PCT = 80
# In a dip, compute-bound work still moves up to about this share of what memory-bound work does.
RATE_IN_DIP = 0.5
# A poll whose clock is this share below the window's highest counts twice in the clock of opaque work.
THROTTLE_DEPTH = 0.12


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
    # A link's bytes measure only communication work. A transfer that overlaps other work keeps its pace
    # however slow that work gets, and so would hide the slowdown.
    link = link_share * seconds if work_class is WorkClass.COMMUNICATION else 0.0
    busy_pct = mean(each.util_gpu_pct for each in settled) or 0.0
    if gpm and gpm.graphics_pct is not None and not link:  # A copy engine alone shows no graphics activity.
        busy_pct = min(gpm.graphics_pct, 100)
    busy_s, clock_share = busy_pct / 100 * seconds, _opaque_clock_share(working)
    throttles = frozenset().union(*(each.throttles or () for each in readings))
    # These amounts stand unless GPM or utilization.memory shows more.
    unseen = _or_opaque(Amounts(link=link), busy_s, clock_share)
    work = WorkDone(
        seconds=seconds,
        busy_s=busy_s,
        energy_j=power_w * seconds,
        clocks_mhz=clocks_mhz,
        throttles=throttles,
        busy_cycles=busy_s * clock_share,
        amounts=unseen,
        bytes_only=unseen,
    )
    if gpm and gpm.graphics_pct is not None:
        return _with_gpm(work, gpm, clock_share, mean(each.clock_share for each in readings) or 1.0)
    if link_share >= BUSY_LINK_SHARE and work_class not in (WorkClass.MEMORY, WorkClass.COMMUNICATION):
        return work
    return _with_utilization(work, settled, clock_share)


def _or_opaque(amounts: Amounts, busy_s: float, clock_share: float) -> Amounts:
    """These amounts or, if they are too small to show the work's progress, all of its busy time as opaque."""
    return amounts if sum(amounts) > MIN_SIGNAL_SHARE * busy_s else Amounts(opaque=busy_s * clock_share)


def _with_gpm(work: WorkDone, gpm: Gpm, opaque_clock_share: float, clock_share: float) -> WorkDone:
    """Fill in the window's amounts from GPM.

    GPM gives DRAM traffic as a mean over time, but each pipe's activity as a share of all of the window's
    cycles, idle ones included. `clock_share` is therefore the mean over every poll.
    """
    dram, per_pct = (gpm.dram_pct or 0.0) / 100 * work.seconds, clock_share * work.seconds / 100
    moved = Amounts(dram, work.amounts.link)
    flops = sum(pipe or 0.0 for pipe in (gpm.fp16_pct, gpm.fp32_pct, gpm.fp64_pct)) * per_pct
    integer = (gpm.int_pct or 0.0) * per_pct
    amounts = moved._replace(tensor=(gpm.tensor_pct or 0.0) * per_pct, arithmetic=flops + integer)
    return replace(
        work,
        amounts=_or_opaque(amounts, work.busy_s, opaque_clock_share),
        bytes_only=moved if dram >= MIN_DRAM_SHARE * work.busy_s else work.bytes_only,
        from_gpm=True,
        flops=flops,
    )


def _with_utilization(work: WorkDone, readings: Sequence[Reading], clock_share: float) -> WorkDone:
    """Fill in the window's amounts from utilization.memory.

    That counter dips when other work, such as a server's prefill, breaks into memory-bound work. The time in
    such dips counts as opaque.
    """
    polls = [(each.util_gpu_pct, each.util_mem_pct or 0.0) for each in readings if each.util_gpu_pct]
    busy_pct, memory_pct = sum(busy for busy, _ in polls), sum(memory for _, memory in polls)
    if not polls or memory_pct < MIN_MEMORY_SHARE * max(clock_share, KEPT_SHARE) * busy_pct:
        return work
    levels, link = [memory for _, memory in polls], work.amounts.link
    # Rounding errors average out if the readings vary. A counter stuck at 100 is noted as saturated instead.
    dithers = max(levels) - min(levels) > 1 or min(levels) == 100
    moved = Amounts(memory_pct / busy_pct / UTILIZATION_PER_BANDWIDTH * work.busy_s, link)
    work = replace(
        work,
        amounts=moved,
        bytes_only=moved,
        rounding=0.0 if dithers or link else ROUNDING_PCT / (memory_pct / len(polls)),
        saturated_share=levels.count(100) / len(polls),
    )
    if link or median_high(busy for busy, _ in polls) < STEADY_BUSY_PCT:
        return work
    steady_rate, dip_share = _dips(polls)
    steady_rate, dip_s = steady_rate / UTILIZATION_PER_BANDWIDTH, dip_share * work.busy_s
    amounts = Amounts(steady_rate * (work.busy_s - dip_s), opaque=dip_s * clock_share)
    return replace(work, amounts=amounts, steady_rate=steady_rate)


def _opaque_clock_share(readings: Sequence[Reading]) -> float:
    """The clock at which the work that no counter shows was done, as a share of the top one.

    Such work is taken for arithmetic. A power limit lowers the clock just when that is heavy, so a poll
    counts more the lower its clock.
    """
    shares = [each.clock_share for each in readings if each.clock_share]
    weights = [1 + ((1 - share / max(shares)) / THROTTLE_DEPTH) ** 2 for share in shares]
    return sum(map(mul, shares, weights)) / sum(weights) if shares else 1.0


def _dips(polls: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """From each poll's two utilizations: the rate outside the dips, and the dips' share of the time."""
    # A partly busy poll can show more memory use for its busy time than one whose counter is stuck at 100.
    # The work is the same, so its rate is cut to the stuck one's.
    most = min((memory / busy for busy, memory in polls if memory == 100), default=math.inf)
    polls = [(busy, min(memory, most * busy)) for busy, memory in polls]
    busiest = max(busy for busy, _ in polls)
    top = _top_rate([memory / busy for busy, memory in polls if busy >= busiest / 2])
    steady = [(busy, memory) for busy, memory in polls if memory >= (1 - DIP_DEPTH) * top * busy]
    dips = [(busy, memory) for busy, memory in polls if memory < (1 - DIP_DEPTH) * top * busy]
    # A poll with a dip mixes work at the top rate with work at `RATE_IN_DIP` of it. Solve for the latter's
    # time.
    dipped = sum(min(busy, (busy - memory / top) / (1 - RATE_IN_DIP)) for busy, memory in dips)
    rate = sum(memory for _, memory in steady) / sum(busy for busy, _ in steady)
    return rate, dipped / sum(busy for busy, _ in polls)


def _top_rate(rates: Sequence[float]) -> float:
    """The rate that dips are measured from. It is the highest, unless that one is only a burst."""
    *others, top = sorted(rates)
    if len(others) < STEADY_POLLS:
        return top
    are_steady = others[0] >= max((1 - DIP_DEPTH) * others[-1], (1 - BURST_HEIGHT) * top)
    return others[-1] if are_steady and others[-1] < (1 - DIP_DEPTH) * top else top
