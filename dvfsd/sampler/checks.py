"""Rejecting readings that no GPU could give."""

from typing import TypeVar

from msgspec.structs import replace

from dvfsd.gpu.records import Card, Gpm, Link, Sample, Traffic

# An H100 limited to 700 W shows real instantaneous readings of 940 W, and they belong in the mean.
POWER_HEADROOM = 2.0
# Counters are sampled a little apart from the time that they are divided by, so they can overshoot.
RATE_HEADROOM = 1.5
GPM_CEILING_PCT = 110.0
# The ceilings lie far beyond any card, and far below the all-ones patterns that a failing driver returns.
CEILING_W = 5_000.0
CEILING_MHZ = 30_000
CEILING_C = 150.0
CEILING_BYTES_S = 1e13
CEILING_J = 1e15

Number = TypeVar("Number", int, float)


def power_ceiling_w(card: Card) -> float:
    return POWER_HEADROOM * card.max_power_limit_w if card.max_power_limit_w else CEILING_W


def plausible(sample: Sample, card: Card) -> Sample:
    """The sample, with None for each impossible value."""
    ceiling_w = power_ceiling_w(card)
    ceiling_mhz = RATE_HEADROOM * card.max_sm_mhz if card.max_sm_mhz else CEILING_MHZ
    return replace(
        sample,
        util_gpu_pct=_within(sample.util_gpu_pct, 0, 100),
        util_mem_pct=_within(sample.util_mem_pct, 0, 100),
        sm_mhz=_within(sample.sm_mhz, 1, ceiling_mhz),
        mem_mhz=_within(sample.mem_mhz, 1, CEILING_MHZ),
        power_w=_within(sample.power_w, 0.1, ceiling_w),
        power_instant_w=_within(sample.power_instant_w, 0.1, ceiling_w),
        power_limit_w=_within(sample.power_limit_w, 1, ceiling_w),
        requested_limit_w=_within(sample.requested_limit_w, 1, ceiling_w),
        temp_c=_within(sample.temp_c, 1, CEILING_C),
        energy_j=_within(sample.energy_j, 0, CEILING_J),
        pcie=_traffic(sample.pcie, Link.PCIE, card),
        nvlink=_traffic(sample.nvlink, Link.NVLINK, card),
        gpm=sample.gpm and _gpm(sample.gpm, card),
    )


def _within(value: Number | None, low: float, high: float) -> Number | None:
    return value if value is not None and low <= value <= high else None  # NaN fails both comparisons.


def _traffic(traffic: Traffic | None, link: Link, card: Card) -> Traffic | None:
    if traffic is None:
        return None
    ceiling = RATE_HEADROOM * card.link_capacity_bytes_s.get(link, CEILING_BYTES_S)
    return traffic if 0 <= traffic.tx_bytes_s <= ceiling and 0 <= traffic.rx_bytes_s <= ceiling else None


def _gpm(gpm: Gpm, card: Card) -> Gpm:
    shares = {
        name: _within(getattr(gpm, name), 0, GPM_CEILING_PCT)
        for name in Gpm.__struct_fields__
        if name.endswith("_pct")
    }
    links = {link: traffic for link, traffic in gpm.links.items() if _traffic(traffic, link, card)}
    return Gpm(**shares, links=links)
