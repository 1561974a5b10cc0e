"""The numbers, columns and sentences that the terminal and the page share, so that they say the same."""

import math
from collections.abc import Callable
from enum import Enum

from msgspec import Struct

from dvfsd.report.build import BUDGET_TOLERANCE, JUDGED_BUSY_S, By, Report
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.outlook import WORTHWHILE_SHARE, Outlook, Verdict
from dvfsd.report.queries import Cap

SIMULATED = "SIMULATED: every figure here comes from a simulated node, and none from a real GPU."
CONTROL_QUESTION = "Is control worth turning on here?"
JOB_QUESTION = "Did dvfsd slow this job?"
CAP_HEADER = ("Cap", "GPU time", "Added, estimated", "The reason that held longest")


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
    if report.since is None or report.until is None:
        return f"{subject}: nothing was recorded in that period"
    return f"{subject}, {report.since:%Y-%m-%d %H:%M} to {report.until:%Y-%m-%d %H:%M %Z}"


def columns(report: Report) -> list[Column]:
    """Savings show only if something was capped, and predictions only if something was observed."""
    total = report.total
    chosen = [Column("Used kWh", Origin.MEASURED, lambda row: kwh(row.energy_joules))]
    if total.capped_seconds:
        chosen += [
            Column("Saved kWh", Origin.ESTIMATED, lambda row: kwh(row.estimated_saved_joules)),
            Column("Saved", Origin.ESTIMATED, lambda row: percent(row.estimated_saved_ratio)),
        ]
        if report.rates.net_of_host:
            chosen.append(
                Column("Net kWh", Origin.ESTIMATED, lambda row: kwh(row.estimated_net_saved_joules))
            )
        chosen.append(Column("Slowdown", Origin.ESTIMATED, lambda row: percent(row.estimated_slowdown_ratio)))
    if total.observed_energy_joules:
        chosen.append(Column("Could save kWh", Origin.PREDICTED, _predicted_kwh))
    return chosen


def delay_columns() -> list[Column]:
    """For the jobs that were delayed most."""

    def slowdown(row: Row) -> str:
        return f"{percent(row.estimated_slowdown_ratio)} ({_budget(row)})"

    return [
        Column("GPU time added", Origin.ESTIMATED, lambda row: duration(row.estimated_delay_seconds)),
        Column("Slowdown (budget)", Origin.ESTIMATED, slowdown),
        Column("Saved", Origin.ESTIMATED, lambda row: percent(row.estimated_saved_ratio)),
    ]


def headlines(report: Report) -> list[tuple[str, Origin, str, str]]:
    """The title, origin, figure and detail of each main result."""
    total = report.total
    lines = [
        ("Used", Origin.MEASURED, f"{kwh(total.energy_joules)} kWh", _worth(report, total.energy_joules)),
    ]
    if total.capped_seconds:
        saved_j, net_j = total.estimated_saved_joules, total.estimated_net_saved_joules
        detail = [f"{percent(total.estimated_saved_ratio)} of the baseline"]
        detail += filter(None, [_worth(report, saved_j) if net_j is None else ""])
        lines.append(("Saved", Origin.ESTIMATED, f"{kwh(saved_j)} kWh", ", ".join(detail)))
        if net_j is not None:
            lines.append(("Net of the host", Origin.ESTIMATED, f"{kwh(net_j)} kWh", _worth(report, net_j)))
        delay = f"{duration(total.estimated_delay_seconds)} in {duration(total.busy_seconds)} of GPU work"
        lines.append(("Slowdown", Origin.ESTIMATED, percent(total.estimated_slowdown_ratio), delay))
    if total.observed_energy_joules:
        covered = f"of {kwh(total.observed_energy_joules)} kWh only observed"
        lines.append(("Could save", Origin.PREDICTED, f"{_predicted_kwh(total)} kWh", covered))
    return lines


def notes(report: Report) -> list[str]:
    total, rates = report.total, report.rates
    lines = []
    if not total.capped_seconds:
        lines.append("dvfsd set no cap, so nothing was saved and nothing was slowed.")
    elif not rates.net_of_host:
        lines.append("The host's power is not set (host_watts_per_gpu), so the saving is of the GPUs alone.")
    if total.estimated_saved_from_profile_joules:
        lines.append(
            f"{kwh(total.estimated_saved_from_profile_joules)} kWh of the saving is modelled from a profile, "
            "not compared with uncapped windows of the same work."
        )
    if rates.price_per_kwh is None and rates.co2_grams_per_kwh is None:
        lines.append("Set price_per_kwh and co2_grams_per_kwh to see money and CO2.")
    return lines


def jobs_sentence(report: Report) -> str:
    return (
        f"{report.jobs.over_budget:,} of {report.jobs.count:,} jobs exceeded their budget by more than "
        f"{BUDGET_TOLERANCE * 100:g} point. Those busy for under {JUDGED_BUSY_S:g} s are not judged."
    )


def job_answer(report: Report) -> list[str]:
    total = report.total
    if not total.capped_seconds:
        return ["No. dvfsd never capped a GPU while this job was on it."]
    capped = f"Its GPUs were capped for {total.capped_seconds / total.gpu_seconds:.0%} of its time."
    details = [capped]
    if limited := any(cap.cause == "power_budget" for cap in report.caps):
        details.append("A power budget limited them, and that outranks the slowdown budget.")
    if not total.estimated_delay_seconds:
        return [
            "Perhaps, but dvfsd cannot say by how much." if limited else "Not that dvfsd could measure.",
            *details,
        ]
    slowdown = percent(total.estimated_slowdown_ratio)
    return [f"Yes, by an estimated {slowdown} of its busy time; its budget was {_budget(total)}.", *details]


def cap_cells(cap: Cap) -> tuple[str, str, str, str]:
    imposed = []
    if cap.lowest_cap_mhz is not None:
        clocks = sorted({cap.lowest_cap_mhz, cap.highest_cap_mhz or cap.lowest_cap_mhz})
        imposed.append(f"{' to '.join(map(str, clocks))} MHz")
    if cap.lowest_power_limit_watts is not None:
        imposed.append(f"down to {cap.lowest_power_limit_watts:.0f} W")
    times = duration(cap.gpu_seconds), duration(cap.estimated_delay_seconds)
    return ", ".join(imposed) or "none", *times, cap.reason


def control_answer(report: Report, outlook: Outlook) -> list[str]:
    verdicts = {
        Verdict.TOO_EARLY: f"Too early to say: it takes a week, and this is hour {outlook.observed_hours}.",
        Verdict.YES: "Yes. Turn it on for one node, and check the saving with `dvfsd verify`.",
        Verdict.LIKELY: "Probably, going by the middle of the range. Try `dvfsd verify` on one node.",
        Verdict.MAYBE: "Only if the saving is near the high end of the range. `dvfsd verify` can tell.",
        Verdict.NO: f"No. Even the high end of the range is under {WORTHWHILE_SHARE:.0%}.",
    }
    lines = [
        verdicts[outlook.verdict],
        f"Control is predicted to save {percent(outlook.predicted_low_ratio)} to "
        f"{percent(outlook.predicted_high_ratio)} of the GPU energy that was only observed.",
    ]
    if outlook.verdict is not Verdict.TOO_EARLY:
        yearly = outlook.predicted_low_joules_per_year, outlook.predicted_high_joules_per_year
        worth = _worth(report, *yearly)
        lines.append(f"A year like this: {' to '.join(map(kwh, yearly))} kWh{f', {worth}' if worth else ''}.")
    if outlook.predicted_host_ratio is None:
        lines.append("Longer runs keep the host on too; set host_watts_per_gpu to count that.")
    else:
        lines.append(f"The host could take back up to {outlook.predicted_host_ratio * 100:.1f} points of it.")
    if report.total.no_signal_ratio is not None:
        lines.append(f"{report.total.no_signal_ratio:.0%} of the busy time had no usable signal of progress.")
    return lines


def _budget(row: Row) -> str:
    return "unlimited" if row.slowdown_budget_ratio is None else percent(row.slowdown_budget_ratio)


def _predicted_kwh(row: Row) -> str:
    if row.observed_energy_joules is None:
        return "-"
    return f"{kwh(row.predicted_saving_low_joules)} to {kwh(row.predicted_saving_high_joules)}"


def _worth(report: Report, *joules: float | None) -> str:
    """Money and CO2, as far as they are configured, for one amount or for the ends of a range."""
    rates = report.rates
    amounts_kwh = [each / JOULES_PER_KWH for each in joules if each is not None]
    parts = []
    if amounts_kwh and (price := rates.price_per_kwh) is not None:
        costs = (f"{each * price:,.2f}" for each in amounts_kwh)
        parts.append(f"{' to '.join(costs)} {rates.currency or 'in money'}")
    if amounts_kwh and (grams := rates.co2_grams_per_kwh) is not None:
        parts.append(f"{' to '.join(number(each * grams / 1000) for each in amounts_kwh)} kg CO2")
    return ", ".join(parts)
