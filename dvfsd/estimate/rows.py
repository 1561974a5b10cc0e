"""The rows of the regression: what a job did under each cap, in bounded memory.

A window is about a second of one GPU's readings. A row adds up windows that ran under the same cap. Its
amounts are the work that the counters show, as bytes and cycles, in seconds at the card's peak rate.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.sampler.records import BUSY_SHARE, Amounts

# A row takes windows until it is this long. That makes two windows, which is what one brief measurement with
# no cap, or at a trial clock, gives.
ROW_S = 1.5
# Beyond this many rows, the oldest are merged. That keeps what they say of each cap, but loses how the mix of
# work varied between them.
MAX_ROWS = 80
# A merged row loses weight with this time constant, since a real job drifts.
MEMORY_S = 1800.0


class Row(Struct, frozen=True):
    """Sums over windows that ran under one cap."""

    cap_mhz: int | None = None  # What held the clock down, be that dvfsd's cap or the card's own heat.
    attributable: bool = True  # False if the job may have been slowed by the cap of another of its GPUs.
    end_s: float = 0.0
    seconds: float = 0.0
    busy_s: float = 0.0
    waited_s: float = 0.0  # The part of the busy time in which only another GPU of the job was busy.
    energy_j: float = 0.0
    amounts: Amounts = Amounts()
    # The same work counted in bytes alone, since cycles also grow while a GPU busy-waits for another. Work
    # that moves too few bytes to measure it by is still counted in cycles.
    bytes_only: Amounts = Amounts()
    saturated_s: float = 0.0  # The busy time in which utilization.memory was stuck at 100.
    rounding_s: float = 0.0  # The error in busy time that comes from counters in whole percents.
    flops: float = 0.0
    # These two are False if the row's power, or its progress, is no fair sample of the job as it is now.
    shows_power: bool = True
    shows_progress: bool = True

    @property
    def is_busy(self) -> bool:
        return self.busy_s >= BUSY_SHARE * self.seconds and any(self.amounts)

    @property
    def is_reference(self) -> bool:
        """Whether the row shows the work with no cap on this GPU, or on one that it waits for."""
        return self.cap_mhz is None and self.attributable and self.is_busy

    @property
    def key(self) -> tuple[object, ...]:
        """What two rows must have in common to be added up."""
        return self.cap_mhz, self.attributable, self.is_busy, self.shows_power, self.shows_progress

    def plus(self, other: "Row", weight: float = 1.0) -> "Row":
        return replace(
            self,
            seconds=self.seconds + weight * other.seconds,
            busy_s=self.busy_s + weight * other.busy_s,
            waited_s=self.waited_s + weight * other.waited_s,
            energy_j=self.energy_j + weight * other.energy_j,
            amounts=added(self.amounts, other.amounts, weight),
            bytes_only=added(self.bytes_only, other.bytes_only, weight),
            flops=self.flops + weight * other.flops,
            saturated_s=self.saturated_s + weight * other.saturated_s,
            rounding_s=self.rounding_s + weight * other.rounding_s,
        )


class Spent(NamedTuple):
    """Time and work under one cap, kept so that its delay and saving can be estimated again by a later fit.

    A row holds only whole windows under one setting. This also counts the moments while a cap was changing.
    """

    seconds: float = 0.0
    busy_s: float = 0.0
    amounts: Amounts = Amounts()

    def plus(self, other: "Spent", weight: float = 1.0) -> "Spent":
        return Spent(
            self.seconds + weight * other.seconds,
            self.busy_s + weight * other.busy_s,
            added(self.amounts, other.amounts, weight) if any(other.amounts) else self.amounts,
        )


def added(one: Amounts, other: Amounts, weight: float) -> Amounts:
    return Amounts._make([a + weight * b for a, b in zip(one, other, strict=True)])


def total(rows: Iterable[Row]) -> Row:
    return reduce(Row.plus, rows, Row())


def with_window(rows: Sequence[Row], window: Row) -> list[Row]:
    """The rows with one more window, and without those that have grown too old."""
    if rows and rows[-1].key == window.key and rows[-1].seconds < ROW_S:
        return [*rows[:-1], window.plus(rows[-1])]
    kept = [*(row for row in rows if window.end_s - row.end_s < MEMORY_S), window]
    return _with_oldest_merged(kept) if len(kept) > MAX_ROWS else kept


def _with_oldest_merged(rows: list[Row]) -> list[Row]:
    """Merge the earliest two rows that have one key, or else drop the oldest row."""
    first: dict[object, int] = {}
    for later, row in enumerate(rows):
        if (earlier := first.setdefault(row.key, later)) != later:
            merged = row.plus(rows[earlier], math.exp((rows[earlier].end_s - row.end_s) / MEMORY_S))
            return [*rows[:earlier], *rows[earlier + 1 : later], merged, *rows[later + 1 :]]
    return rows[1:]
