"""What an operator should know about a card, though it does not stand in the way of control."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Card, Counter, Sample
from dvfsd.sampler.checks import plausible
from dvfsd.sampler.energy import DISAGREEMENT, disagreement

DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")
LAPTOP_NAMES = re.compile(r"Laptop|Mobile|Max-Q Design")

# The energy counter is polled this often. The card updates it every 100 ms, so one interval spans five
# updates, which is enough to show that it roughly agrees with the power reading.
COMPARE_POLL_S = 0.5
COMPARE_POLLS = 4  # A disagreement must last this many polls, so that the counter's steps cannot explain it.
STEADY_SPREAD = 1.1  # If power varies by more than this factor, a few readings do not give its mean.


def card_notes(gpu: Gpu, sample: Sample) -> Iterator[str]:
    enforced_w, requested_w = sample.power_limit_w, sample.requested_limit_w
    if enforced_w and requested_w and enforced_w < requested_w:
        yield (
            f"it is held to {enforced_w:g} W where {requested_w:g} W is requested, as by a management "
            "controller or a power profile. dvfsd goes by the lower figure."
        )
    if ratio := _counter_ratio(gpu):
        yield disagreement(ratio)
    if _powers_off_when_unused(gpu.card):
        yield (
            "it can power off while unused, but the daemon's polling keeps it awake. "
            "`dvfsd hold --detach` lets it sleep."
        )


def _counter_ratio(gpu: Gpu) -> float | None:
    """The energy counter's rate divided by the power reading, or None unless the two clearly disagree."""
    readings: list[tuple[float, float, float]] = []
    while len(readings) <= COMPARE_POLLS:
        time.sleep(COMPARE_POLL_S if readings else 0)
        sample = plausible(gpu.read({Counter.ENERGY, Counter.POWER}), gpu.card)
        if sample.energy_j is None or sample.power_w is None:
            return None
        readings.append((time.monotonic(), sample.energy_j, sample.power_w))
        if len(readings) > 1:
            times_s, energies_j, powers_w = zip(*readings, strict=True)
            ratio: float = (energies_j[-1] - energies_j[0]) / (times_s[-1] - times_s[0]) / fmean(powers_w)
            if abs(ratio - 1) <= DISAGREEMENT or max(powers_w) > STEADY_SPREAD * min(powers_w):
                return None
    return ratio if ratio > 0 else None  # A counter that stood still or went back has no rate to compare.


def _powers_off_when_unused(card: Card) -> bool:
    """Whether the card has runtime D3, the PCI power state in which an unused card is switched off.

    If the driver does not say, a laptop's card is assumed to have it.
    """
    # The kernel writes a PCI domain with four digits, where NVML has eight.
    with suppress(OSError):
        power = (DRIVER_GPUS / card.pci_bus_id[4:].lower() / "power").read_text()
        return bool(re.search(r"Runtime D3 status:\s+Enabled", power))
    return bool(LAPTOP_NAMES.search(card.name))
