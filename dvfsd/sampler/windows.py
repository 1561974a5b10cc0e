"""What the costly counters say about the second or so between two of their readings.

The costly counters are the links' traffic and GPM, which is NVML's set of fine counters on Hopper and later
cards. GPM's "graphics" is the share of the time in which any kernel runs.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from dvfsd.gpu.records import Card, Gpm, Link, Traffic

# Utilization trails the work by up to 0.4 s and samples only part of the time, so it and GPM may differ.
# But if one is at zero for a whole window while the other shows this much, one of them is faulty.
CONTRADICTING_BUSY_PCT = 60.0
CONTRADICTING_MEMORY_PCT = 10.0  # This much utilization.memory contradicts a GPM reading of no DRAM traffic.
# Below these, a counter shows only the driver's own housekeeping.
NO_ACTIVITY_PCT = 0.01
NO_TRAFFIC_SHARE = 0.002
# A card that draws this share of its power limit is not idle. Even a 70 W card that holds a context idles at
# under half of it.
NEVER_IDLE_POWER_SHARE = 0.6
# In steady work, each utilization varies by at most this many points, and the power by at most this share.
STEADY_PCT, STEADY_POWER = 8.0, 0.2


class Reading(Struct, frozen=True):
    """The cheap counters at one poll."""

    at_s: float
    util_gpu_pct: float | None
    util_mem_pct: float | None
    sm_mhz: int | None
    power_w: float | None
    throttles: frozenset[str] | None
    clock_share: float | None  # The SM clock as a share of the card's top clock.
    power_share: float | None  # The power as a share of the card's default limit.
    capped: bool
    settled: bool  # The GPU's setting last changed so long ago that these readings show only the new one.


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def is_steady(readings: Sequence[Reading]) -> bool:
    def swing(values: Iterable[float | None]) -> float:
        known = [value or 0.0 for value in values]
        return max(known) - min(known)

    return (
        swing(each.util_gpu_pct for each in readings) <= STEADY_PCT
        and swing(each.util_mem_pct for each in readings) <= STEADY_PCT
        and swing(each.power_w for each in readings) <= STEADY_POWER * (readings[-1].power_w or 0.0)
    )


def link_share(links: Mapping[Link, Traffic], card: Card) -> float | None:
    """The busiest direction of the busiest link, against that link's own capacity."""
    shares = (
        max(traffic.tx_bytes_s, traffic.rx_bytes_s) / capacity
        for link, traffic in links.items()
        if (capacity := card.link_capacity_bytes_s.get(link))
    )
    return max(shares, default=None)


def pipes_pct(gpm: Gpm) -> list[float]:
    pipes = (gpm.int_pct, gpm.tensor_pct, gpm.fp64_pct, gpm.fp32_pct, gpm.fp16_pct)
    return [pipe for pipe in pipes if pipe is not None]


def gpm_contradiction(gpm: Gpm, readings: Sequence[Reading], card: Card) -> str:
    """Why GPM's readings cannot be believed, or "" if the cheap counters do not contradict them."""
    if gpm.graphics_pct is None:
        return ""
    no_dram = gpm.dram_pct is not None and gpm.dram_pct < NO_ACTIVITY_PCT
    if no_dram and all((each.util_mem_pct or 0) >= CONTRADICTING_MEMORY_PCT for each in readings):
        return "the fine counters show no memory traffic while utilization does"
    # A copy engine alone is busy with no graphics activity, but it moves data.
    copying = (link_share(gpm.links, card) or 0) >= NO_TRAFFIC_SHARE or (gpm.dram_pct or 0) >= 1
    busy = all((each.util_gpu_pct or 0) >= CONTRADICTING_BUSY_PCT for each in readings)
    if busy and gpm.graphics_pct < NO_ACTIVITY_PCT and not copying:
        return "the fine counters read zero on a busy GPU"
    return ""


def utilization_contradiction(gpm: Gpm | None, readings: Sequence[Reading]) -> str:
    """Why a utilization of zero cannot be believed, if it cannot."""
    if any(each.util_gpu_pct != 0 for each in readings):
        return ""
    if gpm and (gpm.graphics_pct or 0) >= CONTRADICTING_BUSY_PCT:
        return "utilization reads zero while the fine counters show work"
    if all((each.power_share or 0) >= NEVER_IDLE_POWER_SHARE for each in readings):
        return "utilization reads zero while the GPU draws a busy card's power"
    return ""
