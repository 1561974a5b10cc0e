"""A report's figures. Field names are those of the JSON output.

A figure is measured unless its name begins with `estimated` or `predicted`, or the report is simulated.
"""

import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple

from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Config
from dvfsd.ledger.store import Usage

JOULES_PER_KWH = 3.6e6

# Reports are read back to be merged. No fleet comes near these bounds, and sums within them stay finite.
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Change = Annotated[float, Meta(ge=-1e30, le=1e30)]


class Ratios(NamedTuple):
    """Of the work whose budget was in one measure."""

    slowdown: float | None = None
    tuned_slowdown: float | None = None
    budget: float | None = None  # None when it was unlimited, or there was no such work.


class Row(Struct, gc=False):
    key: str  # A period, a node, a GPU's UUID, a class, a job's id or its label; empty for time with none.
    label: str
    gpu_seconds: Amount
    busy_seconds: Amount
    capped_seconds: Amount
    energy_joules: Amount | None = None
    cost: Amount | None = None
    co2_grams: Amount | None = None
    estimated_baseline_joules: Amount | None = None
    estimated_saved_joules: Change | None = None
    estimated_saved_ratio: float | None = None
    estimated_saved_from_profile_joules: Change | None = None
    estimated_net_saved_joules: Change | None = None
    estimated_saved_cost: Change | None = None
    estimated_saved_co2_grams: Change | None = None
    estimated_delay_seconds: Amount = 0.0
    estimated_slowdown_ratio: float | None = None
    slowdown_budget_ratio: Amount | None = None  # None when it was unlimited, or nothing ran.
    observed_energy_joules: Amount | None = None
    predicted_saving_low_joules: Amount | None = None
    predicted_saving_high_joules: Amount | None = None
    no_signal_ratio: Amount | None = None
    # A file from dvfsd 0.1.0 has none of the rest.
    predicted_saving_likely_joules: Amount | None = None
    observed_busy_seconds: Amount | None = None
    tuned_busy_seconds: Change | None = None
    tuned_energy_joules: Change | None = None
    tuned_energy_ratio: float | None = None
    estimated_tuned_saved_ratio: float | None = None
    estimated_tuned_slowdown_ratio: float | None = None
    # The measure of the three ratios of slowdown above. A file that lacks it had only budgets of busy time.
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME
    # The same three for the work that had the other measure, if there was any.
    estimated_other_slowdown_ratio: float | None = None
    estimated_other_tuned_slowdown_ratio: float | None = None
    other_slowdown_budget_ratio: Amount | None = None
    run_time_seconds: Amount = 0.0
    tuned_run_time_seconds: Amount = 0.0
    run_time_busy_seconds: Amount = 0.0
    tuned_run_time_busy_seconds: Amount = 0.0
    estimated_run_time_delay_seconds: Amount = 0.0
    estimated_hidden_delay_seconds: Amount = 0.0
    compared_energy_joules: Amount | None = None
    predicted_busy_time_saving_joules: Amount | None = None
    predicted_run_time_saving_joules: Amount | None = None
    # Only the row of a job that a prolog announced has these. With its id, they name its run.
    cluster: str | None = None
    start_time: Amount | None = None

    def ratios(self, measure: SlowdownOf) -> Ratios:
        if measure is self.slowdown_of:
            return Ratios(
                self.estimated_slowdown_ratio, self.estimated_tuned_slowdown_ratio, self.slowdown_budget_ratio
            )
        return Ratios(
            self.estimated_other_slowdown_ratio,
            self.estimated_other_tuned_slowdown_ratio,
            self.other_slowdown_budget_ratio,
        )

    def set_ratios(self, measure: SlowdownOf, ratios: Ratios) -> None:
        if measure is self.slowdown_of:
            self.estimated_slowdown_ratio, self.estimated_tuned_slowdown_ratio = ratios[:2]
            self.slowdown_budget_ratio = ratios.budget
        else:
            self.estimated_other_slowdown_ratio, self.estimated_other_tuned_slowdown_ratio = ratios[:2]
            self.other_slowdown_budget_ratio = ratios.budget

    def forecast(self, measure: SlowdownOf) -> float | None:
        """The likely saving under a budget in this measure, as a share of the energy that has both."""
        if not self.compared_energy_joules:
            return None
        of_run_time = measure is SlowdownOf.RUN_TIME
        saved_j = (
            self.predicted_run_time_saving_joules if of_run_time else self.predicted_busy_time_saving_joules
        )
        return (saved_j or 0.0) / self.compared_energy_joules

    @property
    def measures(self) -> list[SlowdownOf]:
        """Those in which a slowdown is worth giving, the main one first."""
        others = [] if self.estimated_other_tuned_slowdown_ratio is None else [self.slowdown_of.other]
        return [self.slowdown_of, *others]


class Rates(Struct, frozen=True):
    """What turns joules into the figures that an operator is asked for."""

    price_per_kwh: Amount | None
    currency: str
    co2_grams_per_kwh: Amount | None
    host_watts_per_gpu: float  # For time that was recorded with none.
    net_of_host: bool


def rates_for(config: Config, total: Usage) -> Rates:
    recorded = total.host_j > 0 and total.unhosted_delay_s == 0
    return Rates(
        config.price_per_kwh,
        config.currency,
        config.co2_grams_per_kwh,
        config.host_watts_per_gpu,
        net_of_host=recorded or config.host_watts_per_gpu > 0,
    )


def add_up(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, parts), strict=True)))


def make_row(key: str, label: str, usage: Usage, rates: Rates) -> Row:
    """This runs for each of a year's jobs, so it fills in only what is known, and calls little."""
    row = Row(key, label, usage.seconds, usage.busy_s, usage.capped_s)
    row.estimated_delay_seconds = usage.delay_s
    row.observed_busy_seconds = usage.observed_busy_s
    row.tuned_busy_seconds = usage.tuned_busy_s
    if usage.run_s or usage.run_busy_s:
        _add_run_time(row, usage)
    row.estimated_slowdown_ratio, row.estimated_tuned_slowdown_ratio, row.slowdown_budget_ratio = ratios_of(
        usage, row.slowdown_of
    )
    if usage.energy_j > 0:
        _add_energy(row, usage, rates)
    if usage.observed_j > 0:
        row.observed_energy_joules = usage.observed_j
        row.predicted_saving_low_joules = usage.predicted_low_j
        row.predicted_saving_high_joules = usage.predicted_high_j
        row.predicted_saving_likely_joules = None if usage.range_only_j else usage.predicted_likely_j
    if usage.compared_j > 0:
        row.compared_energy_joules = usage.compared_j
        row.predicted_busy_time_saving_joules = usage.predicted_busy_time_j
        row.predicted_run_time_saving_joules = usage.predicted_run_time_j
    if usage.observed_busy_s > 0:
        row.no_signal_ratio = usage.no_signal_s / usage.observed_busy_s
    return row


def ratios_of(usage: Usage, measure: SlowdownOf) -> tuple[float | None, float | None, float | None]:
    """The fields of Ratios. Building that for each of a year's jobs would be slow."""
    work = usage.slowdown_in(measure)
    if (uncapped_s := work.uncapped_s) <= 0:
        return None, None, None
    allowed_s = usage.allowed_s(measure)
    return work.ratio, work.tuned_ratio, allowed_s / uncapped_s if allowed_s < math.inf else None


def _add_run_time(row: Row, usage: Usage) -> None:
    row.slowdown_of = usage.slowdown_of
    (
        row.estimated_other_slowdown_ratio,
        row.estimated_other_tuned_slowdown_ratio,
        row.other_slowdown_budget_ratio,
    ) = ratios_of(usage, row.slowdown_of.other)
    row.run_time_seconds = usage.run_s
    row.tuned_run_time_seconds = usage.tuned_run_s
    row.run_time_busy_seconds = usage.run_busy_s
    row.tuned_run_time_busy_seconds = usage.tuned_run_busy_s
    row.estimated_run_time_delay_seconds = usage.run_delay_s
    row.estimated_hidden_delay_seconds = usage.hidden_delay_s


def _add_energy(row: Row, usage: Usage, rates: Rates) -> None:
    row.energy_joules = usage.energy_j
    row.estimated_baseline_joules = usage.baseline_j
    row.estimated_saved_joules = saved_j = usage.saved_j
    row.estimated_saved_ratio = saved_j / usage.baseline_j
    row.estimated_saved_from_profile_joules = usage.profile_saved_j
    row.tuned_energy_joules = usage.tuned_j
    row.tuned_energy_ratio = usage.tuned_j / usage.energy_j
    row.estimated_tuned_saved_ratio = usage.tuned_saving
    if rates.net_of_host:
        saved_j -= usage.host_delay_j + usage.unhosted_delay_s * rates.host_watts_per_gpu
        row.estimated_net_saved_joules = saved_j
    used_kwh, saved_kwh = usage.energy_j / JOULES_PER_KWH, saved_j / JOULES_PER_KWH
    if (price := rates.price_per_kwh) is not None:
        row.cost, row.estimated_saved_cost = used_kwh * price, saved_kwh * price
    if (grams := rates.co2_grams_per_kwh) is not None:
        row.co2_grams, row.estimated_saved_co2_grams = used_kwh * grams, saved_kwh * grams
