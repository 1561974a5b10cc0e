"""A report as one HTML page, which loads nothing and runs nothing. Its markup is in templates/.

A figure's origin says whether it was measured, estimated or predicted, and the page marks each with it.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct

from dvfsd import __version__
from dvfsd.base.text import printable
from dvfsd.report import answers, wording
from dvfsd.report.chart import Bar, Chart, bar_chart
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.groupings import BY_TIME, GROUPINGS, By
from dvfsd.report.period import Unit, labels_between
from dvfsd.report.records import Report
from dvfsd.report.wording import Column, Origin

_MEANINGS = {
    Origin.MEASURED: "Read from the GPUs' energy counters, or summed from their power readings.",
    Origin.ESTIMATED: "Against what the same work would have taken with no cap.",
    Origin.PREDICTED: "What control might save on work that was only observed. None of it was saved.",
}


class Table(Struct, frozen=True):
    heading: str
    by: By
    rows: Sequence[Row]
    columns: Sequence[Column]
    bars: Sequence[float]  # Each row has a bar, which pictures its first column.
    remark: str = ""


def as_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("dvfsd.report"),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(report=report, answers=answers, wording=wording, groupings=GROUPINGS)
    rows = {by: list(found) for by, found in report.tables.items()}
    return environment.get_template("page.html").render(
        version=__version__,
        charts=[chart for by in rows if by in BY_TIME for chart in _charts(report, by, rows[by])],
        tables=[*_most_slowed(report), *_groupings(report, rows)],
        meanings=_meanings(report),
    )


def _without_control_characters(value: object) -> object:
    """Clean each text that goes into the page. A macro's markup is a subclass of str, and is left alone."""
    return printable(value) if type(value) is str else value


def _meanings(report: Report) -> dict[Origin, str]:
    """What each origin on the page means."""
    shown = {column.origin for column in wording.columns(report, [report.total])}
    meanings = {**_MEANINGS, Origin.MEASURED: "From the simulator."} if report.simulated else _MEANINGS
    return {origin: meaning for origin, meaning in meanings.items() if origin in shown}


def _most_slowed(report: Report) -> Iterator[Table]:
    if report.fleet and (nodes := report.fleet.most_slowed):
        slowdowns = [row.estimated_tuned_slowdown_ratio or 0.0 for row in nodes]
        yield Table("Most slowed nodes", By.NODE, nodes, wording.node_delay_columns(nodes), slowdowns)
    if report.job_id is None and (jobs := report.jobs.most_slowed):
        delays_s = [row.estimated_delay_seconds for row in jobs]
        columns = wording.job_delay_columns(jobs)
        yield Table("Most delayed jobs", By.JOB, jobs, columns, delays_s, answers.jobs_sentence(report))


def _groupings(report: Report, rows: dict[By, list[Row]]) -> Iterator[Table]:
    for by in sorted(rows, key=lambda by: by in BY_TIME or by is By.NODE):  # The long tables come last.
        heading = "Jobs that used the most" if by is By.JOB else f"By {GROUPINGS[by].noun}"
        energies_j = [row.energy_joules or 0.0 for row in rows[by]]
        yield Table(heading, by, rows[by], wording.columns(report, rows[by], by), energies_j)


def _charts(report: Report, by: By, rows: Sequence[Row]) -> Iterator[Chart]:
    """One chart of the energy used in each period, and one of the energy saved or predicted."""
    labels = {row.label for row in rows}
    if report.since and report.until:  # A period with no figures shows as a gap.
        labels |= labels_between(report.since, report.until, cast(Unit, by.value))
    slots = {label: slot for slot, label in enumerate(sorted(labels))}
    used: list[Bar] = []
    saved: list[Bar] = []
    for row in rows:
        for bars, origin, ends_j in (
            (used, Origin.MEASURED, [row.energy_joules]),
            (saved, Origin.ESTIMATED, [row.estimated_saved_joules if row.capped_seconds else None]),
            (saved, Origin.PREDICTED, [row.predicted_saving_low_joules, row.predicted_saving_high_joules]),
        ):
            if ends_kwh := [end / JOULES_PER_KWH for end in ends_j if end is not None]:
                hint = f"{row.label}: {' to '.join(map(wording.number, ends_kwh))} kWh, {origin.word(report)}"
                low, high = ends_kwh if len(ends_kwh) == 2 else (0.0, ends_kwh[0])
                bars.append(Bar(slots[row.label], origin, low, high, hint))
    saved_title = "Saving, kWh" if report.total.capped_seconds else "Could save, kWh"
    for title, bars in (("Used, kWh", used), (saved_title, saved)):
        if bars:
            yield bar_chart(title, list(slots), bars)
