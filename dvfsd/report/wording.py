"""The numbers and columns that the terminal report and the HTML page share, so that they say the same.

Tuned work is the work for which dvfsd chose the clock. A slowdown's measure is what it is a share of: busy
time or run time.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.ranges import Ranged, is_open
from dvfsd.ledger.records import Slowdown
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.groupings import By
from dvfsd.report.records import Cap, Report

SIMULATED = "SIMULATED: every figure here comes from a simulated node, and none from a real GPU."
CAP_HEADER = ("Cap", "Cause", "GPU time", "Busy time added, estimated", "The reason that held longest")


class Origin(str, Enum):
    """Where a figure comes from. Every figure is marked with this."""

    MEASURED = "measured"
    ESTIMATED = "estimated"
    PREDICTED = "predicted"

    def word(self, report: Report) -> str:
        """The mark for a figure of this origin, which also says whether the node was simulated."""
        if not report.simulated:
            return self.value
        return "simulated" if self is Origin.MEASURED else f"sim. {self.value}"


class Column(Struct, frozen=True):
    title: str
    origin: Origin
    cell: Callable[[Row], str]


class Headline(NamedTuple):
    """One of a report's main results."""

    title: str
    origin: Origin
    figure: str
    detail: str


def number(value: float | None) -> str:
    """Three significant digits, but never fewer than all of the digits before the point."""
    if value is None:
        return "-"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def kwh(joules: float | None) -> str:
    return number(None if joules is None else joules / JOULES_PER_KWH)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def ranged(share: Ranged | None) -> str:
    """An estimate, or its range if the counters leave it open."""
    return " to ".join(map(percent, share.shown)) if share else "-"


def shown_saving(row: Row, *, tuned: bool = False) -> str:
    return ranged(row.totals.ranged_saving(tuned=tuned))


def slowdown(row: Row, measure: SlowdownOf, *, tuned: bool = False) -> str:
    return ranged(row.ranged_slowdown(measure, tuned=tuned))


def saved_kwh(row: Row, *, net: bool = False) -> str:
    """The energy saved, which is a range whenever the tuned work's saving is."""
    totals = row.totals
    if is_open(totals.ranged_saving(tuned=True)):
        return " to ".join(map(kwh, totals.net_saved_ends_j if net else totals.saved_ends_j))
    return kwh(row.estimated_net_saved_joules if net else row.estimated_saved_joules)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{number(seconds / 3600)} h"


def heading(report: Report) -> str:
    subject = "GPU energy" if report.job_id is None else f"Job {report.job_id}"
    if report.pod:
        subject += f" ({report.pod})"
    if report.fleet:
        subject += f" on {report.fleet.node_count:,} node{'' if report.fleet.node_count == 1 else 's'}"
    if report.since is None or report.until is None:
        return f"{subject}: nothing was recorded in that period"
    return f"{subject}, {report.since:%Y-%m-%d %H:%M} to {report.until:%Y-%m-%d %H:%M %Z}"


def budget(share: float | None) -> str:
    """A budget as text. A job has none under a latency target, or when its budget is `unlimited`."""
    return "none" if share is None else percent(share)


_USED = Column("Used kWh", Origin.MEASURED, lambda row: kwh(row.energy_joules))
_TUNED = Column("Tuned share", Origin.MEASURED, lambda row: percent(row.tuned_energy_ratio))
_SAVED = Column("Saved kWh", Origin.ESTIMATED, saved_kwh)
_NET = Column("Net kWh", Origin.ESTIMATED, lambda row: saved_kwh(row, net=True))
_SAVING = Column("Tuned saving", Origin.ESTIMATED, lambda row: shown_saving(row, tuned=True))
_ADDED = Column("Busy time added", Origin.ESTIMATED, lambda row: duration(row.estimated_delay_seconds))


def _slowdown_words(measure: SlowdownOf) -> str:
    return f"{measure.value.replace('_', '-')} slowdown"


def _measures(rows: Sequence[Row]) -> list[SlowdownOf]:
    """The measures that these rows use. Each gets its own columns, so that no column mixes the two."""
    return [measure for measure in SlowdownOf if any(measure in row.measures for row in rows)]


def _tuned_slowdown(measure: SlowdownOf) -> Column:
    title = f"Tuned {_slowdown_words(measure)}"
    return Column(title, Origin.ESTIMATED, lambda row: slowdown(row, measure, tuned=True))


def _overall_slowdown(measure: SlowdownOf) -> Column:
    """The column with the slowdown of all work and its budget, which is a mean over all work too."""

    def cell(row: Row) -> str:
        ratios = row.ratios(measure)
        if ratios.slowdown is None:
            return "-"
        # `row.budgeted` is set only if some of the work had a budget and some had none.
        mixed = measure is SlowdownOf.BUSY_TIME and row.budgeted
        return f"{slowdown(row, measure)} ({'none for some work' if mixed else budget(ratios.budget)})"

    return Column(f"Overall {_slowdown_words(measure)} (budget)", Origin.ESTIMATED, cell)


def _budgeted_slowdown(row: Row) -> str:
    """The busy-time slowdown of only the tuned work that had a budget."""
    if row.lacks_budget(SlowdownOf.BUSY_TIME):
        return ranged(row.budgeted.ranged() if row.budgeted else None)
    return slowdown(row, SlowdownOf.BUSY_TIME, tuned=True)


_BUDGETED = Column("Budgeted busy-time slowdown", Origin.ESTIMATED, _budgeted_slowdown)


def _forecast(measure: SlowdownOf) -> Column:
    return Column(f"With {measure.value}", Origin.PREDICTED, lambda row: percent(row.forecast(measure)))


def _prediction_columns(rows: Sequence[Row]) -> list[Column]:
    """The predicted saving, with one more column for each measure if the choice of measure matters."""
    busy_time, run_time = _forecast(SlowdownOf.BUSY_TIME), _forecast(SlowdownOf.RUN_TIME)
    if all(busy_time.cell(row) == run_time.cell(row) for row in rows):
        return [Column("Could save kWh", Origin.PREDICTED, _predicted_kwh)]
    return [Column("Could save kWh, as set", Origin.PREDICTED, _predicted_kwh), busy_time, run_time]


def _of_server(title: str, field: str, show: Callable[[float | None], str]) -> Column:
    return Column(title, Origin.MEASURED, lambda row: show(getattr(row, field)))


_SERVER_COLUMNS = (
    _of_server("Tokens", "tokens", lambda count: f"{count:,.0f}"),
    _of_server("J per token", "joules_per_token", number),
    _of_server("Requests in target", "timely_requests_ratio", percent),
    _of_server("Tokens in target", "timely_tokens_ratio", percent),
)


def columns(report: Report, rows: Sequence[Row], by: By | None = None) -> list[Column]:
    """A table's columns. Savings show only if something was capped, and predictions only if observed."""
    chosen = [_USED]
    if by is By.SERVER:
        chosen += [*_SERVER_COLUMNS, *([_SAVED, _SAVING] if report.total.capped_seconds else [])]
    elif report.total.capped_seconds:
        chosen += [_SAVED, *([_NET] if report.rates.net_of_host else []), _TUNED, _SAVING]
        chosen += map(_tuned_slowdown, report.total.measures)
    if report.total.observed_energy_joules:
        chosen += _prediction_columns(rows)
    return chosen


def job_delay_columns(jobs: Sequence[Row]) -> list[Column]:
    """The columns for the most delayed jobs. Like a budget, they cover all of a run, tuned or not."""
    return [
        _ADDED,
        *map(_overall_slowdown, _measures(jobs)),
        Column("Saved", Origin.ESTIMATED, shown_saving),
    ]


def node_delay_columns(nodes: Sequence[Row]) -> list[Column]:
    slowdowns = []
    for measure in _measures(nodes):
        slowdowns += [_tuned_slowdown(measure), _overall_slowdown(measure)]
    if any(node.budgeted for node in nodes):
        slowdowns.append(_BUDGETED)
    return [*slowdowns, _ADDED, _SAVING, _TUNED]


def headlines(report: Report) -> list[Headline]:
    total = report.total
    used = worth(report, total.cost, total.co2_grams)
    lines = [Headline("Used", Origin.MEASURED, f"{kwh(total.energy_joules)} kWh", used)]
    if total.capped_seconds:
        lines += _saving_headlines(report)
    if total.observed_energy_joules:
        likely = f"{kwh(total.predicted_saving_likely_joules)} kWh"
        detail = (
            f"{_predicted_range_kwh(total)} kWh, of {kwh(total.observed_energy_joules)} kWh only observed"
        )
        lines.append(Headline("Could save", Origin.PREDICTED, likely, detail))
    return lines


def _saving_headlines(report: Report) -> list[Headline]:
    total = report.total
    value = worth(report, total.estimated_saved_cost, total.estimated_saved_co2_grams)
    net = total.estimated_net_saved_joules is not None
    saved = [
        f"{_SAVING.cell(total)} of the tuned work's baseline",
        f"{shown_saving(total)} overall",
        "" if net else value,
    ]
    return [
        Headline("Tuned", Origin.MEASURED, _TUNED.cell(total), "of the energy used"),
        Headline("Saved", Origin.ESTIMATED, f"{_SAVED.cell(total)} kWh", ", ".join(filter(None, saved))),
        *([Headline("Net of the host", Origin.ESTIMATED, f"{_NET.cell(total)} kWh", value)] if net else []),
        *(_slowdown_headline(report, measure) for measure in total.measures),
        *([_budgeted_headline(total.budgeted)] if total.budgeted else []),
    ]


def which_work(total: Row, measure: SlowdownOf) -> str:
    """The words that follow "work" to name the part of it whose slowdown is in this measure."""
    if total.lacks_budget(measure):
        return f"counted in {measure.words}, {_without_budget(total, measure)}"
    return f"with a budget of {measure.words}"


def _without_budget(total: Row, measure: SlowdownOf) -> str:
    known_part = measure is SlowdownOf.BUSY_TIME and total.budgeted
    return f"{'some' if known_part else 'some or all'} of it with no budget"


def _slowdown_headline(report: Report, measure: SlowdownOf) -> Headline:
    total = report.total
    tuned, overall = slowdown(total, measure, tuned=True), slowdown(total, measure)
    # Work in the other measure is no part of this figure, even if it was only observed.
    if total.ratios(measure.other).slowdown is not None:
        scope = f" {which_work(total, measure)}"
    else:
        scope = f", {_without_budget(total, measure)}" if total.lacks_budget(measure) else ""
    whose = f"of all work{scope}" if tuned == overall else f"of the tuned work{scope}, {overall} overall"
    detail = f"{whose}: {_added(report.total_sums.slowdown_in(measure))}"
    return Headline(_slowdown_words(measure).capitalize(), Origin.ESTIMATED, tuned, detail)


def _budgeted_headline(work: Slowdown) -> Headline:
    detail = f"of the tuned work with a budget of busy time: {_added(work)}"
    return Headline(_BUDGETED.title, Origin.ESTIMATED, ranged(work.ranged()), detail)


def _added(work: Slowdown) -> str:
    whole = f"{duration(work.uncapped_s)} of GPU time"
    if is_open(work.ranged(tuned=True)):
        return f"{' to '.join(map(duration, work.delay_ends_s))} added to about {whole}"
    return f"{duration(work.delay_s)} added to {whole}"


def cap_cells(cap: Cap) -> tuple[str, ...]:
    imposed = []
    if cap.lowest_cap_mhz is not None:
        clocks = sorted({cap.lowest_cap_mhz, cap.highest_cap_mhz or cap.lowest_cap_mhz})
        imposed.append(f"{' to '.join(map(str, clocks))} MHz")
    if cap.lowest_power_limit_watts is not None:
        imposed.append(f"down to {cap.lowest_power_limit_watts:.0f} W")
    times = duration(cap.gpu_seconds), duration(cap.estimated_delay_seconds)
    return ", ".join(imposed) or "none", cap.cause.replace("_", " "), *times, cap.reason


def worth(report: Report, cost: float | None, co2_g: float | None) -> str:
    """Money and CO2, as far as they are known."""
    parts = [] if cost is None else [f"{cost:,.2f} {report.rates.currency or 'in money'}"]
    parts += [] if co2_g is None else [f"{number(co2_g / 1000)} kg CO2"]
    return ", ".join(parts)


def worth_of(report: Report, joules: float) -> str:
    """The money and CO2 of this much energy, at the report's rates."""
    price, grams = report.rates.price_per_kwh, report.rates.co2_grams_per_kwh
    energy_kwh = joules / JOULES_PER_KWH
    return worth(report, price and price * energy_kwh, grams and grams * energy_kwh)


def _predicted_kwh(row: Row) -> str:
    if row.observed_energy_joules is None:
        return "-"
    return f"{kwh(row.predicted_saving_likely_joules)} ({_predicted_range_kwh(row)})"


def _predicted_range_kwh(row: Row) -> str:
    return f"{kwh(row.predicted_saving_low_joules)} to {kwh(row.predicted_saving_high_joules)}"
