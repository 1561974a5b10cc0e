"""A report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import cast

from dvfsd import __version__
from dvfsd.report import wording
from dvfsd.report.build import By, Report
from dvfsd.report.chart import PATTERNS, Bar, bar_chart
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.period import Unit, labels_between
from dvfsd.report.wording import Column, Origin
from dvfsd.text import printable

_MEANINGS = {
    Origin.MEASURED: "Read from the GPUs' energy counters, or summed from their power readings.",
    Origin.ESTIMATED: "Against what the same work would have taken with no cap.",
    Origin.PREDICTED: "What control might save on work that was only observed. None of it was saved.",
}


def as_page(report: Report, node_name: str) -> str:
    """The report's first table is charted, so it should be one by period."""
    heading = _text(wording.heading(report))
    style = Path(__file__).with_suffix(".css").read_text()
    banner = f'<p class="banner">{wording.SIMULATED}</p>' if report.simulated else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{"SIMULATED: " if report.simulated else ""}{heading}</title>
<style>{style}</style>
<body class="{"simulated" if report.simulated else "real"}">
{PATTERNS}{banner}
<header><p>dvfsd {__version__} on {_text(node_name)}</p><h1>{heading}</h1></header>
{"".join(_sections(report)) if report.total.gpu_seconds else ""}
</body>
</html>
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _tag(report: Report, origin: Origin) -> str:
    return f'<span class="tag {origin.value}">{origin.word(report)}</span>'


def _section(title: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{content}</section>\n"


def _sections(report: Report) -> Iterator[str]:
    yield f'<div class="tiles">{"".join(_tiles(report))}</div>'
    if report.job_id is not None:
        yield _section(wording.JOB_QUESTION, _answer(wording.job_answer(report)) + _caps(report))
    if report.control:
        answer = _answer(wording.control_answer(report, report.control))
        yield _section(f"{wording.CONTROL_QUESTION} {_tag(report, Origin.PREDICTED)}", answer)
    (charted_by, charted), *others = report.tables.items()
    yield f'<div class="charts">{"".join(_charts(report, charted_by, charted))}</div>'
    if report.job_id is None and report.jobs.most_slowed:
        delays_s = [row.estimated_delay_seconds for row in report.jobs.most_slowed]
        table = _table(report, By.JOB, report.jobs.most_slowed, wording.delay_columns(), delays_s)
        yield _section("Most delayed jobs", f"<p>{wording.jobs_sentence(report)}</p>{table}")
    for by, rows in [*others, (charted_by, charted)]:
        title = "Jobs that used the most" if by is By.JOB else f"By {'GPU' if by is By.GPU else by.value}"
        energies_j = [row.energy_joules or 0.0 for row in rows]
        yield _section(title, _table(report, by, rows, wording.columns(report), energies_j))
    shown = {column.origin for column in wording.columns(report)}
    meanings = {**_MEANINGS, Origin.MEASURED: "From the simulator."} if report.simulated else _MEANINGS
    lines = [f"{_tag(report, origin)} {meanings[origin]}" for origin in Origin if origin in shown]
    lines += map(_text, wording.notes(report))
    yield f"<footer>{''.join(f'<p>{line}</p>' for line in lines)}</footer>"


def _tiles(report: Report) -> Iterator[str]:
    for title, origin, figure, detail in wording.headlines(report):
        yield (
            f'<div class="tile {origin.value}">{_tag(report, origin)}<h2>{title}</h2>'
            f'<p class="figure">{figure}</p><p class="detail">{_text(detail)}</p></div>'
        )


def _answer(lines: Sequence[str]) -> str:
    verdict, *details = (_text(line.replace("`", "")) for line in lines)
    return f'<p class="verdict">{verdict}</p><p>{" ".join(details)}</p>'


def _caps(report: Report) -> str:
    header = "".join(f"<th>{title}</th>" for title in wording.CAP_HEADER)
    rows = ("".join(f"<td>{_text(cell)}</td>" for cell in wording.cap_cells(cap)) for cap in report.caps)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="caps"><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>'


def _charts(report: Report, by: By, rows: Sequence[Row]) -> Iterator[str]:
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
                low, high = [0.0, *ends_kwh][-2:]
                bars.append(Bar(slots[row.label], origin, low, high, hint))
    saved_title = "Saving, kWh" if report.total.capped_seconds else "Could save, kWh"
    for title, bars in (("Used, kWh", used), (saved_title, saved)):
        if bars:
            tags = " ".join(_tag(report, origin) for origin in sorted({bar.origin for bar in bars}))
            yield _section(f"{title} {tags}", bar_chart(title, list(slots), bars))


def _table(
    report: Report, by: By, rows: Sequence[Row], columns: Sequence[Column], bars: Sequence[float]
) -> str:
    """Each row has a bar, which pictures its first column."""
    header = "".join(f"<th>{_tag(report, column.origin)}<br>{column.title}</th>" for column in columns)
    longest = max(bars) or 1.0
    body = "".join(
        f'<tr><th title="{_text(row.key)}">{_text(row.label)}</th>'
        f'<td class="share {columns[0].origin.value}"><div style="width:{bar / longest:.1%}"></div></td>'
        + "".join(f'<td class="{column.origin.value}">{column.cell(row)}</td>' for column in columns)
        + "</tr>\n"
        for row, bar in zip(rows, bars, strict=True)
    )
    title = wording.grouping_title(by)
    return f'<table><thead><tr><th colspan="2">{title}</th>{header}</tr></thead><tbody>{body}</tbody></table>'
