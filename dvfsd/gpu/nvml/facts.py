"""What follows from NVML's facts about a card: its architecture, its levers and its links' capacity.

A lever is one of the driver's controls, by which dvfsd can lower a card's clock or power.
"""

from collections.abc import Sequence

from msgspec import Struct

from dvfsd.gpu.records import FULL_MEMORY_SHARE, Lever

# NVML's numbers, from nvml.h.
ARCHITECTURES = {
    2: "kepler",
    3: "maxwell",
    4: "pascal",
    5: "volta",
    6: "turing",
    7: "ampere",
    8: "ada",
    9: "hopper",
    10: "blackwell",
    13: "rubin",
}
BEFORE_BLACKWELL = frozenset(name for number, name in ARCHITECTURES.items() if number < 10)
VOLTA = 5  # The first with locked clocks. A card newer than its driver knows reports a larger number.
AMPERE = 7  # The first with a memory lock.
HOPPER = 9  # It changes its memory clock only when the driver next starts the card.
CONSUMER_BRANDS = frozenset({5, 6})  # GeForce and Titan: some read application clocks, yet cannot set them.
VGPU_MODES = frozenset({2, 3, 4})  # A vGPU guest, or its host. Pass-through (1) is a whole card.

# One lane of each PCIe generation carries this much in each direction, after line coding.
PCIE_LANE_BYTES_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
# One link of NVLink 2 to 4 carries this much in each direction. It serves if the driver gives no speed.
USUAL_NVLINK_BYTES_S = 25e9


class LeverFacts(Struct, frozen=True):
    architecture: int | None
    brand: int | None
    sharing: str
    lists_clocks: bool
    reads_application_clocks: bool
    power_limit_adjustable: bool


def sharing(mig_enabled: bool, virtualization: int | None) -> str:
    """A clause on who else has a stake in the card's clock, if anyone has."""
    if mig_enabled:
        return "MIG is enabled, and all slices share one clock"
    return "it is a vGPU, whose clock other guests share" if virtualization in VGPU_MODES else ""


def expected_levers(facts: LeverFacts) -> tuple[tuple[Lever, ...], str]:
    """The levers that a card should have, best first, and the reason if none of them sets its clock.

    They are only expected, since nothing but a write could prove that one works.
    """
    if facts.sharing:
        return (), facts.sharing
    expected = {
        Lever.LOCKED_CLOCKS: facts.lists_clocks and (facts.architecture or 0) >= VOLTA,
        Lever.APPLICATION_CLOCKS: (
            facts.lists_clocks and facts.reads_application_clocks and facts.brand not in CONSUMER_BRANDS
        ),
        Lever.POWER_LIMIT: facts.power_limit_adjustable,
    }
    levers = tuple(lever for lever, present in expected.items() if present)
    if expected[Lever.LOCKED_CLOCKS] or expected[Lever.APPLICATION_CLOCKS]:
        return levers, ""
    lacking = (
        "it takes neither a clock lock nor application clocks"
        if facts.lists_clocks
        else "the driver lists no supported clocks for it, from which dvfsd would choose a cap"
    )
    return levers, lacking if levers else f"{lacking}, and it has no power limit that can be set"


def lockable_memory_mhz(architecture: int | None, listed_mhz: Sequence[int]) -> tuple[int, int] | None:
    """The lowest and the top memory clock, if a lock should be able to hold the card at the lowest."""
    if (architecture or 0) < AMPERE or architecture == HOPPER or not listed_mhz:
        return None
    lowest_mhz, top_mhz = min(listed_mhz), max(listed_mhz)
    return (lowest_mhz, top_mhz) if 0 < lowest_mhz < FULL_MEMORY_SHARE * top_mhz else None


def boost_mhz(architecture: int | None, customer_boost_mhz: int | None, max_mhz: int | None) -> int | None:
    """The clock that a busy card is known to hold when nothing restrains it, or None.

    NVML reports a "customer boost clock" for data-centre cards. From Volta on, a busy card rises to it. On
    older cards, boosting was optional.
    """
    if not customer_boost_mhz or (architecture or 0) < VOLTA:
        return None
    return min(customer_boost_mhz, max_mhz or customer_boost_mhz)


def pcie_capacity_bytes_s(generation: int | None, width: int | None) -> float:
    """What a PCIe link carries in each direction, or zero if that is unknown."""
    return PCIE_LANE_BYTES_S.get(generation or 0, 0.0) * (width or 0)


def nvlink_capacity_bytes_s(links_active: list[bool], link_speed_mb_s: float | None) -> float:
    """All links together, to peers or to NVSwitches alike. Zero when the card has none.

    Links to a switch stay down until the fabric manager trains them, which may be after dvfsd starts. So
    while none is up, all count.
    """
    links = sum(links_active) or len(links_active)
    return links * (link_speed_mb_s * 1e6 if link_speed_mb_s else USUAL_NVLINK_BYTES_S)
