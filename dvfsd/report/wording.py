"""The numbers and columns that the terminal and the page share, so that they say the same."""

import math
from collections.abc import Callable, Sequence
from enum import Enum

from msgspec import Struct

from dvfsd.config.records import SlowdownOf
from dvfsd.report.build import By, Report
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.fleet.parts import part_of
from dvfsd.report.queries import Cap

SIMULATED = "SIMULATED: every figure here comes from a simulated node, and none from a real GPU."
CAP_HEADER = ("Cap", "Cause", "GPU time", "Busy time added, estimated", "The reason that held longest")


class Origin(str, Enum):
    MEASURED = "measured"
    ESTIMATED = "estimated"
    PREDICTED = "predicted"

    def word(self, report: Report) -> str:
        if not report.simulated:
            return self.value
        return "simulated" if self is Origin.MEASURED else f"sim. {self.value}"


class Column(Struct, frozen=True):
    title: str
    origin: Origin
    cell: Callable[[Row], str]


def number(value: float | None) -> str:
    """Three significant digits, or all of the whole ones."""
    if value is None:
        return "-"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def kwh(joules: float | None) -> str:
    return number(None if joules is None else joules / JOULES_PER_KWH)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{number(seconds / 3600)} h"


def grouping_title(by: By) -> str:
    return "GPU" if by is By.GPU else by.value.capitalize()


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
    """A job has none under a latency target, as under a budget of `unlimited`."""
    return "none" if share is None else percent(share)


_USED = Column("Used kWh", Origin.MEASURED, lambda row: kwh(row.energy_joules))
_TUNED = Column("Tuned share", Origin.MEASURED, lambda row: percent(row.tuned_energy_ratio))
_SAVED = Column("Saved kWh", Origin.ESTIMATED, lambda row: kwh(row.estimated_saved_joules))
_NET = Column("Net kWh", Origin.ESTIMATED, lambda row: kwh(row.estimated_net_saved_joules))
_SAVING = Column("Tuned saving", Origin.ESTIMATED, lambda row: percent(row.estimated_tuned_saved_ratio))
_ADDED = Column("Busy time added", Origin.ESTIMATED, lambda row: duration(row.estimated_delay_seconds))


def _slowdown_words(measure: SlowdownOf) -> str:
    return f"{measure.value.replace('_', '-')} slowdown"


def _measures(rows: Sequence[Row]) -> list[SlowdownOf]:
    """Each measure has columns of its own, so that no column holds figures of both."""
    return [measure for measure in SlowdownOf if any(measure in row.measures for row in rows)]


def _tuned_slowdown(measure: SlowdownOf) -> Column:
    title = f"Tuned {_slowdown_words(measure)}"
    return Column(title, Origin.ESTIMATED, lambda row: percent(row.ratios(measure).tuned_slowdown))


def _overall_slowdown(measure: SlowdownOf) -> Column:
    """The budget is a mean over all work, so only the slowdown of all work can be held against it."""

    def cell(row: Row) -> str:
        ratios = row.ratios(measure)
        return "-" if ratios.slowdown is None else f"{percent(ratios.slowdown)} ({budget(ratios.budget)})"

    return Column(f"Overall {_slowdown_words(measure)} (budget)", Origin.ESTIMATED, cell)


def _forecast(measure: SlowdownOf) -> Column:
    return Column(f"With {measure.value}", Origin.PREDICTED, lambda row: percent(row.forecast(measure)))


def _prediction_columns(rows: Sequence[Row]) -> list[Column]:
    busy_time, run_time = _forecast(SlowdownOf.BUSY_TIME), _forecast(SlowdownOf.RUN_TIME)
    if all(busy_time.cell(row) == run_time.cell(row) for row in rows):
        return [Column("Could save kWh", Origin.PREDICTED, _predicted_kwh)]
    return [Column("Could save kWh, as set", Origin.PREDICTED, _predicted_kwh), busy_time, run_time]


def columns(report: Report, rows: Sequence[Row]) -> list[Column]:
    """Savings show only if something was capped, and predictions only if something was observed."""
    chosen = [_USED]
    if report.total.capped_seconds:
        chosen += [_SAVED, *([_NET] if report.rates.net_of_host else []), _TUNED, _SAVING]
        chosen += map(_tuned_slowdown, report.total.measures)
    if report.total.observed_energy_joules:
        chosen += _prediction_columns(rows)
    return chosen


def job_delay_columns(jobs: Sequence[Row]) -> list[Column]:
    """A job's budget is for its whole run, so these cover all of it, tuned or not."""
    return [
        _ADDED,
        *map(_overall_slowdown, _measures(jobs)),
        Column("Saved", Origin.ESTIMATED, lambda row: percent(row.estimated_saved_ratio)),
    ]


def node_delay_columns(nodes: Sequence[Row]) -> list[Column]:
    slowdowns = []
    for measure in _measures(nodes):
        slowdowns += [_tuned_slowdown(measure), _overall_slowdown(measure)]
    return [*slowdowns, _ADDED, _SAVING, _TUNED]


def headlines(report: Report) -> list[tuple[str, Origin, str, str]]:
    """The title, origin, figure and detail of each main result."""
    total = report.total
    used = worth(report, [total.cost], [total.co2_grams])
    lines = [("Used", Origin.MEASURED, f"{kwh(total.energy_joules)} kWh", used)]
    if total.capped_seconds:
        lines += _saving_headlines(report)
    if total.observed_energy_joules:
        covered, likely_j = f"{kwh(total.observed_energy_joules)} kWh", total.predicted_saving_likely_joules
        figure = _predicted_range_kwh(total) if likely_j is None else kwh(likely_j)
        ends = "" if likely_j is None else f"{_predicted_range_kwh(total)} kWh, "
        lines.append(("Could save", Origin.PREDICTED, f"{figure} kWh", f"{ends}of {covered} only observed"))
    return lines


def _saving_headlines(report: Report) -> list[tuple[str, Origin, str, str]]:
    total = report.total
    value = worth(report, [total.estimated_saved_cost], [total.estimated_saved_co2_grams])
    net = total.estimated_net_saved_joules is not None
    saved = [
        f"{_SAVING.cell(total)} of the tuned work's baseline",
        f"{percent(total.estimated_saved_ratio)} overall",
        "" if net else value,
    ]
    return [
        ("Tuned", Origin.MEASURED, _TUNED.cell(total), "of the energy used"),
        ("Saved", Origin.ESTIMATED, f"{_SAVED.cell(total)} kWh", ", ".join(filter(None, saved))),
        *([("Net of the host", Origin.ESTIMATED, f"{_NET.cell(total)} kWh", value)] if net else []),
        *(_slowdown_headline(total, measure) for measure in total.measures),
    ]


def _slowdown_headline(total: Row, measure: SlowdownOf) -> tuple[str, Origin, str, str]:
    ratios, work = total.ratios(measure), part_of(total).slowdown_in(measure)
    tuned, overall = percent(ratios.tuned_slowdown), percent(ratios.slowdown)
    scope = f" with a budget of {measure.words}" if len(total.measures) > 1 else ""
    whose = f"of all work{scope}" if tuned == overall else f"of the tuned work{scope}, {overall} overall"
    detail = f"{whose}: {duration(work.delay_s)} added to {duration(work.uncapped_s)}"
    return _slowdown_words(measure).capitalize(), Origin.ESTIMATED, tuned, detail


def cap_cells(cap: Cap) -> tuple[str, ...]:
    imposed = []
    if cap.lowest_cap_mhz is not None:
        clocks = sorted({cap.lowest_cap_mhz, cap.highest_cap_mhz or cap.lowest_cap_mhz})
        imposed.append(f"{' to '.join(map(str, clocks))} MHz")
    if cap.lowest_power_limit_watts is not None:
        imposed.append(f"down to {cap.lowest_power_limit_watts:.0f} W")
    times = duration(cap.gpu_seconds), duration(cap.estimated_delay_seconds)
    return ", ".join(imposed) or "none", cap.cause.replace("_", " "), *times, cap.reason


def worth_of(report: Report, joules: Sequence[float]) -> list[list[float | None]]:
    """The costs and the grams of CO2 of these amounts."""
    rates = (report.rates.price_per_kwh, report.rates.co2_grams_per_kwh)
    return [[rate and each / JOULES_PER_KWH * rate for each in joules] for rate in rates]


def worth(report: Report, costs: Sequence[float | None], grams: Sequence[float | None]) -> str:
    """Money and CO2, as far as they are known, for one amount or for the ends of a range."""
    money = " to ".join(f"{cost:,.2f}" for cost in costs if cost is not None)
    co2 = " to ".join(number(each / 1000) for each in grams if each is not None)
    parts = (money and f"{money} {report.rates.currency or 'in money'}", co2 and f"{co2} kg CO2")
    return ", ".join(filter(None, parts))


def _predicted_kwh(row: Row) -> str:
    if row.observed_energy_joules is None:
        return "-"
    ends, likely_j = _predicted_range_kwh(row), row.predicted_saving_likely_joules
    return ends if likely_j is None else f"{kwh(likely_j)} ({ends})"


def _predicted_range_kwh(row: Row) -> str:
    return f"{kwh(row.predicted_saving_low_joules)} to {kwh(row.predicted_saving_high_joules)}"
