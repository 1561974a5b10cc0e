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


class Row(Struct, frozen=True):
    key: str  # A period, a GPU's UUID, a class or a job's id; empty for time with no job.
    label: str
    gpu_seconds: float
    busy_seconds: float
    capped_seconds: float
    energy_joules: float | None
    cost: float | None
    co2_grams: float | None
    estimated_baseline_joules: float | None
    estimated_saved_joules: float | None
    estimated_saved_ratio: float | None
    estimated_saved_from_profile_joules: float | None
    estimated_net_saved_joules: float | None
    estimated_saved_cost: float | None
    estimated_saved_co2_grams: float | None
    estimated_delay_seconds: float
    estimated_slowdown_ratio: float | None
    slowdown_budget_ratio: float | None  # None when it was unlimited, or nothing ran.
    observed_energy_joules: float | None
    predicted_saving_low_joules: float | None
    predicted_saving_high_joules: float | None
    no_signal_ratio: float | None


class Rates(Struct, frozen=True):
    """What turns joules into the figures that an operator is asked for."""

    price_per_kwh: float | None
    currency: str
    co2_grams_per_kwh: float | None
    host_watts_per_gpu: float  # For time that was recorded with none.
    net_of_host: bool

    def cost(self, joules: float | None) -> float | None:
        return _per_kwh(joules, self.price_per_kwh)

    def co2_grams(self, joules: float | None) -> float | None:
        return _per_kwh(joules, self.co2_grams_per_kwh)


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
    metered, observed = usage.energy_j > 0, usage.observed_j > 0
    energy_j = usage.energy_j if metered else None
    saved_j = usage.saved_j if metered else None
    host_j = usage.host_delay_j + usage.unhosted_delay_s * rates.host_watts_per_gpu
    net_j = saved_j - host_j if saved_j is not None and rates.net_of_host else None
    worth_j = saved_j if net_j is None else net_j
    uncapped_s = usage.busy_s - usage.delay_s
    return Row(
        key=key,
        label=label,
        gpu_seconds=usage.seconds,
        busy_seconds=usage.busy_s,
        capped_seconds=usage.capped_s,
        energy_joules=energy_j,
        cost=rates.cost(energy_j),
        co2_grams=rates.co2_grams(energy_j),
        estimated_baseline_joules=usage.baseline_j if metered else None,
        estimated_saved_joules=saved_j,
        estimated_saved_ratio=_ratio(usage.saved_j, usage.baseline_j),
        estimated_saved_from_profile_joules=usage.profile_saved_j if metered else None,
        estimated_net_saved_joules=net_j,
        estimated_saved_cost=rates.cost(worth_j),
        estimated_saved_co2_grams=rates.co2_grams(worth_j),
        estimated_delay_seconds=usage.delay_s,
        estimated_slowdown_ratio=_ratio(usage.delay_s, uncapped_s),
        slowdown_budget_ratio=_ratio(usage.allowed_delay_s, uncapped_s),
        observed_energy_joules=usage.observed_j if observed else None,
        predicted_saving_low_joules=usage.predicted_low_j if observed else None,
        predicted_saving_high_joules=usage.predicted_high_j if observed else None,
        no_signal_ratio=_ratio(usage.no_signal_s, usage.observed_busy_s),
    )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 and part < math.inf else None


def _per_kwh(joules: float | None, rate: float | None) -> float | None:
    return None if joules is None or rate is None else joules / JOULES_PER_KWH * rate
