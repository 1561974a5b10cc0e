"""A report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import islice
from pathlib import Path
from typing import cast

from dvfsd import __version__
from dvfsd.base.text import printable
from dvfsd.report import answers, wording
from dvfsd.report.build import BY_TIME, JOBS_SHOWN, By, Report
from dvfsd.report.chart import PATTERNS, Bar, bar_chart
from dvfsd.report.figures import JOULES_PER_KWH, Row
from dvfsd.report.period import Unit, labels_between
from dvfsd.report.wording import Column, Origin

_MEANINGS = {
    Origin.MEASURED: "Read from the GPUs' energy counters, or summed from their power readings.",
    Origin.ESTIMATED: "Against what the same work would have taken with no cap.",
    Origin.PREDICTED: "What control might save on work that was only observed. None of it was saved.",
}


def as_page(report: Report) -> str:
    node = "" if report.node is None else f" on {_text(report.node)}"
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
<header><p>dvfsd {__version__}{node}</p><h1>{heading}</h1></header>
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
    yield f'<p class="lead">{_text(answers.lead(report))}</p>'
    for warning in report.fleet.warnings if report.fleet else ():
        yield f'<p class="warning">{_text(warning)}</p>'
    yield f'<div class="tiles">{"".join(_tiles(report))}</div>'
    if report.total.capped_seconds:
        yield f'<p class="aside">{answers.BASELINE}</p>'
    if asked := answers.question(report):
        yield _section(asked[0], _answer(asked[1]) + (_caps(report) if report.caps else ""))
    tables = {
        by: list(islice(rows, JOBS_SHOWN if by is By.JOB else None)) for by, rows in report.tables.items()
    }
    for by in tables.keys() & BY_TIME:
        yield f'<div class="charts">{"".join(_charts(report, by, tables[by]))}</div>'
    yield from _most_slowed(report)
    for by in sorted(tables, key=lambda by: by in BY_TIME or by is By.NODE):  # The long tables come last.
        title = "Jobs that used the most" if by is By.JOB else f"By {'GPU' if by is By.GPU else by.value}"
        energies_j = [row.energy_joules or 0.0 for row in tables[by]]
        yield _section(title, _table(report, by, tables[by], wording.columns(report, tables[by]), energies_j))
    shown = {column.origin for column in wording.columns(report, [report.total])}
    meanings = {**_MEANINGS, Origin.MEASURED: "From the simulator."} if report.simulated else _MEANINGS
    lines = [f"{_tag(report, origin)} {meanings[origin]}" for origin in Origin if origin in shown]
    lines += map(_text, answers.notes(report))
    yield f"<footer>{''.join(f'<p>{line}</p>' for line in lines)}</footer>"


def _most_slowed(report: Report) -> Iterator[str]:
    if report.fleet and (nodes := report.fleet.most_slowed):
        slowdowns = [row.estimated_tuned_slowdown_ratio or 0.0 for row in nodes]
        yield _section(
            "Most slowed nodes", _table(report, By.NODE, nodes, wording.node_delay_columns(nodes), slowdowns)
        )
    if report.job_id is None and (jobs := report.jobs.most_slowed):
        delays_s = [row.estimated_delay_seconds for row in jobs]
        table = _table(report, By.JOB, jobs, wording.job_delay_columns(jobs), delays_s)
        yield _section("Most delayed jobs", f"<p>{answers.jobs_sentence(report)}</p>{table}")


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
    header = "".join(f"<th>{column.title}</th>" for column in columns)
    longest = max(bars, default=0.0) or 1.0
    body = "".join(
        f'<tr><th title="{_text(row.key)}">{_text(row.label)}</th>'
        f'<td class="share {columns[0].origin.value}"><div style="width:{bar / longest:.1%}"></div></td>'
        + "".join(f'<td class="{column.origin.value}">{column.cell(row)}</td>' for column in columns)
        + "</tr>\n"
        for row, bar in zip(rows, bars, strict=True)
    )
    title = wording.grouping_title(by)
    head = f'<thead><tr><th colspan="2">{title}</th>{header}</tr></thead>'
    return f"<table><caption>{_sources(report, columns)}</caption>{head}<tbody>{body}</tbody></table>"


def _sources(report: Report, columns: Sequence[Column]) -> str:
    titles = {origin: [each.title for each in columns if each.origin is origin] for origin in Origin}
    return " ".join(
        f'<span class="{origin.value}">{origin.word(report).capitalize()}:</span> {", ".join(named)}.'
        for origin, named in titles.items()
        if named
    )
