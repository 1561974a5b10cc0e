"""A row's ratios cannot be added, so each row is turned back into sums, which can."""

import math
import struct
from collections.abc import Iterable, Iterator
from operator import add

from msgspec.structs import astuple, replace

from dvfsd.config.records import SlowdownOf
from dvfsd.ledger.store import Usage, allowance_s
from dvfsd.report.figures import Rates, Row, make_row


class Part(Usage, frozen=True, gc=False):
    """Money and CO2 are summed like the rest, since each node has its own rates."""

    cost: float = 0.0
    saved_cost: float = 0.0
    co2_g: float = 0.0
    saved_co2_g: float = 0.0


# As a record, each of a fleet's million jobs would take four times the memory.
_PACKED = struct.Struct(f"{len(Part.__struct_fields__)}d")
_DOUBLE = struct.Struct("d")


class Table:
    """Parts, summed by key."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}  # Of the keys that do not speak for themselves.
        self._sums: dict[str, bytes] = {}

    def add(self, key: str, part: Part) -> None:
        earlier = self._sums.get(key)
        sums = astuple(part)
        self._sums[key] = _PACKED.pack(*(map(add, sums, _PACKED.unpack(earlier)) if earlier else sums))

    def move(self, key: str, onto: str) -> None:
        self.add(onto, self[key])
        del self._sums[key]

    def __contains__(self, key: str) -> bool:
        return key in self._sums

    def __getitem__(self, key: str) -> Part:
        return Part(*_PACKED.unpack(self._sums[key]))

    def column(self, name: str) -> dict[str, float]:
        """One sum for every key, which is quicker to unpack than the whole parts."""
        offset = _DOUBLE.size * Part.__struct_fields__.index(name)
        return {key: _DOUBLE.unpack_from(sums, offset)[0] for key, sums in self._sums.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._sums)


def add_parts(parts: Iterable[Part]) -> Part:
    return Part(*map(sum, zip(*map(astuple, parts), strict=True)))


def part_of(row: Row) -> Part:
    energy_j, observed_j = row.energy_joules or 0.0, row.observed_energy_joules or 0.0
    baseline_j = row.estimated_baseline_joules or 0.0
    delay_s, net_j = row.estimated_delay_seconds, row.estimated_net_saved_joules
    uncapped_s = row.busy_seconds - delay_s
    if row.tuned_busy_seconds is None:
        # dvfsd 0.1.0 gave only the energy that was observed, so the time is split as the energy is.
        observed_busy_s = uncapped_s * observed_j / baseline_j if observed_j and baseline_j else 0.0
        tuned_busy_s = row.busy_seconds - observed_busy_s if energy_j > observed_j or delay_s else 0.0
        tuned_j = energy_j - observed_j
    else:
        observed_busy_s = row.observed_busy_seconds or 0.0
        tuned_busy_s, tuned_j = row.tuned_busy_seconds, row.tuned_energy_joules or 0.0
    part = Part(
        seconds=row.gpu_seconds,
        busy_s=row.busy_seconds,
        delay_s=delay_s,
        capped_s=row.capped_seconds,
        energy_j=energy_j,
        baseline_j=baseline_j,
        observed_j=observed_j,
        predicted_low_j=row.predicted_saving_low_joules or 0.0,
        predicted_high_j=row.predicted_saving_high_joules or 0.0,
        no_signal_s=(row.no_signal_ratio or 0.0) * observed_busy_s,
        observed_busy_s=observed_busy_s,
        predicted_likely_j=row.predicted_saving_likely_joules or 0.0,
        tuned_j=tuned_j,
        tuned_busy_s=tuned_busy_s,
        host_delay_j=0.0 if net_j is None else baseline_j - energy_j - net_j,
        profile_saved_j=row.estimated_saved_from_profile_joules or 0.0,
        run_s=row.run_time_seconds,
        tuned_run_s=row.tuned_run_time_seconds,
        run_delay_s=row.estimated_run_time_delay_seconds,
        hidden_delay_s=row.estimated_hidden_delay_seconds,
        run_busy_s=row.run_time_busy_seconds,
        tuned_run_busy_s=row.tuned_run_time_busy_seconds,
        compared_j=row.compared_energy_joules or 0.0,
        predicted_busy_time_j=row.predicted_busy_time_saving_joules or 0.0,
        predicted_run_time_j=row.predicted_run_time_saving_joules or 0.0,
        range_only_j=observed_j if row.predicted_saving_likely_joules is None else 0.0,
        presumed_tuned_j=tuned_j if row.tuned_busy_seconds is None else 0.0,
        cost=row.cost or 0.0,
        saved_cost=row.estimated_saved_cost or 0.0,
        co2_g=row.co2_grams or 0.0,
        saved_co2_g=row.estimated_saved_co2_grams or 0.0,
    )
    main_s = _allowed_s(part, row.slowdown_of, row.slowdown_budget_ratio)
    if not (part.run_s or part.run_busy_s):
        return replace(part, allowed_delay_s=main_s)
    other_s = _allowed_s(part, row.slowdown_of.other, row.other_slowdown_budget_ratio)
    if row.slowdown_of is SlowdownOf.RUN_TIME:
        return replace(part, allowed_run_delay_s=main_s, allowed_delay_s=other_s)
    return replace(part, allowed_delay_s=main_s, allowed_run_delay_s=other_s)


def _allowed_s(part: Part, measure: SlowdownOf, budget: float | None) -> float:
    return allowance_s(part, measure, math.inf if budget is None else budget)


def row_of(key: str, label: str, part: Part, rates: Rates) -> Row:
    row = make_row(key, label, part, rates)
    if row.cost is not None:
        row.cost, row.estimated_saved_cost = part.cost, part.saved_cost
    if row.co2_grams is not None:
        row.co2_grams, row.estimated_saved_co2_grams = part.co2_g, part.saved_co2_g
    return row
