"""Works out a report's row from its sums. `figures.py` explains the terms."""

import math
from collections.abc import Mapping, Sequence

from dvfsd.config.records import SlowdownOf
from dvfsd.report.figures import JUDGED_BUSY_S, Rates, Ratios, Row, Sums


def make_row(key: str, label: str, sums: Sums, rates: Rates) -> Row:
    """The row for these sums, with None for what is not known. It must be quick enough for a million jobs."""
    row = Row(key, label, sums.seconds, sums.busy_s, sums.capped_s)
    row.estimated_delay_seconds = sums.delay_s
    row.estimated_delay_below_seconds = sums.delay_below_s
    row.estimated_delay_above_seconds = sums.delay_above_s
    row.observed_busy_seconds = sums.observed_busy_s
    row.tuned_busy_seconds = sums.tuned_busy_s
    row.no_signal_seconds = sums.no_signal_s
    row.allowed_delay_seconds = sums.allowed_delay_s if sums.allowed_delay_s < math.inf else None
    if sums.run_s or sums.run_busy_s:
        _add_run_time(row, sums)
    row.estimated_slowdown_ratio, row.estimated_tuned_slowdown_ratio, row.slowdown_budget_ratio = _ratios_of(
        sums, row.slowdown_of
    )
    if sums.energy_j > 0:
        _add_energy(row, sums, rates)
    if sums.observed_j > 0:
        row.observed_energy_joules = sums.observed_j
        row.predicted_saving_low_joules = sums.predicted_low_j
        row.predicted_saving_high_joules = sums.predicted_high_j
        row.predicted_saving_likely_joules = sums.predicted_likely_j
    if sums.compared_j > 0:
        row.compared_energy_joules = sums.compared_j
        row.predicted_busy_time_saving_joules = sums.predicted_busy_time_j
        row.predicted_run_time_saving_joules = sums.predicted_run_time_j
    if sums.budgeted_tuned_s > 0:
        row.budgeted_tuned_busy_seconds = sums.budgeted_tuned_s
        row.estimated_budgeted_delay_seconds = sums.budgeted_delay_s
        row.estimated_budgeted_delay_below_seconds = sums.budgeted_below_s
        row.estimated_budgeted_delay_above_seconds = sums.budgeted_above_s
    if sums.target_observed_j > 0:
        row.latency_target_observed_joules = sums.target_observed_j
        row.predicted_latency_target_saving_joules = sums.predicted_target_j
    if sums.held_idle_j > 0:
        row.held_idle_energy_joules = sums.held_idle_j
        row.predicted_deep_idle_saving_joules = sums.predicted_deep_idle_j
    if sums.observed_busy_s > 0:
        row.no_signal_ratio = sums.no_signal_s / sums.observed_busy_s
    return row


def add_own_sums(row: Row, sums: Mapping[str, float], ratios: Mapping[str, tuple[str, str]]) -> None:
    """Set the sums that only this row's grouping has, and the ratios, each given as (part, whole)."""
    for name, value in sums.items():
        setattr(row, name, value)
    for name, (part, whole) in ratios.items():
        setattr(row, name, sums[part] / sums[whole] if sums[whole] else None)


def _ratios_of(sums: Sums, measure: SlowdownOf) -> tuple[float | None, float | None, float | None]:
    """The fields of Ratios, as a plain tuple, which is much quicker to build."""
    work = sums.slowdown_in(measure)
    if (uncapped_s := work.uncapped_s) <= 0:
        return None, None, None
    allowed_s = sums.allowed_s(measure)
    return (
        work.delay_s / uncapped_s,
        work.tuned_ratio,
        allowed_s / uncapped_s if allowed_s < math.inf else None,
    )


def _add_run_time(row: Row, sums: Sums) -> None:
    row.slowdown_of = sums.slowdown_of
    (
        row.estimated_other_slowdown_ratio,
        row.estimated_other_tuned_slowdown_ratio,
        row.other_slowdown_budget_ratio,
    ) = _ratios_of(sums, row.slowdown_of.other)
    row.run_time_seconds = sums.run_s
    row.tuned_run_time_seconds = sums.tuned_run_s
    row.run_time_busy_seconds = sums.run_busy_s
    row.tuned_run_time_busy_seconds = sums.tuned_run_busy_s
    row.estimated_run_time_delay_seconds = sums.run_delay_s
    row.estimated_run_time_delay_below_seconds = sums.run_delay_below_s
    row.estimated_run_time_delay_above_seconds = sums.run_delay_above_s
    row.estimated_hidden_delay_seconds = sums.hidden_delay_s
    allowed_s = sums.allowed_run_delay_s
    row.allowed_run_time_delay_seconds = allowed_s if allowed_s < math.inf else None


def _add_energy(row: Row, sums: Sums, rates: Rates) -> None:
    row.energy_joules = sums.energy_j
    row.estimated_baseline_joules = sums.baseline_j
    row.estimated_saved_joules = saved_j = sums.saved_j
    row.estimated_saved_ratio = saved_j / sums.baseline_j
    row.estimated_saved_below_joules = sums.saved_below_j
    row.estimated_saved_above_joules = sums.saved_above_j
    row.estimated_saved_from_profile_joules = sums.profile_saved_j
    row.tuned_energy_joules = sums.tuned_j
    row.tuned_energy_ratio = sums.tuned_j / sums.energy_j
    row.estimated_tuned_saved_ratio = sums.tuned_saving
    if rates.net_of_host:
        row.estimated_host_delay_joules = sums.host_delay_j
        row.estimated_net_saved_joules = saved_j - sums.host_delay_j
    if rates.price_per_kwh is not None:
        row.cost, row.estimated_saved_cost = sums.cost, sums.saved_cost
    if rates.co2_grams_per_kwh is not None:
        row.co2_grams, row.estimated_saved_co2_grams = sums.co2_g, sums.saved_co2_g


def take_slowest_node(job: Row, nodes: Sequence[Sums]) -> None:
    """Give a job the slowdowns of its slowest node, not the mean, since its nodes wait for each other."""
    for measure in SlowdownOf:
        of_run_time = measure is SlowdownOf.RUN_TIME
        busy_s = [node.run_busy_s if of_run_time else node.busy_s - node.run_busy_s for node in nodes]
        if max(busy_s) <= 0:
            continue
        # A node that worked for a few seconds does not speak for one that worked for hours.
        least_busy_s = JUDGED_BUSY_S if max(busy_s) >= JUDGED_BUSY_S else 0.0
        ratios = [
            Ratios(*_ratios_of(node, measure))
            for node, node_busy_s in zip(nodes, busy_s, strict=True)
            if node_busy_s > 0 and node_busy_s >= least_busy_s
        ]
        slowest = max(ratios, key=lambda each: each.slowdown or 0.0)
        tuned = [each.tuned_slowdown for each in ratios if each.tuned_slowdown is not None]
        job.set_ratios(measure, Ratios(slowest.slowdown, max(tuned, default=None), slowest.budget))
