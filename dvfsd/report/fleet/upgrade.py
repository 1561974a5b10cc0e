"""Bringing a report that an earlier release printed up to date.

Such files gave some ratios without the sums behind them, so those sums are worked out here, once. The first
release also left out the node's name and the period that was asked for. The file's name stands in for the
first. Nothing can stand in for the period, since any guess could have the file refused as one of another
period, so it stays None and checks.py goes by the hours that have figures.

Tuned work is that for which dvfsd chose the clock. Observed work was left alone, and has a predicted saving.
"""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from dvfsd.ledger.ledger import HOUR_S
from dvfsd.report.figures import Row
from dvfsd.report.fleet.records import NodeReport
from dvfsd.report.outlook import Outcome, Outlook


def bring_up_to_date(report: NodeReport, path: Path) -> None:
    if not report.node:
        report.node = path.stem if path.suffix.casefold() == ".json" else path.name
        report.named_after_file = True
    if report.total.no_signal_seconds is None:  # Every row has had this field since 0.2.0.
        _add_all_sums(report)
    if not report.total.budgeted_tuned_busy_seconds:
        _add_budgeted_work(report.total)


def _add_budgeted_work(total: Row) -> None:
    """If no work lacked a budget, all of the tuned work had one. Otherwise the file cannot tell which had."""
    if total.allowed_delay_seconds is not None:
        tuned_s = (total.tuned_busy_seconds or 0.0) - total.tuned_run_time_busy_seconds
        run_time_delay_s = total.estimated_run_time_delay_seconds + total.estimated_hidden_delay_seconds
        total.budgeted_tuned_busy_seconds = max(tuned_s, 0.0)
        total.estimated_budgeted_delay_seconds = max(total.estimated_delay_seconds - run_time_delay_s, 0.0)


def _add_all_sums(report: NodeReport) -> None:
    total = report.total
    rows = [*report.rows, *report.jobs.most_slowed]
    if total.tuned_busy_seconds is None:
        _split_tuned_from_observed(report, rows)
    for row in (total, *rows):
        _add_sums(row)
    if report.control:
        report.control = _outlook_with_sums(report.control, total)
    if report.outcome:
        report.outcome = _outcome_with_sums(report.outcome)


def _split_tuned_from_observed(report: NodeReport, rows: Sequence[Row]) -> None:
    """Divide each row's energy and busy time into a tuned part and an observed part.

    The first release gave only the energy that was observed. All the rest is presumed to be tuned.
    """
    total = report.total
    for row in (total, *rows):
        energy_j, observed_j = row.energy_joules or 0.0, row.observed_energy_joules or 0.0
        # A row's time is split as its energy is.
        observed_share = observed_j / row.estimated_baseline_joules if row.estimated_baseline_joules else 0.0
        row.observed_busy_seconds = max(row.busy_seconds - row.estimated_delay_seconds, 0.0) * observed_share
        was_tuned = energy_j > observed_j or row.estimated_delay_seconds > 0
        row.tuned_busy_seconds = row.busy_seconds - row.observed_busy_seconds if was_tuned else 0.0
        row.tuned_energy_joules = energy_j - observed_j
    if report.rows:  # Most rows are wholly observed or wholly tuned, so they split better than the total.
        total.observed_busy_seconds = sum(row.observed_busy_seconds or 0.0 for row in report.rows)
        total.tuned_busy_seconds = sum(row.tuned_busy_seconds or 0.0 for row in report.rows)
    if total.capped_seconds:  # Only a cap shows that the mode was control.
        report.outcome = Outcome(presumed_tuned_joules=total.tuned_energy_joules or 0.0)


def _add_sums(row: Row) -> None:
    row.no_signal_seconds = (row.no_signal_ratio or 0.0) * (row.observed_busy_seconds or 0.0)
    # Every budget was of busy time.
    if (uncapped_s := row.busy_seconds - row.estimated_delay_seconds) > 0:
        budget = row.slowdown_budget_ratio
        row.allowed_delay_seconds = None if budget is None else budget * uncapped_s
    if row.estimated_net_saved_joules is not None:
        host_j = (row.estimated_saved_joules or 0.0) - row.estimated_net_saved_joules
        row.estimated_host_delay_joules = max(host_j, 0.0)
    row.predicted_saving_likely_joules = _likely(
        row.predicted_saving_low_joules, row.predicted_saving_likely_joules, row.predicted_saving_high_joules
    )


def _outlook_with_sums(outlook: Outlook, total: Row) -> Outlook:
    host_share = outlook.predicted_host_ratio
    return replace(
        outlook,
        observed_seconds=outlook.observed_hours * HOUR_S,
        predicted_host_joules=host_share and host_share * (total.observed_energy_joules or 0.0),
    )


def _outcome_with_sums(outcome: Outcome) -> Outcome:
    observed_j = outcome.observed_energy_joules or 0.0
    low, high = outcome.predicted_low_ratio or 0.0, outcome.predicted_high_ratio or 0.0
    return replace(
        outcome,
        predicted_low_joules=observed_j * low,
        predicted_likely_joules=observed_j * _likely(low, outcome.predicted_likely_ratio, high),
        predicted_high_joules=observed_j * high,
    )


def _likely(low: float | None, likely: float | None, high: float | None) -> float:
    """The likely saving. The first release predicted only a range, whose middle then stands in for it."""
    return ((low or 0.0) + (high or 0.0)) / 2 if likely is None else likely
