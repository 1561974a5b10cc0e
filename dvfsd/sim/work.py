"""The interface between a simulated card and what it runs.

Work gives an `Activity` at any clock, which is the truth from which readings are made. A pipe is one of an
SM's arithmetic units.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from msgspec import Struct

from dvfsd.sim.specs import CardSpec


class Activity(NamedTuple):
    """What a card is doing, as rates. All but power and link traffic are shares from 0 to 1."""

    speed: float = 0.0  # The speed as a share of that at the boost clock.
    power_w: float = 0.0
    busy: float = 0.0
    graphics: float = 0.0  # The time in which a kernel runs. Below `busy` when a copy engine works alone.
    sm: float = 0.0  # The share of the SMs that are active.
    occupancy: float = 0.0  # Resident warps, as a share of the most that fit.
    dram: float = 0.0  # The share of the peak bandwidth.
    integer: float = 0.0  # This and the other pipes are shares of the cycles at the present clock.
    tensor: float = 0.0
    fp64: float = 0.0
    fp32: float = 0.0
    fp16: float = 0.0
    pcie_bytes_s: float = 0.0  # Towards the card.
    nvlink_bytes_s: float = 0.0  # In each direction.
    c2c_bytes_s: float = 0.0  # Towards the card.
    ripple: float = 0.0  # The relative standard deviation of a counter from one 200 ms to the next.


class Work(Hashable, Protocol):
    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        """What a card of this model does while it runs the work at this clock."""


class Glimpse(Struct, frozen=True):
    """What a real card showed at one moment, with its own noise."""

    sm_mhz: int
    event_reasons: int
    power_w: float  # The instantaneous power.
    # This turns the activity that was last sampled into utilization.gpu and utilization.memory, as shares.
    utilization: Callable[[Activity], tuple[float, float]]


class Recorded(ABC):
    """Work that was recorded on a real card, with its own readings and the effect of its power limit."""

    @abstractmethod
    def glimpse(self, spec: CardSpec, sm_mhz: int, activity: Activity) -> Glimpse:
        """The readings under a ceiling of this clock, where `activity` is what the card then does."""


def blend(first: Activity, second: Activity, first_share: float) -> Activity:
    """Two activities that take turns faster than any counter can show."""
    return Activity(*[b + (a - b) * first_share for a, b in zip(first, second, strict=True)])
