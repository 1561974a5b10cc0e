"""A report's figures. Field names are those of the JSON output.

A figure is measured unless its name begins with `estimated` or `predicted`, or the report is simulated.
"""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from dvfsd.config.schema import Config
from dvfsd.ledger.store import Usage

JOULES_PER_KWH = 3.6e6


class Row(Struct, gc=False):
    key: str  # A period, a GPU's UUID, a class or a job's id; empty for time with no job.
    label: str
    gpu_seconds: float
    busy_seconds: float
    capped_seconds: float
    energy_joules: float | None = None
    cost: float | None = None
    co2_grams: float | None = None
    estimated_baseline_joules: float | None = None
    estimated_saved_joules: float | None = None
    estimated_saved_ratio: float | None = None
    estimated_saved_from_profile_joules: float | None = None
    estimated_net_saved_joules: float | None = None
    estimated_saved_cost: float | None = None
    estimated_saved_co2_grams: float | None = None
    estimated_delay_seconds: float = 0.0
    estimated_slowdown_ratio: float | None = None
    slowdown_budget_ratio: float | None = None  # None when it was unlimited, or nothing ran.
    observed_energy_joules: float | None = None
    predicted_saving_low_joules: float | None = None
    predicted_saving_high_joules: float | None = None
    no_signal_ratio: float | None = None


class Rates(Struct, frozen=True):
    """What turns joules into the figures that an operator is asked for."""

    price_per_kwh: float | None
    currency: str
    co2_grams_per_kwh: float | None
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
    uncapped_s = usage.busy_s - usage.delay_s
    row = Row(key, label, usage.seconds, usage.busy_s, usage.capped_s)
    row.estimated_delay_seconds = usage.delay_s
    if uncapped_s > 0:
        row.estimated_slowdown_ratio = usage.delay_s / uncapped_s
        if usage.allowed_delay_s < math.inf:
            row.slowdown_budget_ratio = usage.allowed_delay_s / uncapped_s
    if usage.energy_j > 0:
        _add_energy(row, usage, rates)
    if usage.observed_j > 0:
        row.observed_energy_joules = usage.observed_j
        row.predicted_saving_low_joules = usage.predicted_low_j
        row.predicted_saving_high_joules = usage.predicted_high_j
    if usage.observed_busy_s > 0:
        row.no_signal_ratio = usage.no_signal_s / usage.observed_busy_s
    return row


def _add_energy(row: Row, usage: Usage, rates: Rates) -> None:
    row.energy_joules = usage.energy_j
    row.estimated_baseline_joules = usage.baseline_j
    row.estimated_saved_joules = saved_j = usage.saved_j
    row.estimated_saved_ratio = saved_j / usage.baseline_j
    row.estimated_saved_from_profile_joules = usage.profile_saved_j
    if rates.net_of_host:
        saved_j -= usage.host_delay_j + usage.unhosted_delay_s * rates.host_watts_per_gpu
        row.estimated_net_saved_joules = saved_j
    used_kwh, saved_kwh = usage.energy_j / JOULES_PER_KWH, saved_j / JOULES_PER_KWH
    if (price := rates.price_per_kwh) is not None:
        row.cost, row.estimated_saved_cost = used_kwh * price, saved_kwh * price
    if (grams := rates.co2_grams_per_kwh) is not None:
        row.co2_grams, row.estimated_saved_co2_grams = used_kwh * grams, saved_kwh * grams
